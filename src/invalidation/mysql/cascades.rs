//! Which changes of other tables change a followed table's rows through its foreign keys.
//!
//! InnoDB makes those changes below the log. So they are worked out from the parent's row.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::table::{Action, ForeignKey, Table, TableName};

/// Changes of `table` that reach the followed one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cascade {
    pub table: TableName,
    pub on_delete: bool,
    /// An update counts if it changes one of these columns.
    pub on_update_of: Vec<String>,
    /// By field, the columns of `table` that hold the child's key. `None` if some field has no such
    /// column.
    pub key_columns: Option<Vec<String>>,
}

/// Every path of foreign keys from the table up. `key_columns` are `None` if a parent's value need
/// not be spelled as its child's. `definition` gives those tables that can be read.
pub fn reaching<'a>(
    table: &TableName,
    key_columns: Option<Vec<String>>,
    definition: impl Fn(&TableName) -> Option<&'a Table>,
) -> BTreeSet<Cascade> {
    let columns = definition(table).into_iter().flat_map(|table| &table.columns);
    let on_update_of = columns.map(|column| column.name.clone()).collect();
    let own = Cascade { table: table.clone(), on_delete: true, on_update_of, key_columns };
    let (mut found, mut unvisited) = (BTreeSet::new(), vec![own]);
    while let Some(child) = unvisited.pop() {
        let foreign_keys = definition(&child.table).into_iter().flat_map(|it| &it.foreign_keys);
        let parents = foreign_keys.filter_map(|foreign_key| child.through(foreign_key));
        unvisited.extend(parents.filter(|parent| found.insert(parent.clone())));
    }
    found
}

impl Cascade {
    /// The changes of the foreign key's parent that cause this cascade's changes.
    fn through(&self, foreign_key: &ForeignKey) -> Option<Self> {
        let ForeignKey { columns, parent, parent_columns, on_delete, on_update } = foreign_key;
        let index_of =
            |name: &String| columns.iter().position(|own| own.eq_ignore_ascii_case(name));
        let do_updates_count = self.on_update_of.iter().any(|name| index_of(name).is_some());
        let on_delete = match on_delete {
            Action::Cascade => self.on_delete,
            Action::Set => do_updates_count,
            Action::Nothing => false,
        };
        let on_update = *on_update != Action::Nothing && do_updates_count;
        let in_parent = |name| parent_columns.get(index_of(name)?).cloned();
        (on_delete || on_update).then(|| Self {
            table: parent.clone(),
            on_delete,
            on_update_of: if on_update { parent_columns.clone() } else { Vec::new() },
            key_columns: self
                .key_columns
                .as_ref()
                .and_then(|it| it.iter().map(in_parent).collect()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::invalidation::mysql::table::ColumnDefinition;

    #[test]
    fn a_cascade_is_followed_up_every_level_and_round_no_circle() {
        let name = |table: &str| TableName { schema: "app".into(), table: table.into() };
        let table = |own: &str, constraints: &str| {
            let columns = ["id", "up"].map(|name| ColumnDefinition::named(name, "int"));
            let definition =
                format!("CREATE TABLE `{own}` (`id` int, {constraints}) ENGINE=InnoDB");
            (name(own), Table::new(&name(own), &definition, columns.into()))
        };
        let key = |parent, rules| {
            format!("CONSTRAINT `k` FOREIGN KEY (`up`) REFERENCES {parent} (`id`) {rules}")
        };
        let tables = [
            table("items", &key("`orders`", "ON DELETE CASCADE ON UPDATE SET NULL")),
            table("orders", &key("`app`.`users`", "ON DELETE CASCADE ON UPDATE CASCADE")),
            table(
                "users",
                &[key("`users`", "ON DELETE CASCADE"), key("`teams`", "ON DELETE SET NULL")]
                    .join(","),
            ),
        ];
        let definition =
            |wanted: &TableName| tables.iter().find(|it| it.0 == *wanted).map(|it| &it.1);
        let found = reaching(&name("items"), Some(vec!["up".into()]), definition);
        let id = || vec!["id".to_owned()];
        let expected = [
            Cascade {
                table: name("orders"),
                on_delete: true,
                on_update_of: id(),
                key_columns: Some(id()),
            },
            Cascade {
                table: name("users"),
                on_delete: true,
                on_update_of: vec![],
                key_columns: None,
            },
        ];
        assert_eq!(found, expected.into());
    }
}

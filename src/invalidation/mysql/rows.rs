//! From table maps and row events to keys. Only the columns that templates name are decoded.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use bytes::Buf;

use super::catalog::{Decoding, Target};
use super::columns::{self, Charsets, Column};
use super::compression::inflate;
use super::connection::packed;
use super::table::TableName;
use crate::base::warnings::Warnings;
use crate::invalidation::config::SourceConfig;
use crate::invalidation::error::{FollowError, take};
use crate::invalidation::keys::Value;
use crate::invalidation::source::{Image, TransactionKeys};

const MAX_REMEMBERED_MAPS: usize = 4096;

/// What the type of a row event says.
#[derive(Clone, Copy)]
pub struct RowsEventKind {
    images: &'static [Image],
    has_extra_data: bool,
    is_compressed: bool,
    has_partial_json: bool,
}

impl RowsEventKind {
    pub fn of(event_type: u8) -> Option<Self> {
        let first =
            [23, 30, 166, 169].into_iter().find(|&first| (first..first + 3).contains(&event_type));
        let (has_partial_json, both) = (event_type == 39, &[Image::Old, Image::New]);
        let images = match first {
            Some(first) => [&both[1..], both, &both[..1]][usize::from(event_type - first)],
            None => has_partial_json.then_some(both)?,
        };
        let has_extra_data = !matches!(first, Some(23 | 166));
        Some(Self { images, has_extra_data, is_compressed: event_type >= 166, has_partial_json })
    }
}

/// A decoded table map event, and what the templates need from that table's rows.
struct TableMap {
    /// The event's bytes. Each transaction repeats them, and an equal map is not decoded again.
    map: Vec<u8>,
    /// Empty if no template needs the columns, or they could not be read.
    columns: Vec<Column>,
    uses: Vec<TemplateUse>,
    /// By column.
    is_used: Vec<bool>,
    /// The table is one of the server's own, which no application's statement changes.
    is_system: bool,
}

/// How a table's rows give one template's keys. A column is `None` if the map lacks it.
struct TemplateUse {
    /// An index in `TableMaps::targets`.
    target: usize,
    /// By field.
    key_columns: Vec<Option<usize>>,
    /// The columns to which the template is limited. Empty if every update counts.
    watched: Vec<Option<usize>>,
    /// Set if the table is not the template's own, but a parent of that.
    cascade: Option<CascadeUse>,
}

struct CascadeUse {
    on_delete: bool,
    on_update_of: Vec<Option<usize>>,
}

#[derive(Clone, Default)]
struct Cell {
    state: CellState,
    text: Vec<u8>,
    /// Where the value's bytes are, counted back from the end of the event's rows.
    place: [usize; 2],
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum CellState {
    #[default]
    Absent,
    Null,
    Text,
    /// It has a value, but no key needs that as text, or none can use it.
    Unusable,
}

/// The table maps seen so far, with which row events are turned into keys.
pub struct TableMaps {
    by_id: HashMap<u64, TableMap>,
    /// The inspector's, and then those of a wildcard that only the log has shown so far.
    pub targets: Vec<Arc<Target>>,
    inspected_count: usize,
    /// By target, whether the log has shown a change since the inspector was last told.
    pub have_changed: Vec<bool>,
    charsets: Charsets,
    is_mariadb: bool,
    /// By image and column.
    cells: [Vec<Cell>; 2],
    rendered: [Vec<u8>; 2],
    warnings: Warnings,
}

impl TableMaps {
    pub fn new(charsets: Charsets, is_mariadb: bool) -> Self {
        let (by_id, targets, inspected_count, have_changed, cells, rendered, warnings) =
            Default::default();
        Self {
            by_id,
            targets,
            inspected_count,
            have_changed,
            charsets,
            is_mariadb,
            cells,
            rendered,
            warnings,
        }
    }

    /// The tables of which the log has shown a change since the last call.
    pub fn take_changed(&mut self) -> Vec<TableName> {
        let flags = self.have_changed.iter_mut().map(mem::take);
        let changed = self.targets.iter().zip(flags).filter(|(_, has_changed)| *has_changed);
        changed.map(|(target, _)| target.name.clone()).collect()
    }

    /// Takes a new inspection's results. The maps are decoded again, because a transaction under
    /// way still needs them.
    pub fn adopt(&mut self, decoding: &Decoding, config: &SourceConfig) -> Result<(), FollowError> {
        // Whatever came before this reader is accounted for, by its start or by a gap.
        let is_first = self.targets.is_empty();
        let changed = BTreeSet::from_iter(self.take_changed());
        (self.targets, self.inspected_count) = (decoding.targets.clone(), decoding.targets.len());
        self.have_changed =
            self.targets.iter().map(|it| is_first || changed.contains(&it.name)).collect();
        mem::take(&mut self.by_id).values().try_for_each(|it| self.on_map(&it.map, config))
    }

    /// Bounds the remembered maps. Call it only between transactions.
    pub fn trim(&mut self) {
        if self.by_id.len().max(self.targets.len() - self.inspected_count) > MAX_REMEMBERED_MAPS {
            self.by_id.clear();
            self.targets.truncate(self.inspected_count);
            self.have_changed.truncate(self.inspected_count);
        }
    }

    /// Follows a table at once if a wildcard matches it, although no inspection has seen it.
    fn add_targets(&mut self, schema: &[u8], table: &[u8], config: &SourceConfig) {
        let table_text = String::from_utf8_lossy(table);
        for (index, template) in config.templates.iter().enumerate() {
            let name =
                TableName { table: table_text.to_string(), ..TableName::of(template, config) };
            if template.matches_table(&table_text, true)
                && name.is(schema, table)
                && !self.targets.iter().any(|it| it.index == index && it.name.is(schema, table))
            {
                let target = Target::new(index, name, template.for_table(&table_text));
                self.targets.push(Arc::new(target));
                self.have_changed.push(false);
            }
        }
    }

    pub fn on_map(&mut self, map: &[u8], config: &SourceConfig) -> Result<(), FollowError> {
        let mut rest = map;
        let id = table_id(&mut rest)?;
        if self.by_id.get(&id).is_some_and(|table| table.map == map) {
            return Ok(());
        }
        let (schema, name) = (terminated(&mut rest)?, terminated(&mut rest)?);
        self.add_targets(schema, name, config);
        let mut wanted = Vec::new();
        for (index, target) in self.targets.iter().enumerate() {
            wanted.extend(target.name.is(schema, name).then_some((index, None)));
            let cascades = target.cascades.iter().filter(|it| it.table.is(schema, name));
            wanted.extend(cascades.map(|cascade| (index, Some(cascade))));
        }
        let columns = if wanted.is_empty() {
            Vec::new()
        } else {
            columns::parse(rest, self.is_mariadb).unwrap_or_default()
        };
        let mut is_used = vec![false; columns.len()];
        let index_of = |name: &String| {
            columns.iter().position(|it| it.name.eq_ignore_ascii_case(name.as_bytes()))
        };
        let mut find = |name: &String| index_of(name).inspect(|&index| is_used[index] = true);
        let mut uses = Vec::new();
        for (target, cascade) in wanted {
            let template = &self.targets[target].template;
            let fields = template.fields();
            let watched = template.watched.iter().filter(|_| cascade.is_none());
            let watched = watched.map(index_of).collect();
            let key_columns = match cascade.map(|cascade| &cascade.key_columns) {
                None => fields.iter().map(|field| find(&field.column)).collect(),
                Some(Some(names)) => names.iter().map(&mut find).collect(),
                Some(None) => vec![None; fields.len()],
            };
            let cascade = cascade.map(|cascade| CascadeUse {
                on_delete: cascade.on_delete,
                on_update_of: cascade.on_update_of.iter().map(&mut find).collect(),
            });
            uses.push(TemplateUse { target, key_columns, watched, cascade });
        }
        let is_system = schema == b"mysql";
        self.by_id.insert(id, TableMap { map: map.into(), columns, uses, is_used, is_system });
        Ok(())
    }

    /// Whether a row event is of a table that an application's statement may have changed.
    pub fn is_of_application(&self, mut body: &[u8]) -> bool {
        table_id(&mut body).is_ok_and(|id| self.by_id.get(&id).is_some_and(|it| !it.is_system))
    }

    pub fn on_rows(
        &mut self,
        event_kind: RowsEventKind,
        mut body: &[u8],
        config: &SourceConfig,
        keys: &mut TransactionKeys,
    ) -> Result<(), FollowError> {
        let id = table_id(&mut body)?;
        if event_kind.has_extra_data {
            let count = body.try_get_u16_le()?.saturating_sub(2);
            take(&mut body, count.into())?;
        }
        let column_count = packed(&mut body)?;
        let mut presence = [&[][..]; 2];
        for &image in event_kind.images {
            presence[image as usize] = take(&mut body, column_count.div_ceil(8))?;
        }
        let table = match self.by_id.get(&id) {
            // An event with no rows only ends a statement, and may have no table.
            _ if body.is_empty() => return Ok(()),
            Some(table) if table.uses.is_empty() => return Ok(()),
            table => table.ok_or_else(|| FollowError::unreadable("rows come with no table map"))?,
        };
        let rows =
            if event_kind.is_compressed { Cow::Owned(inflate(body)?) } else { Cow::Borrowed(body) };
        let mut rest = &rows[..];
        while !rest.is_empty() {
            let before = rest.len();
            self.cells.iter_mut().flatten().for_each(|cell| cell.state = CellState::Absent);
            let mut read = |&image: &Image| {
                let has_options = event_kind.has_partial_json && image == Image::New;
                let cells = &mut self.cells[image as usize];
                table
                    .read_image(
                        &mut rest,
                        presence[image as usize],
                        has_options,
                        &self.charsets,
                        cells,
                    )
                    .is_ok()
            };
            let is_read = column_count == table.columns.len()
                && event_kind.images.iter().all(&mut read)
                && rest.len() < before;
            for TemplateUse { target, key_columns, watched, cascade } in &table.uses {
                let cells = Some(&self.cells).filter(|_| is_read);
                if cascade.as_ref().is_some_and(|it| !it.is_triggered(event_kind.images, cells)) {
                    continue;
                }
                self.have_changed[*target] = true;
                let is_unchanged = |column: &Option<usize>| {
                    cells.zip(*column).is_some_and(|([old, new], column)| {
                        // A partial update of JSON logs only the difference.
                        !(event_kind.has_partial_json && table.columns[column].is_json())
                            && old[column].is_same(&new[column], &rows)
                    })
                };
                let is_update = event_kind.images.len() == 2;
                if is_update && !watched.is_empty() && watched.iter().all(is_unchanged) {
                    continue;
                }
                let value = |image, field: usize| match cells.zip(key_columns[field]) {
                    Some((cells, column)) => value_in(cells, image, column),
                    None => Value::Unknown,
                };
                let Target { index, template, syntaxes, .. } = &*self.targets[*target];
                let is_exact = keys.add_row(
                    (*index, template, syntaxes),
                    event_kind.images,
                    value,
                    &mut self.rendered,
                );
                if !is_exact && cascade.is_none() {
                    self.warnings.warn(format!(
                        "the log does not show the columns of {template}, so each change deletes all its keys; \
                         the table lacks one or has been altered, or binlog_row_image or binlog_row_metadata is not FULL"
                    ));
                }
            }
            keys.spill_if_large(&config.scratch_directory)?;
            if !is_read {
                break;
            }
        }
        Ok(())
    }
}

impl TableMap {
    fn read_image(
        &self,
        row: &mut &[u8],
        presence: &[u8],
        has_options: bool,
        charsets: &Charsets,
        cells: &mut Vec<Cell>,
    ) -> Result<(), FollowError> {
        if has_options && packed(row)? != 0 {
            take(row, self.columns.iter().filter(|column| column.is_json()).count().div_ceil(8))?;
        }
        let is_set = |bits: &[u8], index: usize| bits[index / 8] >> (index % 8) & 1 == 1;
        let present = (0..self.columns.len()).filter(|&index| is_set(presence, index));
        let nulls = take(row, present.clone().count().div_ceil(8))?;
        cells.resize(self.columns.len().max(cells.len()), Cell::default());
        for (null_bit, index) in present.enumerate() {
            let (column, cell) = (&self.columns[index], &mut cells[index]);
            if is_set(nulls, null_bit) {
                cell.state = CellState::Null;
                continue;
            }
            let value = column.take_value(row)?;
            (cell.state, cell.place) = (CellState::Unusable, [row.len() + value.len(), row.len()]);
            if self.is_used[index] {
                cell.text.clear();
                cell.state = column
                    .write_text(value, charsets, &mut cell.text)
                    .map_or(CellState::Unusable, |()| CellState::Text);
            }
        }
        Ok(())
    }
}

impl Cell {
    /// Whether the log shows both values, and they have the same bytes in `rows`.
    fn is_same(&self, other: &Self, rows: &[u8]) -> bool {
        let bytes =
            |Self { place: [start, end], .. }: &Self| &rows[rows.len() - start..rows.len() - end];
        match (self.state, other.state) {
            (CellState::Absent, _) | (_, CellState::Absent) => false,
            (CellState::Null, _) | (_, CellState::Null) => self.state == other.state,
            _ => bytes(self) == bytes(other),
        }
    }
}

impl CascadeUse {
    /// `cells` are `None` if the row could not be read.
    fn is_triggered(&self, images: &[Image], cells: Option<&[Vec<Cell>; 2]>) -> bool {
        let may_differ = |column: &Option<usize>| {
            let Some(([old, new], column)) = cells.zip(*column) else { return true };
            match (old[column].state, new[column].state) {
                (_, CellState::Absent) | (CellState::Null, CellState::Null) => false,
                (CellState::Text, CellState::Text) => old[column].text != new[column].text,
                _ => true,
            }
        };
        match images {
            [Image::New] => false,
            [Image::Old] => self.on_delete,
            _ => self.on_update_of.iter().any(may_differ),
        }
    }
}

/// A new image leaves out only what has not changed.
fn value_in(cells: &[Vec<Cell>; 2], image: Image, column: usize) -> Value<'_> {
    match cells[image as usize]
        .get(column)
        .map_or((CellState::Absent, &[][..]), |cell| (cell.state, &cell.text))
    {
        (CellState::Text, text) => Value::Text(text),
        (CellState::Null, _) => Value::Null,
        (CellState::Absent, _) if image == Image::New => value_in(cells, Image::Old, column),
        _ => Value::Unknown,
    }
}

/// Takes the id's six bytes, and the two bytes of flags that follow.
fn table_id(body: &mut &[u8]) -> Result<u64, FollowError> {
    Ok(body.try_get_u64_le()? & 0xffff_ffff_ffff)
}

fn terminated<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], FollowError> {
    let count = usize::from(input.try_get_u8()?);
    Ok(&take(input, count + 1)?[..count])
}

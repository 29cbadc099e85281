//! A sample configuration, for the tests and fuzzers that decode a log with no database.

use std::io;
use std::time::Duration;

use super::transaction::{Image, TransactionKeys};
use crate::invalidation::config::{SourceConfig, StatementKeys};
use crate::invalidation::keys::{
    ARRIVAL, Coverage, FollowedTable, Syntax, TIME, Template, Value, covers, incomplete_lookups,
};
use crate::protocol::{Invalidation, Record};

const TEMPLATES: [&str; 7] = [
    "t=id:{id}",
    "app.t=name:{name:lower}:{id:hex}",
    "u={id:uuid}{name:url}",
    "u=all",
    "*t(name)={@table}:{md5({name:date(%s)})}",
    "t=p:{name:rails:default()}:*",
    "t=q:{id} FROM SELECT id FROM t WHERE name = {name} OR id = {id}",
];

pub fn sample_config() -> SourceConfig {
    SourceConfig {
        name: Default::default(),
        database: "mysql://user@host/app".parse().expect("it is a URL"),
        templates: TEMPLATES.map(|text| text.parse().expect("it is a template")).into(),
        statement_keys: StatementKeys::Expected,
        tick: Duration::ZERO,
        scratch_directory: std::env::temp_dir(),
    }
}

/// The syntaxes by template and field. Between them they have each kind that is spelled in several
/// ways.
pub fn sample_syntaxes() -> Vec<Vec<Syntax>> {
    use Syntax::{Boolean, Bytes, Integer, Text, Time, ZeroFilled};
    let plain = [vec![Integer], vec![Boolean, ZeroFilled(3)], vec![Bytes, Text], vec![]];
    plain.into_iter().chain([vec![Time], vec![Text], vec![Bytes, Integer]]).collect()
}

/// What an inserted row of the table `t` deletes, if the text is a template. `values` are by
/// field, and the others are NULL. It panics unless the template's text means the same again, and
/// lag and a gap cover each key.
pub fn read_template(text: &str, values: &[&[u8]]) -> Option<Vec<String>> {
    let template: Template = text.parse().ok()?;
    let again: Template = template.to_string().parse().expect("its own text is a template");
    assert_eq!((&again.key, again.to_string()), (&template.key, template.to_string()));
    template.matches_table("t", true);
    let (bound, columns) = (template.for_table("t"), vec!["id"]);
    incomplete_lookups(&[FollowedTable {
        template: &bound,
        schema: "app",
        is_visible: true,
        columns,
    }]);

    let (mut keys, mut deleted) = (TransactionKeys::default(), Vec::new());
    let value = |_, field| values.get(field).copied().map_or(Value::Null, Value::Text);
    keys.add_row((0, &bound, &[]), &[Image::New], value, &mut Default::default());
    let (records, wide) = (keys.into_records()?, template.key_range());
    let (mut records, coverage) = (&records[..], Coverage::of_templates(&[template]));
    while let Some(record) = Record::read(&mut records).expect("the records are whole") {
        let invalidation = record.invalidation().expect("it is an invalidation");
        assert!(covers(&wide, &invalidation));
        if let Invalidation::Key { key, .. } = &invalidation {
            assert!(coverage.must_miss(key, true), "{}", key.escape_ascii());
        }
        deleted.push(record.bytes.escape_ascii().to_string());
    }
    Some(deleted)
}

/// Adds the keys to `deleted`. Whatever a log says, a sender must be able to read the records that
/// it gives, so this panics if they are malformed.
pub fn list_deletes(keys: TransactionKeys, deleted: &mut Vec<String>) {
    let read = keys.drain(|mut records| {
        while let Some(record) = Record::read(&mut records)? {
            list_record(record, deleted)?;
        }
        assert!(records.is_empty());
        Ok(())
    });
    read.expect("the records are whole");
}

pub fn list_record(record: Record, deleted: &mut Vec<String>) -> io::Result<()> {
    if ![TIME, ARRIVAL].contains(&record.kind) {
        record.invalidation()?;
        deleted.push(record.bytes.escape_ascii().to_string());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::sample::select;

    const TABLES: &[&str] = &["t=", "*=", "t(a)=", "*t*(a,b)="];
    const PIECES: &[&str] = &[
        "k",
        ":",
        "/",
        "/*/*/",
        "*",
        "é",
        " ",
        "{",
        "}",
        "{{",
        "}}",
        "{a}",
        "{id}",
        "{@table}",
        "{@table:hex}",
        "{md5(",
        "{sha1(",
        ")}",
        "{md5({a})}",
        "{a:rails}",
        "{a:length:hex}",
        "{a:date(%s/ %f):url}",
        "{a:date:rails:lower}",
        "{a:default(É ):upper}",
        "{a:uuid}",
        "{a:default():hex:upper}",
        " FROM SELECT ",
        " FROM ",
        " t ",
        ",",
        "(",
        ")",
        "'",
        " WITH ",
    ];
    const VALUES: &[&[u8]] =
        &[b"", b"7", b"a b\n", b"\xff%", b"2026-01-02 03:04:05", &[b'x'; 16], &[b'x'; 300]];

    proptest::proptest! {
        #[test]
        fn lag_and_gaps_cover_every_key_of_any_template(
            table in select(TABLES),
            pieces in vec(select(PIECES), 1..7),
            values in vec(select(VALUES), 0..4),
        ) {
            super::read_template(&(table.to_owned() + &pieces.concat()), &values);
        }
    }
}

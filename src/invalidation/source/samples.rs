//! A sample configuration, for the tests and fuzzers that decode a log with no database.

use std::io;
use std::time::Duration;

use super::transaction::TransactionKeys;
use crate::invalidation::config::{SourceConfig, StatementKeys};
use crate::invalidation::keys::{ARRIVAL, Syntax, TIME};
use crate::protocol::Record;

const TEMPLATES: [&str; 4] =
    ["t=id:{id}", "app.t=name:{name:lower}:{id:hex}", "u={id:uuid}{name:url}", "u=all"];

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
    use Syntax::{Boolean, Bytes, Integer, Text, ZeroFilled};
    vec![vec![Integer], vec![Boolean, ZeroFilled(3)], vec![Bytes, Text], vec![]]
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

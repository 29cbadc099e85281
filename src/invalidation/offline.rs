//! The pipeline's readers with no database and no thread, for tests and fuzzers.
//! Each returns the keys and prefixes that would be deleted.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::books::{JournalReader, Next};
use super::cursor::SendProgress;
use super::follower::Sink;
use super::journal::{Journal, TIME};
use super::keys::TransactionKeys;
use super::markers::ARRIVAL;
use super::plan::PipelinePlan;
use super::source::{SourceConfig, StatementKeys};
use super::storage::{StartConditions, Storage};
use super::template::Syntax;
use crate::protocol::Record;
use crate::topology::InvalidationConfig;

const TEMPLATES: [&str; 4] =
    ["t=id:{id}", "app.t=name:{name:lower}:{id:hex}", "u={id:uuid}{name:url}", "u=all"];
const JOURNAL_BYTES: u64 = 1024;

/// Starts as a pipeline does, serves one lane to the journal's end, and then one more delete.
pub fn read_state(directory: &Path, replay_from: Option<u32>) -> io::Result<Vec<String>> {
    let lanes = InvalidationConfig::default().lanes;
    let (repeat_delays, monitor_interval) = (vec![Duration::from_secs(1)], Duration::ZERO);
    let plan = Arc::new(PipelinePlan {
        subject: sample_config(),
        lanes,
        is_in_router: false,
        repeat_delays,
        max_lag: None,
        monitor_interval,
    });
    let storage = Storage { directory: directory.into(), journal_bytes: JOURNAL_BYTES };
    let _ = Journal::oldest_time(directory);
    let conditions = StartConditions { is_empty: true, replay_from, ..StartConditions::default() };
    let (state, mut deleted) =
        (storage.open_state(plan, Some(conditions), Vec::new(), Arc::default())?, Vec::new());
    let mut serve = || loop {
        state.report();
        let (end, is_lost) = match state.next(JournalReader::Lane(0), Duration::ZERO) {
            Next::Read(segment, from) => segment
                .read(from, |_, record| note(record, &mut deleted))
                .map_or((segment.end, true), |end| (end, false)),
            Next::Overrun(end) => (end, true),
            Next::Nothing | Next::Stopped => break,
        };
        deleted.extend(is_lost.then(String::new));
        state.acknowledge(JournalReader::Lane(0), SendProgress::at(end));
    };
    serve();
    let mut records = Vec::new();
    Record::of_key(b"last").write(&mut records);
    state.append(&records)?;
    serve();
    Ok(deleted)
}

pub(super) fn sample_config() -> SourceConfig {
    SourceConfig {
        database: "mysql://user@host/app".parse().expect("it is a URL"),
        templates: TEMPLATES.map(|text| text.parse().expect("it is a template")).into(),
        statement_keys: StatementKeys::Expected,
        tick: Duration::ZERO,
        scratch_directory: std::env::temp_dir(),
    }
}

/// By template and field. Between them they have each kind that is spelled in several ways.
pub(super) fn syntaxes() -> Vec<Vec<Syntax>> {
    use Syntax::{Boolean, Bytes, Integer, Text, ZeroFilled};
    vec![vec![Integer], vec![Boolean, ZeroFilled(3)], vec![Bytes, Text], vec![]]
}

/// Whatever a log says, a courier must be able to read what is journalled for it.
pub(super) fn list(keys: TransactionKeys, deleted: &mut Vec<String>) {
    let read = keys.drain(|mut records| {
        while let Some(record) = Record::read(&mut records)? {
            note(record, deleted)?;
        }
        assert!(records.is_empty());
        Ok(())
    });
    read.expect("the records are whole");
}

fn note(record: Record, deleted: &mut Vec<String>) -> io::Result<()> {
    if ![TIME, ARRIVAL].contains(&record.kind) {
        record.debt()?;
        deleted.push(record.bytes.escape_ascii().to_string());
    }
    Ok(())
}

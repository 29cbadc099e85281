//! The pipeline's readers with no database and no thread, for tests and fuzzers.
//! Each returns the keys and prefixes that would be deleted.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::config::PipelinePlan;
use super::journal::{Journal, JournalReader, Next, SendProgress, Sink, StartConditions, Storage};
#[cfg(feature = "testing")]
pub use super::source::samples::read_template;
use super::source::samples::{list_record, sample_config};
use crate::protocol::Record;
use crate::topology::InvalidationConfig;

#[cfg(feature = "testing")]
pub use super::{mysql::offline::read_binlog, postgres::offline::read_pgoutput};

const JOURNAL_BYTES: u64 = 1024;

/// Opens a state directory as a pipeline does, reads one lane to the journal's end, and then
/// appends and reads one more delete.
pub fn read_state(directory: &Path, replay_from: Option<u32>) -> io::Result<Vec<String>> {
    let lanes = InvalidationConfig::default().lanes;
    let (repeat_delays, monitor_interval) = (vec![Duration::from_secs(1)], Duration::ZERO);
    let plan = Arc::new(PipelinePlan {
        source: sample_config(),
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
                .read(from, |_, record| list_record(record, &mut deleted))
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

//! `--dry-run`: prints the commands that the pipeline would send.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::follower::Sink;
use super::markers::ARRIVAL;
use super::trust::Verdict;
use crate::protocol::{Invalidation, Record};

#[derive(Default)]
pub struct Printer {
    pub has_statement_keys: AtomicBool,
    pub is_inspected: AtomicBool,
    /// The log has failed, or nobody reads any more, as after `| head`.
    pub is_stopped: AtomicBool,
}

impl Sink for Printer {
    fn append(&self, mut records: &[u8]) -> io::Result<()> {
        let mut lines = Vec::new();
        while let Some(record) = Record::read(&mut records)? {
            let command: &[u8] =
                match (record.kind != ARRIVAL).then(|| record.debt()).transpose()? {
                    Some(Invalidation::Flush) => b"flush_all",
                    Some(Invalidation::Prefix { .. }) => b"delete-prefix ",
                    Some(Invalidation::Key { .. }) => b"delete ",
                    None => b"unmark ",
                };
            lines.extend([command, record.bytes, b"\n"].concat());
        }
        self.is_stopped.fetch_or(io::stdout().write_all(&lines).is_err(), SeqCst);
        Ok(())
    }

    fn apply_verdict(&self, verdict: &Verdict) -> io::Result<()> {
        self.is_inspected.store(true, SeqCst);
        self.append(&Invalidation::records(&verdict.deletes))
    }

    fn is_inspected(&self) -> bool {
        self.is_inspected.load(SeqCst)
    }

    fn has_statement_keys(&self) -> bool {
        self.has_statement_keys.load(SeqCst)
    }

    fn note_statement_keys(&self) -> io::Result<()> {
        self.has_statement_keys.store(true, SeqCst);
        Ok(())
    }

    fn sleep(&self, time: Duration) -> bool {
        thread::sleep(time);
        !self.is_stopped.load(SeqCst)
    }
}

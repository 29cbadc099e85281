//! `--dry-run`: prints the commands that the pipeline would send.

use std::cell::Cell;
use std::io::{self, Write};

use super::follower::Sink;
use super::markers::ARRIVAL;
use crate::debt::{Debt, Record};

#[derive(Default)]
pub struct Printer {
    /// Nobody reads any more, as after `| head`.
    is_closed: Cell<bool>,
}

impl Sink for Printer {
    fn append(&self, mut records: &[u8]) -> io::Result<()> {
        let mut lines = Vec::new();
        while let Some(record) = Record::read(&mut records)? {
            let command: &[u8] =
                match (record.kind != ARRIVAL).then(|| record.debt()).transpose()? {
                    Some(Debt::Flush) => b"flush_all",
                    Some(Debt::Prefix { .. }) => b"delete-prefix ",
                    Some(Debt::Key { .. }) => b"delete ",
                    None => b"unmark ",
                };
            lines.extend([command, record.bytes, b"\n"].concat());
        }
        self.is_closed.set(io::stdout().write_all(&lines).is_err());
        Ok(())
    }

    fn is_over(&self) -> bool {
        self.is_closed.get()
    }
}

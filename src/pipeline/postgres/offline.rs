//! The messages of `pgoutput` with no server.

use bytes::Buf;

use super::changes::Changes;
use super::checks::Table;
use crate::pipeline::offline::{list, subject};
use crate::pipeline::trouble::Trouble;

/// Those between a transaction's begin and its commit.
pub fn read_pgoutput(messages: &[&[u8]]) -> Result<Vec<String>, Trouble> {
    let (subject, mut changes, mut deleted) = (subject(), Changes::default(), Vec::new());
    let tables: Vec<_> = subject.templates.iter().map(|_| Table::default()).collect();
    for mut message in messages.iter().copied() {
        changes.on_message(message.try_get_u8()?, message, &subject, &tables)?;
    }
    list(changes.keys, &mut deleted);
    Ok(deleted)
}

//! A binary log with no server.

use std::collections::{BTreeMap, VecDeque};

use super::events::{Decoder, says_is_reached};
use super::gtid::Gtids;
use super::rows::Tables;
use crate::pipeline::offline::{list, subject};
use crate::pipeline::trouble::Trouble;

/// `gtids` is a checkpoint's position. The events have checksums, until one says otherwise.
pub fn read_binlog(gtids: &str, events: &[Vec<u8>]) -> Result<Vec<String>, Trouble> {
    let is_mariadb = !gtids.contains(':');
    let charsets = [(8, encoding_rs::WINDOWS_1252), (45, encoding_rs::UTF_8)];
    let tables = Tables::new(charsets.into(), is_mariadb);
    let mut decoder = Decoder::new(subject(), tables, true, BTreeMap::new());
    let (mut gtids, mut commits, mut deleted) = (Gtids::parse(gtids)?, VecDeque::new(), Vec::new());
    for event in events {
        says_is_reached(event, &gtids)?;
        decoder.on_event(event, &mut commits)?;
        for commit in commits.drain(..) {
            commit.mark.gtid.into_iter().for_each(|gtid| gtids.add(gtid));
            list(commit.keys, &mut deleted);
        }
    }
    gtids.sids().map(|_| deleted)
}

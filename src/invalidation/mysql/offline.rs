//! A binary log with no server.

use std::collections::{BTreeMap, VecDeque};

use super::cascades::Cascade;
use super::catalog::{Decoding, Target};
use super::events::{Decoder, says_is_reached};
use super::files::Files;
use super::gtid::Gtids;
use super::rows::Tables;
use super::table::TableName;
use crate::invalidation::error::FollowError;
use crate::invalidation::offline::{list, subject, syntaxes};

/// `gtids` is a checkpoint's position. The events have checksums, until one says otherwise.
pub fn read_binlog(gtids: &str, events: &[Vec<u8>]) -> Result<Vec<String>, FollowError> {
    let is_mariadb = !gtids.contains(':');
    let charsets = [(8, encoding_rs::WINDOWS_1252), (45, encoding_rs::UTF_8)];
    let tables = Tables::new(&subject(), charsets.into(), is_mariadb);
    let mut decoder = Decoder::new(subject(), (tables, Files::default()), true, BTreeMap::new());
    let target = |syntaxes| Target { syntaxes, ..Target::default() };
    let mut targets: Vec<_> = syntaxes().into_iter().map(target).collect();
    targets[2].cascades.insert(Cascade {
        table: TableName { schema: "app".into(), table: "t".into() },
        on_delete: true,
        on_update_of: vec!["name".into()],
        key_columns: Some(vec!["name".into(), "id".into()]),
    });
    decoder.adopt(Decoding { targets, ..Decoding::default() }.into())?;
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

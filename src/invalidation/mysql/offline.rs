//! A binary log with no server.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::cascades::Cascade;
use super::catalog::{Decoding, Target};
use super::events::{Decoder, says_is_reached};
use super::files::FileTracker;
use super::gtid::Gtids;
use super::rows::TableMaps;
use super::table::TableName;
use crate::invalidation::error::FollowError;
use crate::invalidation::keys::Template;
use crate::invalidation::source::samples::{list_deletes, sample_config, sample_syntaxes};

/// `gtids` is a checkpoint's position. The events have checksums, until one says otherwise.
pub fn read_binlog(gtids: &str, events: &[Vec<u8>]) -> Result<Vec<String>, FollowError> {
    let is_mariadb = !gtids.contains(':');
    let charsets = [(8, encoding_rs::WINDOWS_1252), (45, encoding_rs::UTF_8)];
    let tables = TableMaps::new(charsets.into(), is_mariadb);
    let mut decoder =
        Decoder::new(sample_config(), (tables, FileTracker::default()), true, BTreeMap::new());
    let config = sample_config();
    let target = |(index, syntaxes)| {
        let template = config.templates.get(index).filter(|it: &&Template| !it.is_wildcard())?;
        let name = TableName::of(template, &config);
        Some(Target { syntaxes, ..Target::new(index, name, template.clone()) })
    };
    let mut targets: Vec<_> =
        sample_syntaxes().into_iter().enumerate().filter_map(target).collect();
    targets[2].cascades.insert(Cascade {
        table: TableName { schema: "app".into(), table: "t".into() },
        on_delete: true,
        on_update_of: vec!["name".into()],
        key_columns: Some(vec!["name".into(), "id".into()]),
    });
    let targets = targets.into_iter().map(Arc::new).collect();
    decoder.adopt(Decoding { targets, ..Decoding::default() }.into())?;
    let (mut gtids, mut commits, mut deleted) = (Gtids::parse(gtids)?, VecDeque::new(), Vec::new());
    for event in events {
        says_is_reached(event, &gtids)?;
        decoder.on_event(event, &mut commits)?;
        for commit in commits.drain(..) {
            commit.point.gtid.into_iter().for_each(|gtid| gtids.add(gtid));
            list_deletes(commit.keys, &mut deleted);
        }
    }
    gtids.sids().map(|_| deleted)
}

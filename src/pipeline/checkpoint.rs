//! The file that says how far the log has been read, and how far each cluster has been served.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::source::Position;
use crate::directory::create_private;

const NAME: &str = "checkpoint";
const MAGIC: &str = "lookaside checkpoint";
const VERSION: u32 = 1;
/// Only damage could give a place so large that those after it overflow.
const MAX_PLACE: u64 = 1 << 62;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub position: Position,
    /// The journal is on disk up to here, and has all deletes up to the position.
    pub journal_end: u64,
    /// By lane.
    pub cursors: BTreeMap<String, u64>,
    /// For a successor: in microseconds of uptime, when all lanes were last current.
    pub current_at: u64,
    /// Which cache's items these deletes have kept up with.
    #[serde(default)]
    pub cache: u64,
    /// By which of `Subject::rules` they were made.
    #[serde(default)]
    pub rules: BTreeSet<String>,
}

impl Checkpoint {
    pub fn at(position: Position) -> Self {
        let (cursors, rules) = Default::default();
        Self { position, journal_end: 0, cursors, current_at: 0, cache: 0, rules }
    }

    /// `None` if there is none. A damaged one has a lost position.
    pub fn read(directory: &Path) -> io::Result<Option<Self>> {
        let contents = match fs::read(directory.join(NAME)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            contents => contents?,
        };
        Ok(Some(match verified(&contents) {
            Some((VERSION, body)) => Some(serde_json::from_str(body)?)
                .filter(Self::is_plausible)
                .unwrap_or(Self::at(Position::Lost)),
            Some((version, _)) => {
                return Err(io::Error::other(format!(
                    "its checkpoint has version {version}, and this program reads {VERSION}"
                )));
            }
            None => Self::at(Position::Lost),
        }))
    }

    pub fn write(&self, directory: &Path) -> io::Result<()> {
        let (text, draft) = (
            format!("{MAGIC} {VERSION}\n{}\n", serde_json::to_string(self)?),
            directory.join("checkpoint.new"),
        );
        let mut file = create_private(&draft)?;
        file.write_all(format!("{text}{:08x}\n", crc32fast::hash(text.as_bytes())).as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, directory.join(NAME))?;
        File::open(directory)?.sync_all()
    }

    /// A lane whose place is past the journal's end would skip the deletes up to there.
    fn is_plausible(&self) -> bool {
        self.journal_end <= MAX_PLACE
            && self.cursors.values().all(|&cursor| cursor <= self.journal_end)
    }
}

/// The version and the body.
fn verified(contents: &[u8]) -> Option<(u32, &str)> {
    let text = str::from_utf8(contents).ok()?;
    let (text, checksum) = text.split_at_checked(text.len().checked_sub("01234567\n".len())?)?;
    let (version, body) = text.strip_prefix(MAGIC)?.split_once('\n')?;
    (checksum == format!("{:08x}\n", crc32fast::hash(text.as_bytes())))
        .then_some((version.trim().parse().ok()?, body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_that_cannot_be_true_are_damage() {
        let (directory, lost) = (tempfile::tempdir().unwrap(), Checkpoint::at(Position::Lost));
        for (journal_end, cursor, is_kept) in [(9, 9, true), (9, 10, false), (u64::MAX, 0, false)] {
            let cursors = [("lane".into(), cursor)].into();
            let written = Checkpoint { journal_end, cursors, ..lost.clone() };
            written.write(directory.path()).unwrap();
            let read = Checkpoint::read(directory.path()).unwrap().unwrap();
            assert_eq!(&read, if is_kept { &written } else { &lost });
        }
    }
}

//! The file that says how far the log has been read, and how far each cluster has been served.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::verdict::InspectionState;
use crate::base::directory::create_private;
use crate::invalidation::config::STATEMENTS;
use crate::invalidation::source::Position;

const NAME: &str = "checkpoint";
const MAGIC: &str = "lookaside checkpoint";
const VERSION: u32 = 2;
/// A file whose presence says that a statement has named a key. It outlasts a damaged checkpoint.
const STATEMENT_KEYS: &str = "statement-keys";
/// Only damage could give an offset so large that those after it overflow.
const MAX_OFFSET: u64 = 1 << 62;

/// All that a restart needs in order to resume. It is stored as JSON, with a version and a
/// checksum.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub position: Position,
    /// The journal is on disk up to here, and has all deletes up to the position.
    pub journal_end: u64,
    /// Each lane's offset in the journal, by the lane's name.
    pub cursors: BTreeMap<String, u64>,
    /// The offsets of the lanes' repeats, by the lane and the delay.
    #[serde(default)]
    pub repeats: BTreeMap<String, u64>,
    /// When the journal last grew, in milliseconds since 1970.
    #[serde(default)]
    pub appended_at_ms: u64,
    /// Which cache's items these deletes have kept up with.
    #[serde(default)]
    pub cache: u64,
    /// The names of the rules that made these deletes.
    #[serde(default)]
    pub rules: BTreeSet<String>,
    #[serde(default, rename = "knowledge")]
    pub inspection_state: InspectionState,
    /// The checkpoint is of version 1, which took statements to name keys unless told otherwise.
    #[serde(skip)]
    pub presumes_statement_keys: bool,
}

impl Checkpoint {
    pub fn at(position: Position) -> Self {
        let (cursors, repeats, rules, inspection_state) = Default::default();
        Self {
            position,
            journal_end: 0,
            cursors,
            repeats,
            appended_at_ms: 0,
            cache: 0,
            rules,
            inspection_state,
            presumes_statement_keys: false,
        }
    }

    /// `None` if there is no checkpoint. A damaged one reads as [`Position::Lost`].
    pub fn read(directory: &Path) -> io::Result<Option<Self>> {
        let contents = match fs::read(directory.join(NAME)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            contents => contents?,
        };
        let checkpoint = match verified(&contents) {
            Some((1, body)) => Some(Self::of_version_1(body)?),
            Some((VERSION, body)) => Some(serde_json::from_str(body)?),
            Some((version, _)) => {
                return Err(io::Error::other(format!(
                    "its checkpoint has version {version}, and this program reads up to {VERSION}"
                )));
            }
            None => None,
        };
        Ok(Some(checkpoint.filter(Self::is_plausible).unwrap_or(Self::at(Position::Lost))))
    }

    /// Version 1 kept what it knew of PostgreSQL's tables in its position.
    fn of_version_1(body: &str) -> serde_json::Result<Self> {
        let json: serde_json::Value = serde_json::from_str(body)?;
        let mut checkpoint = Self::deserialize(&json)?;
        if let Some(facts) = json.pointer("/position/postgres/facts") {
            checkpoint.inspection_state.baseline = serde_json::json!({ "version_1_facts": facts });
        }
        checkpoint.presumes_statement_keys = checkpoint.rules.contains(STATEMENTS);
        Ok(checkpoint)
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

    /// A lane whose offset is past the journal's end would skip the deletes up to there.
    fn is_plausible(&self) -> bool {
        self.journal_end <= MAX_OFFSET
            && self.cursors.values().chain(self.repeats.values()).all(|&at| at <= self.journal_end)
    }
}

pub fn have_seen_statement_keys(directory: &Path) -> io::Result<bool> {
    directory.join(STATEMENT_KEYS).try_exists()
}

/// The change becomes durable when the next checkpoint syncs the directory.
pub fn set_statement_keys(directory: &Path, has_any: bool) -> io::Result<()> {
    let path = directory.join(STATEMENT_KEYS);
    match (has_any, path.try_exists()?) {
        (true, false) => create_private(&path).map(drop),
        (false, true) => fs::remove_file(path),
        _ => Ok(()),
    }
}

/// The version and the body, if the checksum is right.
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

    /// The release that has version 1 wrote these samples, after a delete of user 1 and a TRUNCATE.
    #[test]
    fn a_released_directory_opens_whole() {
        for (sample, presumes_statement_keys) in
            [("mariadb", true), ("postgres-templates-only", false)]
        {
            let copy = tempfile::tempdir().unwrap();
            for file in fs::read_dir(format!("tests/samples/state-1/{sample}")).unwrap().flatten() {
                fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
            }
            let checkpoint = Checkpoint::read(copy.path()).unwrap().unwrap();
            assert_eq!(checkpoint.presumes_statement_keys, presumes_statement_keys);
            assert!(
                checkpoint.position != Position::Lost
                    && checkpoint.rules.contains("users=user:{id}")
            );
            assert_eq!(checkpoint.inspection_state.baseline.is_object(), sample != "mariadb");
            let deleted = crate::invalidation::offline::read_state(copy.path(), Some(1)).unwrap();
            assert_eq!(deleted, ["user:1", "user:", "last"]);
        }
    }

    #[test]
    fn offsets_that_cannot_be_true_are_damage() {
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

//! The layouts that a router keeps, as a file, so that a restart goes on with a move or notices one.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::layouts::{KeptLayout, Layout, Layouts, Stage};
use crate::base::directory::create_private;
use crate::topology::{Environment, Recipe, Topology};

const VERSION: u32 = 1;
const FILE_NAME: &str = "pools.json";

/// The file that holds a router's [`History`].
pub struct HistoryFile {
    path: PathBuf,
    /// What the disk is sure to have.
    synced: Option<History>,
}

/// The stored form of [`Layouts`]. `docs/routing.md` has the format.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct History {
    version: u32,
    layouts: Vec<Entry>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Entry {
    recipe: Recipe,
    is_serving: bool,
    is_source: bool,
    has_served: bool,
}

impl HistoryFile {
    pub fn new(directory: &Path) -> Self {
        Self { path: directory.join(FILE_NAME), synced: None }
    }

    /// `None` if no router has written one.
    pub fn read(&self) -> Result<Option<History>, String> {
        let history = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            contents => contents.and_then(|contents| Ok(serde_json::from_slice(&contents)?)),
        };
        history.map(Some).map_err(|error| format!("{:?} cannot be read: {error}", self.path))
    }

    pub fn write(&mut self, history: History, syncs: bool) -> io::Result<()> {
        if self.synced.as_ref() == Some(&history) {
            return Ok(());
        }
        self.synced = None;
        let partial = self.path.with_added_extension("tmp");
        let mut file = create_private(&partial)?;
        file.write_all(&serde_json::to_vec(&history)?)?;
        if !syncs {
            return fs::rename(partial, &self.path);
        }
        file.sync_all()?;
        fs::rename(partial, &self.path)?;
        File::open(self.path.with_file_name("."))?.sync_all()?;
        self.synced = Some(history);
        Ok(())
    }
}

impl History {
    pub fn of(layouts: &Layouts) -> Self {
        let first = if layouts.stage == Stage::Recording { layouts.kept.len() - 1 } else { 0 };
        let entry = |KeptLayout { layout, has_served }: &KeptLayout| Entry {
            recipe: layout.topology.recipe.clone(),
            is_serving: layout.id() == layouts.serving,
            is_source: layouts.sources.contains(&layout.id()),
            has_served: *has_served,
        };
        Self { version: VERSION, layouts: layouts.kept[first..].iter().map(entry).collect() }
    }

    /// The error says why the keys' places are unknown.
    pub fn restore(
        self,
        environment: &Environment,
        register: impl Fn(Topology) -> Arc<Layout>,
        is_takeover: bool,
    ) -> Result<Layouts, String> {
        if self.version != VERSION {
            return Err(format!("the record of earlier pools has version {}", self.version));
        }
        let (mut kept, mut serving, mut sources) = (Vec::new(), None, Vec::new());
        for Entry { recipe, is_serving, is_source, has_served } in self.layouts {
            let topology = recipe.compile(environment);
            let layout =
                register(topology.map_err(|error| format!("in an earlier file, {error}"))?);
            serving = serving.or(is_serving.then(|| layout.id()));
            // After a gap other routers may have stopped deleting there, which `Checking` finds out.
            if is_source {
                sources.insert(0, layout.id());
            }
            kept.push(KeptLayout { layout, has_served });
        }
        let serving = serving.ok_or("the record of earlier pools is damaged")?;
        let stage = match kept.len() {
            _ if !is_takeover => Stage::Checking,
            1 => Stage::Settled,
            _ => Stage::Announcing,
        };
        let (drained, is_retargeted) = (Vec::new(), kept.len() > 1);
        Ok(Layouts {
            kept,
            serving,
            sources,
            drained,
            is_retargeted,
            is_purged: false,
            stage,
            epoch: 1,
        })
    }
}

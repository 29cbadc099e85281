//! The layouts that a process keeps up to date, and the stages by which keys move between them.
//!
//! A layout is a topology with its servers. Requests follow the *serving* one, and the file gives
//! the *target*. Every change also deletes its key in all other layouts that are kept. So a server's
//! copy of a key can be trusted for as long as every router keeps a layout that puts the key there.
//! `mover/` finds out when each stage may end.

use std::sync::Arc;
use std::time::Duration;

use super::health::Server;
use crate::protocol::Invalidation;
use crate::topology::{Address, Operation, Query, Topology};

/// Past this, the oldest layout that never served here is dropped.
const MAX_LAYOUTS: usize = 16;

/// A topology, with the shared state of each of its servers.
pub struct Layout {
    pub topology: Topology,
    /// By destination.
    pub servers: Vec<Arc<Server>>,
}

/// The stages of a move, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The file changed while this router was stopped, and other routers may have moved without
    /// it. Requests for the keys that move wait until that is known.
    Checking,
    /// Until every router has the same target, and so deletes there too.
    Announcing,
    /// Servers lose their old copies of the keys that they gain.
    Purging,
    /// The target serves, and reads through to the source. Until every router has come this far.
    Switching,
    /// The keys that have moved are copied from their old servers, and deleted there.
    Draining,
    /// Until no router reads through.
    Forgetting,
    /// Until the disk has it that the old layouts are out of date.
    Recording,
    Settled,
}

/// A layout that changes must still reach.
#[derive(Clone)]
pub struct KeptLayout {
    pub layout: Arc<Layout>,
    /// This process has put keys where it says.
    pub has_served: bool,
}

/// All layouts that this process keeps, and the stage of the move between them.
#[derive(Clone)]
pub struct Layouts {
    /// The target is last.
    pub kept: Vec<KeptLayout>,
    /// The id of the layout that requests follow. This and the next two name layouts that are kept.
    pub serving: u64,
    /// Those that have served, and may have keys that the serving one lacks. The newest is first.
    pub sources: Vec<u64>,
    /// The sources, once their keys have been copied.
    pub drained: Vec<u64>,
    /// The target has changed during this move.
    pub is_retargeted: bool,
    /// False if a server of the serving layout may still have old copies, until the move is over.
    pub is_purged: bool,
    pub stage: Stage,
    /// A number that changes with the stage and with the target.
    pub epoch: u64,
}

impl Stage {
    /// The stage as `stats` shows it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Checking | Self::Announcing => "waiting",
            Self::Purging => "purging",
            Self::Switching | Self::Draining => "copying",
            Self::Forgetting | Self::Recording => "finishing",
            Self::Settled => "done",
        }
    }
}

impl Layouts {
    pub fn settled(layout: Arc<Layout>) -> Self {
        let (serving, kept) = (layout.id(), vec![KeptLayout { layout, has_served: true }]);
        Self {
            kept,
            serving,
            sources: Vec::new(),
            drained: Vec::new(),
            is_retargeted: false,
            is_purged: true,
            stage: Stage::Settled,
            epoch: 0,
        }
    }

    /// Oldest first.
    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Arc<Layout>> {
        self.kept.iter().map(|kept| &kept.layout)
    }

    pub fn target(&self) -> &Arc<Layout> {
        &self.kept[self.kept.len() - 1].layout
    }

    pub fn is_target_serving(&self) -> bool {
        self.serving == self.target().id()
    }

    pub fn with_target(mut self, layout: Arc<Layout>) -> Self {
        let (id, is_same) = (layout.id(), layout.id() == self.target().id());
        let was_moving = self.kept.len() > 1;
        let earlier = self.kept.extract_if(.., |kept| kept.layout.id() == id).last();
        self.kept.push(KeptLayout { layout, has_served: earlier.is_some_and(|it| it.has_served) });
        if self.kept.len() > MAX_LAYOUTS {
            let unneeded = |kept: &KeptLayout| (kept.has_served, kept.layout.id() == self.serving);
            let oldest = (0..MAX_LAYOUTS).min_by_key(|&index| unneeded(&self.kept[index]));
            self.kept.remove(oldest.unwrap_or(0));
            tracing::warn!("the pools have changed {MAX_LAYOUTS} times during one move");
        }
        self.is_retargeted |= was_moving && !is_same;
        match self.stage {
            Stage::Checking if id == self.serving && self.kept.len() == 1 => {
                self.at(Stage::Settled)
            }
            Stage::Checking if id == self.serving && self.sources.is_empty() => {
                self.at(Stage::Announcing)
            }
            _ if is_same => self,
            Stage::Checking => self.at(Stage::Checking),
            // Even a rollback asks first, since others take a later stage as proof of everyone's consent.
            _ => self.at(Stage::Announcing),
        }
    }

    pub fn at(self, stage: Stage) -> Self {
        let mut layouts = Self { stage, epoch: self.epoch + 1, ..self };
        layouts.drained = layouts.sources.extract_if(.., |_| stage > Stage::Draining).collect();
        if stage == Stage::Settled {
            (layouts.is_purged, layouts.is_retargeted) = (true, false);
            layouts.kept.drain(..layouts.kept.len() - 1);
        }
        layouts
    }

    /// The target serves from now on, and reads through to the layout that has served so far.
    pub fn switched(mut self, is_purged: bool) -> Self {
        let (target, old) = (self.kept.len() - 1, self.serving);
        self.kept[target].has_served = true;
        (self.serving, self.is_purged) = (self.target().id(), is_purged);
        self.sources.insert(0, old);
        self.sources.retain(|&source| source != self.serving);
        self.at(Stage::Switching)
    }

    /// Some process has the serving layout and not its sources, which cannot be read any longer.
    pub fn without_sources(self) -> Self {
        let stage = self.stage;
        Self { sources: Vec::new(), ..self }.at(stage)
    }

    /// Some process has the target and not the old layout, which therefore cannot be read any longer.
    /// If this one has served by that meanwhile, its changes may have missed the target, which is purged.
    pub fn bypassed(self) -> Self {
        let must_purge = self.stage == Stage::Purging
            || (self.stage == Stage::Announcing && !self.is_target_serving());
        let is_purged = self.is_purged && self.stage > Stage::Purging;
        let layouts = Self { sources: Vec::new(), ..self.switched(is_purged) };
        if must_purge { layouts.at(Stage::Purging) } else { layouts }
    }
}

impl Layout {
    pub fn id(&self) -> u64 {
        self.topology.footprint.id
    }

    pub fn servers_with_keys(&self) -> impl Iterator<Item = &Arc<Server>> {
        let routes = self.topology.keeping_servers().into_values();
        routes.filter_map(|route| Some(&self.servers[self.topology.destination_of(route)?]))
    }

    /// A server's invalidations are kept under its name while that has no address. Earlier releases
    /// always kept them so.
    pub fn read_spools_by_name(&self) {
        for (destination, server) in self.topology.destinations.iter().zip(&self.servers) {
            if destination.name != destination.address {
                server.read_spool(&destination.name);
            }
        }
    }

    /// While a warm server lacked these invalidations, other routers and clients may have copied
    /// old values from it. So once they are replayed, they are enqueued for the cold side too.
    /// Returns whether there is a cold side.
    pub fn pass_on(&self, server: &Address, replayed: &[Invalidation], now: Duration) -> bool {
        let (topology, copiers) = (&self.topology, self.topology.copiers_of(server));
        for invalidation in replayed {
            let (operation, unix_time) = (Operation::Delete, now.as_secs() as u32);
            let below = |prefix| topology.destinations_below(&copiers, prefix);
            let cold = match invalidation {
                // The delete came through no warm-up.
                Invalidation::Key { hold_off_seconds: 0, .. } => continue,
                Invalidation::Key { key, .. } => {
                    topology.reached(&copiers, &Query { key, operation, unix_time, serial: 0 })
                }
                Invalidation::Prefix { prefix, .. } => below(prefix),
                Invalidation::Flush => below(b""),
            };
            for index in cold {
                self.servers[index].enqueue(invalidation.clone());
            }
        }
        !copiers.is_empty()
    }
}

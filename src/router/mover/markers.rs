//! Tells every process when a marker server has restarted empty, even those that start later.
//!
//! Only a process that knew the server before can notice. It leaves the time until which the lost
//! markers could still stand under a reserved key, which the others poll.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::protocol::upstream::RESERVED_PREFIX;
use crate::protocol::{Command, Exptime, Reply, Request, StoreCommand, StoreMode, marker};
use crate::router::outcome::Outcome;
use crate::router::plan::{RoutePlan, ServerRef};
use crate::router::requester::MoverTag;
use crate::router::tasks::{Parent, Purpose, Tasks};

/// Polls the marker servers for the time until which markers may be missing.
pub struct MarkerWatch {
    tag: MoverTag,
    /// Each server, with the time that it was last seen to hold.
    servers: Vec<(ServerRef, Option<u64>)>,
}

impl MarkerWatch {
    pub fn new(tag: MoverTag, plan: &Arc<RoutePlan>) -> Self {
        let topology = plan.topology();
        let mut routes = Vec::new();
        if topology.home.reads_replica {
            routes = topology.servers_below(&[topology.home_root()], marker::PREFIX.as_bytes());
        }
        let servers = plan.server_refs(routes).into_iter().filter(|it| !it.options().is_router);
        Self { tag, servers: servers.map(|server| (server, None)).collect() }
    }

    pub fn poll<T>(&mut self, tasks: &mut Tasks<T>) {
        let key = format!("{RESERVED_PREFIX}lost-markers");
        for (index, (server, stored)) in self.servers.iter_mut().enumerate() {
            let until = server.server().lacks_markers_until.load(Relaxed);
            let seconds_left = until.saturating_sub(tasks.now.as_secs());
            let (value, mut request);
            request = Request::keyed(Command::GET, key.as_bytes());
            if seconds_left > 0 && stored.take().is_some_and(|stored| stored < until) {
                value = until.to_string();
                let set =
                    StoreCommand::new(StoreMode::Set, 0, Exptime::new(seconds_left as i64), None);
                request =
                    Request { command: Command::Store(set), value: value.as_bytes(), ..request };
            }
            let parent = Parent::Mover(self.tag.with_index(index));
            tasks.send(server, &request, 0, Purpose::Poll, parent);
        }
    }

    pub fn on_outcome(&mut self, index: usize, outcome: &Outcome, now: Duration) {
        let (server, stored) = &mut self.servers[index];
        let until = match outcome.reply {
            Reply::Hit(hit) => str::from_utf8(hit.value).ok().and_then(|text| text.parse().ok()),
            Reply::Miss => None,
            _ => return,
        };
        let until = until.unwrap_or(0).min(now.as_secs() + u64::from(marker::LIFETIME_SECONDS));
        server.server().lacks_markers_until.fetch_max(until, Relaxed);
        *stored = Some(until);
    }
}

//! Notices when a server begins to guard keys. A takeover keeps its connections, so the new process
//! is never greeted.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::protocol::upstream::ANY_GUARDED_KEY;
use crate::protocol::{Command, Reply, Request};
use crate::router::outcome::Outcome;
use crate::router::plan::{RoutePlan, ServerRef};
use crate::router::requester::MoverTag;
use crate::router::shared::SharedRouter;
use crate::router::tasks::{Parent, Purpose, Tasks};
use crate::topology::Address;

/// Polls the servers that could guard keys, and so far guard none.
pub struct GuardWatch {
    tag: MoverTag,
    /// Each server, and whether it has yet to answer the last poll.
    servers: Vec<(ServerRef, bool)>,
}

impl GuardWatch {
    pub fn new(tag: MoverTag, plan: &Arc<RoutePlan>) -> Self {
        let of_plan = |plan: &Arc<RoutePlan>| {
            let mut servers = plan.topology().all_servers();
            // The router's own store guards by the router's rules.
            servers.remove(&Address::Local);
            plan.server_refs(servers.into_values())
        };
        let servers = plan.all().flat_map(of_plan);
        Self { tag, servers: servers.map(|server| (server, false)).collect() }
    }

    pub fn poll<T>(&mut self, tasks: &mut Tasks<T>) {
        let command = Command::Guard { is_forced: false, is_for_add: false };
        for (index, (server, is_asked)) in self.servers.iter_mut().enumerate() {
            let known = server.server();
            if !*is_asked && known.gives_leases.load(Relaxed) && !known.guards_keys.load(Relaxed) {
                *is_asked = true;
                let parent = Parent::Mover(self.tag.with_index(index));
                tasks.send(
                    server,
                    &Request::keyed(command, ANY_GUARDED_KEY),
                    0,
                    Purpose::Poll,
                    parent,
                );
            }
        }
    }

    pub fn on_outcome(&mut self, index: usize, outcome: &Outcome, shared_router: &SharedRouter) {
        let (server, is_asked) = &mut self.servers[index];
        *is_asked = false;
        if let Reply::Number(..) = outcome.reply {
            server.server().guards_keys.store(true, Relaxed);
            shared_router.has_guarding_server.store(true, Relaxed);
            tracing::info!("{} has begun to guard keys", server.server().address);
        }
    }
}

//! `why`: asks every server that a get of the key could come to, and merges their answers.
//!
//! It goes past the tree's tasks, so that it neither fails over nor copies the item.

use super::job::{JobId, Purpose};
use super::{Parent, State, Tasks};
use crate::protocol::{Command, Explanation, Reply, Request};
use crate::router::outcome::Outcome;
use crate::router::plan::ServerRef;
use crate::router::requester::TaskId;
use crate::topology::{FullKey, RouteId};

const MAX_SERVERS: usize = 16;

/// A `why` that waits for its servers.
pub struct Explaining {
    /// What the router itself knows.
    own: Explanation,
    /// Each server's name, and its answer once that has come.
    answers: Vec<(String, Option<Explanation>)>,
}

impl<T> Tasks<T> {
    #[cold]
    pub(super) fn start_explaining(&mut self, id: JobId) {
        let job = &self.jobs[id.0];
        let key = FullKey::new(job.request(Command::Explain).key, job.prefix_bytes);
        let query = job.query(Command::Explain, self.now);
        let mut servers = Vec::<(ServerRef, FullKey)>::new();
        for plan in job.plan.all() {
            let (_, targets) = plan.topology().targets(&key.bytes);
            for (route, key) in plan.topology().reached_servers(targets.routes(), &key, &query) {
                let Some(server) = plan.server_refs([route]).pop() else { continue };
                let is_same = |(other, other_key): &(ServerRef, FullKey)| {
                    other.backend() == server.backend() && *other_key == key
                };
                if !servers.iter().any(is_same) {
                    servers.push((server, key));
                }
            }
        }
        let own = self.rules.as_ref().map(|rules| rules.explain(job.key())).unwrap_or_default();
        let own = Explanation { is_cut_short: servers.len() > MAX_SERVERS, ..own };
        servers.truncate(MAX_SERVERS);

        let id = self.add_task(id, RouteId(0), Command::Explain, Parent::Client);
        let mut answers = Vec::new();
        for (slot, (server, FullKey { bytes, prefix_bytes })) in servers.iter().enumerate() {
            let (request, parent) =
                (Request::keyed(Command::Explain, bytes), Parent::Task { id, slot });
            self.send(server, &request, *prefix_bytes, Purpose::Internal, parent);
            let name = &server.plan.topology().destinations[server.destination].name;
            answers.push((name.to_string(), None));
        }
        self.await_explanations(id, Box::new(Explaining { own, answers }));
    }

    pub(super) fn continue_explaining(
        &mut self,
        id: TaskId,
        mut explaining: Box<Explaining>,
        slot: usize,
        outcome: &Outcome,
    ) {
        let now = self.now.as_secs() as u32;
        explaining.answers[slot].1 = Some(Explanation::of_reply(&outcome.reply, now));
        self.await_explanations(id, explaining);
    }

    fn await_explanations(&mut self, id: TaskId, explaining: Box<Explaining>) {
        if explaining.answers.iter().any(|(_, answer)| answer.is_none()) {
            return self.tasks[id.0].state = State::Explaining(explaining);
        }
        let Explaining { mut own, answers } = *explaining;
        answers.into_iter().for_each(|(name, answer)| own.merge(answer.unwrap_or_default(), &name));
        self.finish(id, &Outcome { reply: Reply::Explained(&own.into_json()), fault: None });
    }
}

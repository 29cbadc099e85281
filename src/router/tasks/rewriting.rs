//! A route that rewrites the key hands the request to a job of its own, with the new key. So the
//! routes below it, the spools and the servers all see only that key.

use std::sync::Arc;

use super::{Parent, State, Task, Tasks};
use crate::protocol::Request;
use crate::router::requester::TaskId;
use crate::topology::{FullKey, Route};

impl<T> Tasks<T> {
    pub(super) fn start_rewriting(&mut self, id: TaskId) {
        let Task { job: origin, route, command, .. } = self.tasks[id.0];
        let old = &self.jobs[origin.0];
        let (plan, request) = (Arc::clone(&old.plan), old.request(command));
        let Route::Rewriting { rewrite, target, if_invalid } = &plan.topology()[route] else {
            unreachable!("the task is at a rewrite");
        };
        let key = rewrite.apply(&FullKey::new(request.key, old.prefix_bytes));
        if !key.is_valid() {
            return self.leave_to(id, *if_invalid);
        }
        let (value, meta_flags) = (request.value.to_vec(), request.meta_flags.to_vec());
        let request = Request {
            command,
            form: old.form,
            key: &key.bytes,
            value: &value,
            meta_flags: &meta_flags,
        };
        let inherited = (old.purpose, old.serial, old.is_warming_up, old.leases.clone());
        // Several of the clients' keys may become this one, so its fills are guarded by its own count.
        if command.is_change() && old.leases.is_none() {
            self.shared_router.change_counts.note_change(key.key());
        }
        let job = self.add_job(&plan, None, old.client, &request, key.prefix_bytes);
        let new = &mut self.jobs[job.0];
        (new.purpose, new.serial, new.is_warming_up, new.leases) = inherited;
        new.origin = Some(origin);
        self.jobs[origin.0].tasks += 1;
        self.tasks[id.0].state = State::Rewriting;
        self.spawn(job, *target, command, Parent::Task { id, slot: 0 });
        self.jobs[origin.0].takes_steps |= self.jobs[job.0].takes_steps;
    }
}

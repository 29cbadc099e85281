//! A job holds the bytes of one request, which all its tasks share.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::{Parent, Tasks};
use crate::base::output::SharedBuffer;
use crate::protocol::{Command, Form, Origin, Request};
use crate::router::guard::Leases;
use crate::router::plan::{RoutePlan, ServerRef};
use crate::router::requester::TaskId;
use crate::topology::{Operation, Query, RouteId, nth_child};

/// A buffer that a value has grown past this is not kept for the next job.
const KEPT_BUFFER_BYTES: usize = 1024;

/// Names a job on this core.
#[derive(Clone, Copy)]
pub struct JobId(pub usize);

/// Whom a job is for, which decides what its failure leads to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Client,
    /// A delete for another router. It is spooled, but not handed on again.
    Relayed,
    /// An add of what another job has read on the warm side.
    WarmUpCopy,
    /// The router's own request, whose failure never enqueues an invalidation.
    Internal,
    /// The same, for a write intent. A peer is asked to set it if this router cannot.
    Intent,
    /// The same, for the mover's regular requests.
    Poll,
}

/// One request, with the bytes and the plan that its tasks share.
pub struct Job<T> {
    /// `None` once the client has been answered.
    pub ticket: Option<T>,
    pub plan: Arc<RoutePlan>,
    pub purpose: Purpose,
    pub client: u64,
    pub serial: u64,
    pub command: Command,
    pub form: Form,
    /// The key, the meta flags and the value.
    bytes: Vec<u8>,
    /// A large value, which is then not in `bytes`.
    shared_value: Option<Bytes>,
    flags_start: usize,
    value_start: usize,
    /// The length of the routing prefix.
    pub prefix_bytes: usize,
    pub tasks: usize,
    /// A later request for its key could overtake one of its steps.
    pub takes_steps: bool,
    /// The job has come to a warm-up.
    pub is_warming_up: bool,
    /// The leases that a miss has taken so far, or that a fill comes with.
    pub leases: Option<Box<Leases>>,
    /// The job whose key has been rewritten to give this one. It lasts until this one ends.
    pub origin: Option<JobId>,
    /// The destinations that routes with several children have sent the job's change to.
    pub changed: Vec<usize>,
}

impl<T> Job<T> {
    #[inline]
    pub fn request(&self, command: Command) -> Request<'_> {
        let (key, meta_flags) = self.bytes[..self.value_start].split_at(self.flags_start);
        Request {
            command,
            form: self.form,
            key,
            value: self.shared_value.as_deref().unwrap_or(&self.bytes[self.value_start..]),
            meta_flags,
        }
    }

    /// The key, without its routing prefix.
    #[inline]
    pub fn key(&self) -> &[u8] {
        self.bytes[..self.flags_start].get(self.prefix_bytes..).unwrap_or_default()
    }

    #[inline]
    pub fn query(&self, command: Command, now: Duration) -> Query<'_> {
        let request = self.request(command);
        Query {
            key: self.key(),
            operation: Operation::of(&request),
            unix_time: now.as_secs() as u32,
            serial: self.serial,
        }
    }

    /// The child in this place of the client's order.
    pub fn child(&self, children: &[RouteId], by_client: bool, slot: usize) -> RouteId {
        nth_child(children, by_client.then_some(self.client), slot)
    }
}

impl<T> Tasks<T> {
    /// Sends a request straight to one server, as a job of its own.
    pub fn send(
        &mut self,
        server: &ServerRef,
        request: &Request,
        prefix_bytes: usize,
        purpose: Purpose,
        parent: Parent,
    ) {
        let job = self.add_job(&server.plan, None, 0, request, prefix_bytes);
        self.jobs[job.0].purpose = purpose;
        self.polls += usize::from(purpose == Purpose::Poll);
        let task = self.add_task(job, server.route, request.command, parent);
        self.ready.push_back(task);
    }

    #[inline]
    pub fn shared_value(&self, id: TaskId) -> SharedBuffer {
        SharedBuffer(self.jobs[self.tasks[id.0].job.0].shared_value.clone())
    }

    /// Sends a request straight to one server, with the key of the task `of`.
    pub(super) fn send_for(
        &mut self,
        of: TaskId,
        server: &ServerRef,
        command: Command,
        value: &[u8],
        purpose: Purpose,
        parent: Parent,
    ) {
        let job = &self.jobs[self.tasks[of.0].job.0];
        let (key, prefix_bytes) = (job.request(command).key.to_vec(), job.prefix_bytes);
        let of_job = job.request(job.command);
        let origin = Origin::of(&of_job).map_or(Vec::new(), |_| of_job.meta_flags.to_vec());
        let request = Request { value, meta_flags: &origin, ..Request::keyed(command, &key) };
        self.send(server, &request, prefix_bytes, purpose, parent);
    }

    #[inline]
    pub(super) fn add_job(
        &mut self,
        plan: &Arc<RoutePlan>,
        ticket: Option<T>,
        client: u64,
        request: &Request,
        prefix_bytes: usize,
    ) -> JobId {
        let mut bytes = self.spare_buffers.pop().unwrap_or_default();
        bytes.extend_from_slice(request.key);
        bytes.extend_from_slice(request.meta_flags);
        let value_start = bytes.len();
        let shared_value = self.answers.shared.share(request.value);
        if shared_value.is_none() {
            bytes.extend_from_slice(request.value);
        }
        self.held_bytes += value_start + request.value.len();
        let serial = self.next_serial();
        JobId(self.jobs.insert(Job {
            ticket,
            plan: Arc::clone(plan),
            purpose: Purpose::Client,
            client,
            serial,
            command: request.command,
            form: request.form,
            bytes,
            shared_value,
            flags_start: request.key.len(),
            value_start,
            prefix_bytes,
            tasks: 0,
            takes_steps: false,
            is_warming_up: false,
            leases: None,
            origin: None,
            changed: Vec::new(),
        }))
    }

    /// Call this for each task that has ended. The last one ends the job.
    #[inline]
    pub(super) fn release(&mut self, job: JobId) {
        self.jobs[job.0].tasks -= 1;
        if self.jobs[job.0].tasks == 0 {
            let mut job = self.jobs.remove(job.0);
            self.polls -= usize::from(job.purpose == Purpose::Poll);
            if let Some(ticket) = job.ticket.take() {
                self.answer_guarded_miss(ticket, &mut job);
            }
            let mut bytes = job.bytes;
            self.held_bytes -= bytes.len() + job.shared_value.map_or(0, |value| value.len());
            if bytes.capacity() <= KEPT_BUFFER_BYTES {
                bytes.clear();
                self.spare_buffers.push(bytes);
            }
            if let Some(origin) = job.origin {
                self.release(origin);
            }
        }
    }
}

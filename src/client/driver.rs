//! The one task that owns a client's router.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::clock::RuntimeClock;
use super::datagrams::{Datagrams, Reassembly};
use super::encryption::TlsFiles;
use super::error::Error;
use super::events::{Event, StreamEvent};
use super::queue::{Job, JobResult, LeaseGuard, Queue};
use super::streams::Streams;
use crate::protocol::{Command, Failure, HOT_MISS_TOKEN, Reply};
use crate::router::{Action, Outcome, Router, SharedRouter};

/// Moves jobs from the queue to the router, and bytes between the router and the sockets.
pub struct Driver {
    router: Router<Job>,
    identity: u64,
    queue: Arc<Queue>,
    /// The jobs that wait for room in the router's window.
    waiting: VecDeque<Job>,
    streams: Streams,
    datagrams: Datagrams,
    events: UnboundedReceiver<Event>,
    clock: RuntimeClock,
}

impl Driver {
    pub fn new(
        shared_router: Arc<SharedRouter>,
        tls_files: TlsFiles,
        queue: Arc<Queue>,
        clock: RuntimeClock,
    ) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        Self {
            identity: shared_router.policy.host_id,
            router: Router::new(Arc::clone(&shared_router), Arc::default()),
            queue,
            waiting: VecDeque::new(),
            streams: Streams::new(shared_router, tls_files, sender.clone()),
            datagrams: Datagrams::new(sender),
            events,
            clock,
        }
    }

    /// Runs until the last clone of the client is gone, and its requests are done.
    pub async fn run(mut self) {
        let mut timer = Box::pin(tokio::time::sleep(Duration::ZERO));
        loop {
            let first = tokio::select! {
                biased;
                event = self.events.recv() => event,
                () = self.queue.wakeup.notified() => None,
                () = &mut timer => None,
            };
            self.router.begin_turn(self.clock.now());
            first.into_iter().for_each(|event| self.on_event(event));
            while let Ok(event) = self.events.try_recv() {
                self.on_event(event);
            }
            let (jobs, is_closed) = self.queue.take();
            self.waiting.extend(jobs);
            while self.step() {}
            if is_closed && self.router.is_idle() && self.queue.is_empty() {
                return;
            }
            let deadline = self.clock.instant_of(self.router.deadline());
            if deadline != timer.deadline() {
                timer.as_mut().reset(deadline);
            }
        }
    }

    /// Submits, sends and completes what it can. Returns whether another step would do more.
    fn step(&mut self) -> bool {
        self.router.advance();
        while let Some(mut job) = self.waiting.pop_front_if(|_| self.router.has_room()) {
            // After a stall, the calls that gave up would delay those that still wait.
            if job.is_unwanted() {
                continue;
            }
            let sent = Job {
                value: std::mem::take(&mut job.value),
                form: job.form,
                ..Job::unchecked(job.command, job.key.clone())
            };
            // A retry's size is noted only now. Any sooner, another large key could take its slot,
            // and the retry would go by UDP again.
            if job.is_retry {
                self.router.note_size(job.key.as_bytes(), usize::MAX);
            } else if !sent.value.is_empty() {
                self.router.note_size(job.key.as_bytes(), sent.value.len());
            }
            self.router.submit(job, self.identity, &sent.request());
        }
        while let Some(action) = self.router.poll_action() {
            self.act(action);
        }
        let outcomes = self.router.take_outcomes();
        let has_freed_room = !outcomes.is_empty();
        outcomes.into_iter().for_each(|(job, outcome)| self.complete(job, outcome.get()));
        has_freed_room && !self.waiting.is_empty()
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Stream(id, _) if !self.streams.is_open(id) => {}
            Event::Stream(id, StreamEvent::Connected(ip)) => self.streams.note_host(id.link, ip),
            Event::Stream(id, StreamEvent::Sent(buffer)) => self.router.on_sent(id.link, buffer),
            Event::Stream(id, StreamEvent::Received(bytes)) => {
                self.router.on_received(id.link, &bytes)
            }
            Event::Stream(id, StreamEvent::Ended(cause)) => self.router.on_ended(id.link, &cause),
            Event::Datagram(socket, sender, bytes) => {
                match self.datagrams.on_received(socket, sender, &bytes) {
                    Reassembly::Whole(link, message) => self.router.on_received(link, &message),
                    Reassembly::Lost(link, failure) => self.router.on_lost(link, failure),
                    Reassembly::None => {}
                }
            }
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Connect(link, address) => self.streams.open(link, address),
            Action::Exchange { link, beside, port } => match self.streams.host(beside) {
                Some(ip) => self.datagrams.open(link, (ip, port).into()),
                // The server is on a unix socket.
                None => self.router.on_lost(link, Failure::TooLargeForUdp),
            },
            Action::Send(link, output) if self.datagrams.has(link) => {
                if self.datagrams.send(link, &output.into_vec()).is_err() {
                    self.router.on_lost(link, Failure::DatagramLost);
                }
            }
            Action::Send(link, output) => self.streams.send(link, output.into_vec()),
            Action::Close(link) => {
                self.datagrams.close(link);
                self.streams.close(link);
            }
        }
    }

    fn complete(&mut self, mut job: Job, Outcome { reply, fault }: Outcome) {
        if reply == Reply::Failed(Failure::TooLargeForUdp) && !job.is_retry {
            return self.waiting.push_front(Job { is_retry: true, ..job });
        }
        if job.command.is_read() {
            let (mut stats, is_hit) = (self.queue.stats.lock(), matches!(reply, Reply::Hit(_)));
            *if is_hit { &mut stats.hits } else { &mut stats.misses } += 1;
            stats.lost += u64::from(reply == Reply::Failed(Failure::DatagramLost));
            stats.failed += u64::from(fault.is_some());
        }
        let text = |line: &[u8]| String::from_utf8_lossy(line).into_owned();
        let result = match (reply, fault) {
            (Reply::Error(line), Some(_)) => JobResult::Failed(Error::Unavailable(text(line))),
            (_, Some(fault)) => JobResult::Failed(Error::Unavailable(format!("{fault:?}"))),
            (Reply::Error(line), None) => JobResult::Failed(Error::Refused(text(line))),
            (Reply::Failed(failure), _) => JobResult::Failed(Error::Refused(failure.line().into())),
            (Reply::Hit(hit), _) => {
                self.router.note_size(job.key.as_bytes(), hit.value.len());
                JobResult::Hit { value: hit.value.into(), flags: hit.flags, cas: hit.cas }
            }
            (Reply::LeaseMiss { token: None, stale_value, .. }, _) => {
                // The lease was probably in the reply that was given up. Only a delete frees it.
                if job.is_retry {
                    self.waiting.push_back(Job::unchecked(Command::delete(0), job.key.clone()));
                }
                JobResult::Hot { stale_value: stale_value.into() }
            }
            (Reply::LeaseMiss { token: Some(token), .. }, _) if token > HOT_MISS_TOKEN => {
                JobResult::Leased(LeaseGuard::new(
                    std::mem::take(&mut job.key),
                    token,
                    Arc::clone(&self.queue),
                ))
            }
            (Reply::Miss | Reply::LeaseMiss { .. }, _) => JobResult::Miss,
            (Reply::Number(number, _), _) => JobResult::Number(number),
            (reply, _) => JobResult::Done(matches!(
                reply,
                Reply::Stored { .. } | Reply::Deleted | Reply::Touched(_)
            )),
        };
        // If the caller has gone, dropping the result gives any lease back.
        let _ = job.reply.map(|sender| sender.send(result));
    }
}

/// The runtime may end first. Callers then get errors, and do not wait.
impl Drop for Driver {
    fn drop(&mut self) {
        self.queue.end();
    }
}

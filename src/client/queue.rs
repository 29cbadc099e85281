//! Where callers leave jobs for the driver, and what they get back.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::error::Error;
use super::stats::Stats;
use crate::protocol::upstream::RESERVED_PREFIX;
use crate::protocol::{
    Command, Exptime, Form, MAX_KEY_BYTES, Request, StoreCommand, StoreMode, is_separator, marker,
};
use crate::router::QUESTION_PREFIX;

/// One request, and the channel for its result.
pub struct Job {
    pub command: Command,
    pub form: Form,
    pub key: Box<str>,
    pub value: Vec<u8>,
    pub reply: Option<oneshot::Sender<JobResult>>,
    pub is_retry: bool,
}

/// The reply to a [`Job`], in a form that owns its bytes.
pub enum JobResult {
    Hit {
        value: Vec<u8>,
        flags: u32,
        cas: u64,
    },
    Miss,
    Leased(LeaseGuard),
    /// Another caller has the lease. The value is empty if no stale one is kept.
    Hot {
        stale_value: Vec<u8>,
    },
    Done(bool),
    Number(u64),
    Failed(Error),
}

/// The right to fill a key. Dropping the guard gives the lease back, so that others need not wait
/// for it to expire.
pub struct LeaseGuard {
    key: Box<str>,
    /// `None` once the lease has been used.
    token: Option<u64>,
    queue: Arc<Queue>,
}

/// The jobs that callers have submitted, and that the driver has yet to take.
#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    pub wakeup: Notify,
    pub stats: Mutex<Stats>,
}

#[derive(Default)]
struct State {
    jobs: Vec<Job>,
    /// The client is gone, but its leases may still come back.
    is_closed: bool,
    /// The driver is gone.
    has_ended: bool,
}

impl Job {
    pub fn new(command: Command, key: &str) -> Result<Self, Error> {
        check_key(key)?;
        Ok(Self::unchecked(command, key.into()))
    }

    pub fn with_value(self, value: impl Into<Vec<u8>>) -> Self {
        Self { value: value.into(), ..self }
    }

    pub fn request(&self) -> Request<'_> {
        Request {
            value: &self.value,
            ..Request::keyed(self.command, self.key.as_bytes()).in_form(self.form)
        }
    }

    /// Whether this is a read whose call was cancelled. A retry is always wanted, since it may have
    /// a lease to free.
    pub fn is_unwanted(&self) -> bool {
        let is_cancelled = self.reply.as_ref().is_some_and(oneshot::Sender::is_closed);
        is_cancelled && !self.command.is_change() && !self.is_retry
    }

    pub fn unchecked(command: Command, key: Box<str>) -> Self {
        Self { command, form: Form::TEXT, key, value: Vec::new(), reply: None, is_retry: false }
    }
}

pub fn check_key(key: &str) -> Result<(), Error> {
    if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
        return Err(invalid_key(key, "it must have 1 to 250 bytes"));
    }
    if key.bytes().any(is_separator) {
        return Err(invalid_key(key, "it has a space or a control character"));
    }
    // A router would answer its own questions itself, and a change of a marker could unmark a
    // write.
    if key.as_bytes().starts_with(QUESTION_PREFIX)
        || key.starts_with(RESERVED_PREFIX)
        || marker::is_marker(key.as_bytes())
    {
        return Err(invalid_key(key, "its prefix is reserved"));
    }
    Ok(())
}

pub fn invalid_key(key: &str, cause: &'static str) -> Error {
    Error::InvalidKey { key: key.chars().take(MAX_KEY_BYTES).collect(), cause }
}

impl LeaseGuard {
    pub fn new(key: Box<str>, token: u64, queue: Arc<Queue>) -> Self {
        Self { key, token: Some(token), queue }
    }

    pub fn fill(mut self, value: &[u8], flags: u32, exptime: Exptime) -> Job {
        self.use_token(flags, exptime).with_value(value)
    }

    fn use_token(&mut self, flags: u32, exptime: Exptime) -> Job {
        let store = StoreCommand::new(StoreMode::LeaseSet, flags, exptime, self.token.take());
        Job::unchecked(Command::Store(store), std::mem::take(&mut self.key))
    }
}

impl Drop for LeaseGuard {
    /// A fill that has already expired uses the token up, and unlike a delete it can harm no later
    /// value.
    fn drop(&mut self) {
        if self.token.is_some() {
            let job = self.use_token(0, Exptime::new(-1));
            self.queue.push([job]);
            self.queue.wakeup.notify_one();
        }
    }
}

impl Queue {
    /// Submits the jobs, and waits for their results. The driver is woken only after the caller's
    /// task has polled its other futures, so that their jobs join these.
    pub async fn submit(&self, mut jobs: Vec<Job>) -> Vec<JobResult> {
        let mut receivers = Vec::with_capacity(jobs.len());
        for job in &mut jobs {
            let (sender, receiver) = oneshot::channel();
            job.reply = Some(sender);
            receivers.push(receiver);
        }
        let mut results = Vec::with_capacity(jobs.len());
        if !jobs.is_empty() {
            self.push(jobs);
            let _notify = NotifyOnDrop(&self.wakeup);
            let_others_run().await;
        }
        for receiver in receivers {
            results.push(receiver.await.unwrap_or_else(|_| {
                JobResult::Failed(Error::Unavailable("the client's runtime has ended".into()))
            }));
        }
        results
    }

    pub async fn submit_one(&self, job: Job) -> JobResult {
        self.submit(vec![job]).await.remove(0)
    }

    /// Takes all jobs, and also returns whether the client is gone.
    pub fn take(&self) -> (Vec<Job>, bool) {
        let mut state = self.state.lock();
        (std::mem::take(&mut state.jobs), state.is_closed)
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.wakeup.notify_one();
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().jobs.is_empty()
    }

    pub fn end(&self) {
        self.state.lock().has_ended = true;
        drop(self.take());
    }

    fn push(&self, jobs: impl IntoIterator<Item = Job>) {
        let mut state = self.state.lock();
        if !state.has_ended {
            state.jobs.extend(jobs);
        }
    }
}

/// Wakes the driver when dropped, so that a cancelled call's jobs are sent too.
struct NotifyOnDrop<'a>(&'a Notify);

impl Drop for NotifyOnDrop<'_> {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

/// tokio's own yield would first poll the sockets, which costs a system call.
async fn let_others_run() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return std::task::Poll::Ready(());
        }
        context.waker().wake_by_ref();
        std::task::Poll::Pending
    })
    .await
}

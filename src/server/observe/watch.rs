//! `watch`: events from every core, as lines for the connections that asked.
//!
//! A watcher that reads too slowly loses lines, and is told how many. It never
//! slows a request by more than the making of its line.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crossbeam::queue::ArrayQueue;
use parking_lot::RwLock;

use super::connection_info::ConnectionInfo;
use crate::base::time::UnixTime;
use crate::protocol::{
    Command, Failure, Form, Origin, Reply, StoreMode, Topic, Topics, url_encoded,
};
use crate::server::mailbox::{Call, CoreId, Mailboxes};
use crate::store::{Class, Summary};

const MAX_WATCHERS: usize = 20;
const QUEUED_LINES: usize = 2048;

/// The connections that watch, and the way to wake their cores.
pub struct Watchers {
    /// The topics of all watchers together.
    topics: AtomicU8,
    list: RwLock<Vec<Arc<Watcher>>>,
    events: AtomicU64,
    mailboxes: &'static Mailboxes,
    /// Gives each line its time since 1970.
    clock: fn() -> Duration,
}

struct Watcher {
    topics: Topics,
    core: CoreId,
    lines: ArrayQueue<String>,
    skipped: AtomicU64,
}

impl Watchers {
    pub fn new(mailboxes: &'static Mailboxes, clock: fn() -> Duration) -> Self {
        let (topics, list, events) = Default::default();
        Self { topics, list, events, mailboxes, clock }
    }

    #[inline]
    pub fn topics(&self) -> Topics {
        Topics(self.topics.load(Relaxed))
    }

    pub fn count(&self) -> usize {
        self.list.read().len()
    }

    pub fn subscribe(&'static self, topics: Topics, core: CoreId) -> Option<Subscription> {
        let mut list = self.list.write();
        (list.len() < MAX_WATCHERS).then(|| {
            let lines = ArrayQueue::new(QUEUED_LINES);
            let watcher = Arc::new(Watcher { topics, core, lines, skipped: 0.into() });
            list.push(Arc::clone(&watcher));
            self.topics.fetch_or(topics.0, Relaxed);
            Subscription { watchers: self, watcher }
        })
    }
}

/// One connection's place among the watchers, which ends when it is dropped.
pub struct Subscription {
    watchers: &'static Watchers,
    watcher: Arc<Watcher>,
}

impl Subscription {
    pub fn topics(&self) -> Topics {
        self.watcher.topics
    }

    pub fn take_lines(&self, out: &mut Vec<u8>) {
        let lines = &self.watcher.lines;
        (0..lines.len()).map_while(|_| lines.pop()).for_each(|line| out.extend(line.as_bytes()));
        if let skipped @ 1.. = self.watcher.skipped.swap(0, Relaxed) {
            out.extend(format!("skipped={skipped}\n").as_bytes());
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut list = self.watchers.list.write();
        list.retain(|watcher| !Arc::ptr_eq(watcher, &self.watcher));
        let topics = list.iter().fold(0, |topics, watcher| topics | watcher.topics.0);
        self.watchers.topics.store(topics, Relaxed);
    }
}

/// The events, in memcached's words.
impl Watchers {
    #[cold]
    fn publish(&self, topic: Topic, event: fmt::Arguments) {
        let time = (self.clock)();
        let number = self.events.fetch_add(1, Relaxed) + 1;
        let line = format!(
            "ts={}.{:06} gid={number} type={event}\n",
            time.as_secs(),
            time.subsec_micros()
        );
        for watcher in self.list.read().iter().filter(|watcher| watcher.topics.has(topic)) {
            if watcher.lines.push(line.clone()).is_err() {
                watcher.skipped.fetch_add(1, Relaxed);
            }
            self.mailboxes[watcher.core].nudge();
        }
    }

    #[cold]
    pub fn fetched(&self, key: &[u8], descriptor: i32, item: Option<&Summary>) {
        let key = url_encoded(key);
        let (status, class, size) = item
            .map_or(("not_found", 0, 0), |item| ("found", item.class().number(), item.value_bytes));
        let event = format_args!(
            "item_get key={key} status={status} clsid={class} cfd={descriptor} size={size}"
        );
        self.publish(Topic::Fetches, event);
    }

    #[cold]
    pub fn stored(&self, call: &Call, reply: &Reply, ttl: Option<u32>, class: Class) {
        let status = match reply {
            Reply::Stored { .. } => "stored",
            Reply::Exists => "exists",
            Reply::NotFound => "not_found",
            Reply::Failed(Failure::TooLarge) => "too_large",
            Reply::Failed(_) => "no_memory",
            _ => "not_stored",
        };
        let command = match call.request.command {
            Command::Store(store) => match store.mode {
                StoreMode::Set | StoreMode::Replace if store.compare.is_some() => "cas",
                StoreMode::Set => "set",
                StoreMode::Add => "add",
                StoreMode::Replace => "replace",
                StoreMode::Append => "append",
                StoreMode::Prepend => "prepend",
                StoreMode::LeaseSet => "lease-set",
            },
            _ => "set",
        };
        let (key, size) = (url_encoded(call.key.bytes), call.request.value.len());
        let (ttl, class, descriptor) = (ttl.unwrap_or(0), class.number(), call.caller.descriptor);
        let event = format_args!(
            "item_store key={key} status={status} cmd={command} ttl={ttl} clsid={class} cfd={descriptor} size={size}"
        );
        self.publish(Topic::Mutations, event);
    }

    #[cold]
    pub fn deleted(&self, call: &Call, item: &Summary) {
        let command = if matches!(call.request.form, Form::Meta { .. }) { "md" } else { "delete" };
        let (key, class, size) =
            (url_encoded(call.key.bytes), item.class().number(), item.value_bytes);
        let source = source_of(call);
        let event =
            format_args!("deleted key={key} cmd={command} clsid={class} size={size} {source}");
        self.publish(Topic::Deletions, event);
    }

    /// A prefix delete or a flush. Its items get no lines of their own.
    #[cold]
    pub fn deleted_range(&self, call: &Call) {
        let (prefix, source) = (url_encoded(call.request.value), source_of(call));
        let event = match call.request.command {
            Command::DeletePrefix => format_args!("deleted_prefix prefix={prefix} {source}"),
            _ => format_args!("flushed {source}"),
        };
        self.publish(Topic::Deletions, event);
    }

    pub fn evicted(&self, key: &[u8], item: &Summary, now: UnixTime) {
        let fetched = if item.recency.was_fetched() { "yes" } else { "no" };
        let ttl =
            if item.expires == UnixTime::NEVER { -1 } else { i64::from(item.expires.0 - now.0) };
        let (key, idle) = (url_encoded(key), item.recency.idle_seconds(now));
        let (class, size) = (item.class().number(), item.value_bytes);
        let event = format_args!(
            "eviction key={key} fetch={fetched} ttl={ttl} la={idle} clsid={class} size={size}"
        );
        self.publish(Topic::Evictions, event);
    }

    /// With a reason, the connection has closed. Without one, it has opened.
    pub fn connection(&self, peer: &ConnectionInfo, reason: Option<&str>) {
        if !self.topics().has(Topic::Connections) {
            return;
        }
        let (host, port, transport) = match peer.address {
            Some(address) => (address.ip().to_string(), address.port(), "tcp"),
            None => ("unix".into(), 0, "local"),
        };
        let (kind, reason) = reason.map_or(("conn_new", String::new()), |reason| {
            ("conn_close", format!(" reason={reason}"))
        });
        let descriptor = peer.descriptor;
        let event = format_args!(
            "{kind} rip={host} rport={port} transport={transport}{reason} cfd={descriptor}"
        );
        self.publish(Topic::Connections, event);
    }
}

/// The fields that say who asked for a delete.
fn source_of(call: &Call) -> String {
    let descriptor = call.caller.descriptor;
    match Origin::of(call.request) {
        None => format!("cfd={descriptor} by=client"),
        Some(Origin { label, unix_time: None }) => format!("cfd={descriptor} by={label}"),
        Some(Origin { label, unix_time: Some(time) }) => {
            format!("cfd={descriptor} by={label} read_at={time}")
        }
    }
}

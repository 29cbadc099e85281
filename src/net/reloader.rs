//! Compiles a topology again whenever its file, a file that it imports or one of its names has changed.

use std::collections::BTreeSet;
use std::env;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::fingerprint::Fingerprints;
use super::resolver::Resolver;
use super::source::{ConfigSource, Document};
use crate::router::ConfigOrigin;
use crate::topology::{Address, Environment, Resolve, Topology};

const MIN_DNS_INTERVAL: Duration = Duration::from_millis(10);

/// Adds what a router or a client needs to a compiled topology, or refuses it.
type Finish = Box<dyn Fn(&mut Topology, Resolve) -> Result<(), String> + Send>;

/// How often a [`Reloader`] looks at its file and its names.
#[derive(Clone, Copy)]
pub struct Schedule {
    /// If false, the file is read again only when that is asked for.
    pub watches_file: bool,
    pub poll_period: Duration,
    pub dns_interval: Duration,
}

/// Watches a topology's files and its DNS names. Its owner calls [`Self::poll`] in a loop.
pub struct Reloader {
    source: ConfigSource,
    schedule: Schedule,
    compiler: Compiler,
    /// The text of the topology in use.
    document: Document,
    /// The files when they were last read, and when they were last polled.
    read_fingerprints: Fingerprints,
    seen_fingerprints: Fingerprints,
    looked_up_at: Instant,
    /// The names to look up. Each poll takes one, so that a slow resolver does not keep signals
    /// waiting.
    due_names: Vec<String>,
    /// Names that change together make one new topology.
    has_new_address: bool,
}

struct Compiler {
    environment: Environment,
    /// As it was at the start, since a daemon leaves it.
    working_directory: PathBuf,
    finish: Finish,
    resolver: Resolver,
}

impl Reloader {
    pub fn load(
        source: ConfigSource,
        environment: Environment,
        schedule: Schedule,
        finish: impl Fn(&mut Topology, Resolve) -> Result<(), String> + Send + 'static,
    ) -> Result<(Self, Topology), String> {
        let mut compiler = Compiler {
            environment,
            working_directory: env::current_dir().unwrap_or_default(),
            finish: Box::new(finish),
            resolver: Resolver::default(),
        };
        let (outcome, fingerprints) = compiler.read(&source);
        let (document, topology) = outcome?;
        let reloader = Self {
            source,
            schedule: Schedule {
                dns_interval: schedule.dns_interval.max(MIN_DNS_INTERVAL),
                ..schedule
            },
            compiler,
            document,
            read_fingerprints: fingerprints.clone(),
            seen_fingerprints: fingerprints,
            looked_up_at: Instant::now(),
            due_names: Vec::new(),
            has_new_address: false,
        };
        Ok((reloader, topology))
    }

    /// Where the text in use came from.
    pub fn origin(&self) -> &ConfigOrigin {
        &self.document.origin
    }

    /// How long until the next [`Self::poll`].
    pub fn poll_delay(&self) -> Duration {
        if self.due_names.is_empty() {
            self.schedule.poll_period.min(self.schedule.dns_interval)
        } else {
            Duration::ZERO
        }
    }

    /// Returns a topology to install, if there is a new one. After an error, the last one stands.
    pub fn poll(&mut self, is_asked: bool) -> Result<Option<Topology>, String> {
        let fingerprints = self.read_fingerprints.retake();
        // A file that is still being written is left alone.
        let is_stable = self.seen_fingerprints == fingerprints;
        let has_changed =
            self.schedule.watches_file && is_stable && fingerprints != self.read_fingerprints;
        self.seen_fingerprints = fingerprints;
        if !is_asked && !has_changed {
            return self.refresh_a_name();
        }
        if !self.source.is_worth_rereading(&self.seen_fingerprints) {
            self.read_fingerprints = self.seen_fingerprints.clone();
            return Err(format!("{} is not a file that can be read again", self.source.name()));
        }
        let (outcome, fingerprints) = self.compiler.read(&self.source);
        self.read_fingerprints = fingerprints;
        let (document, topology) = outcome?;
        if !is_asked && document.is_same_as(&self.document) {
            return Ok(None);
        }
        self.document = document;
        Ok(Some(topology))
    }

    fn refresh_a_name(&mut self) -> Result<Option<Topology>, String> {
        let resolver = &mut self.compiler.resolver;
        if self.due_names.is_empty() && self.looked_up_at.elapsed() >= self.schedule.dns_interval {
            self.due_names.extend(resolver.all().cloned());
        }
        let Some(name) = self.due_names.pop() else { return Ok(None) };
        if resolver.refresh(&name) {
            tracing::info!("{name} is now {:?}", resolver.of(&name));
            self.has_new_address = true;
        }
        self.looked_up_at = Instant::now();
        let is_due = self.due_names.is_empty() && std::mem::take(&mut self.has_new_address);
        is_due.then(|| self.compiler.compile(&self.document)).transpose()
    }
}

impl Compiler {
    fn read(
        &mut self,
        source: &ConfigSource,
    ) -> (Result<(Document, Topology), String>, Fingerprints) {
        let (document, fingerprints) = source.read(&self.environment, &self.working_directory);
        let outcome = document.and_then(|document| {
            let topology = self.compile(&document)?;
            if !topology.ignored.is_empty() {
                tracing::info!(
                    "these settings have no effect here: {}",
                    topology.ignored.join(", ")
                );
            }
            topology.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            Ok((document, topology))
        });
        (outcome, fingerprints)
    }

    /// A check looks nothing up, because it may run where the names mean nothing.
    fn compile(&mut self, document: &Document) -> Result<Topology, String> {
        let (is_live, mut used) = (!self.environment.is_only_checking, BTreeSet::new());
        let resolve = &mut |name: &Address| {
            if let Address::Tcp { host, .. } = name {
                used.insert(host.clone());
            }
            if is_live { self.resolver.resolve(name) } else { Vec::new() }
        };
        let in_file =
            |cause: &dyn ToString| format!("{}: {}", document.origin.file, cause.to_string());
        let mut topology =
            Topology::compile(&document.text, document.format, &self.environment, resolve)
                .map_err(|error| in_file(&error))?;
        (self.finish)(&mut topology, resolve).map_err(|cause| in_file(&cause))?;
        self.resolver.keep_only(&used);
        Ok(topology)
    }
}

//! Keeps the topology up with its file and with DNS, on the main thread.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Routing;
use super::options::RoutingOptions;
use super::source::{Document, Source, Stamp};
use crate::names::Names;
use crate::server::error::StartError;
use crate::server::following::plan;
use crate::topology::{Address, Environment, Topology};

const MIN_DNS_INTERVAL: Duration = Duration::from_millis(10);

pub struct Reloader {
    source: Source,
    environment: Environment,
    /// The one in use.
    pub document: Document,
    pub names: Names,
    watches_file: bool,
    poll_period: Duration,
    /// Of the file as it was last read, and as it was last seen.
    read_stamp: Option<Stamp>,
    seen_stamp: Option<Stamp>,
    dns_interval: Duration,
    looked_up_at: Instant,
    /// One is looked up at a time, so that a slow resolver does not keep signals waiting.
    due_names: Vec<String>,
}

impl Reloader {
    /// `None` if the process is no router.
    pub fn load(options: &RoutingOptions) -> Result<Option<(Self, Topology)>, StartError> {
        let Some(source) = options.config.as_deref().map(Source::new) else { return Ok(None) };
        let (environment, stamp, mut names) =
            (options.environment(), source.stamp(), Names::default());
        let (document, topology) =
            read(&source, &environment, &mut names).map_err(StartError::Config)?;
        let reloader = Self {
            source,
            environment,
            document,
            names,
            watches_file: !options.disable_reload_configs,
            poll_period: options.file_observer_poll_period_ms,
            read_stamp: stamp,
            seen_stamp: stamp,
            dns_interval: options.dns_interval.max(MIN_DNS_INTERVAL),
            looked_up_at: Instant::now(),
            due_names: Vec::new(),
        };
        Ok(Some((reloader, topology)))
    }

    /// How long until the next [`Self::poll`].
    pub fn patience(&self) -> Duration {
        if self.due_names.is_empty() {
            self.poll_period.min(self.dns_interval)
        } else {
            Duration::ZERO
        }
    }

    /// Returns a topology to install, if there is a new one.
    pub fn poll(&mut self, is_asked: bool, routing: &Routing) -> Option<Topology> {
        let stamp = self.source.stamp();
        // A file that is still being written is left alone.
        let is_at_rest = std::mem::replace(&mut self.seen_stamp, stamp) == stamp;
        let has_changed = self.watches_file && is_at_rest && stamp != self.read_stamp;
        if !is_asked && !has_changed {
            return self.refresh_a_name(routing);
        }
        self.read_stamp = stamp;
        let outcome = match stamp {
            Some(_) => read(&self.source, &self.environment, &mut self.names),
            None => Err(format!("{} is not a file that can be read again", self.source.name())),
        };
        match outcome {
            Ok((document, _)) if !is_asked && document.text == self.document.text => None,
            Ok((document, topology)) => {
                self.document = document;
                routing.learn_addresses(&self.names);
                Some(topology)
            }
            Err(cause) => {
                tracing::error!("keeping the configuration as it is: {cause}");
                routing.config_failures.fetch_add(1, Relaxed);
                None
            }
        }
    }

    fn refresh_a_name(&mut self, routing: &Routing) -> Option<Topology> {
        if self.due_names.is_empty() && self.looked_up_at.elapsed() >= self.dns_interval {
            self.due_names.extend(self.names.all().cloned());
        }
        let name = self.due_names.pop()?;
        let has_changed = self.names.refresh(&name);
        self.looked_up_at = Instant::now();
        if !has_changed {
            return None;
        }
        tracing::info!("{name} is now {:?}", self.names.of(&name));
        routing.learn_addresses(&self.names);
        let edition = routing.fleet.edition();
        let mut pools = edition.topology.pools.iter().filter_map(|pool| pool.dns.as_ref());
        pools.find(|pool| matches!(pool, Address::Tcp { host, .. } if *host == name))?;
        let compiled = compile(&self.document, &self.environment, &mut self.names);
        compiled.inspect_err(|cause| tracing::error!("keeping the pools as they are: {cause}")).ok()
    }
}

fn read(
    source: &Source,
    environment: &Environment,
    names: &mut Names,
) -> Result<(Document, Topology), String> {
    let document = source.read().map_err(|error| format!("{}: {error}", source.name()))?;
    let topology = compile(&document, environment, names)?;
    if !topology.ignored.is_empty() {
        tracing::info!("these settings have no effect here: {}", topology.ignored.join(", "));
    }
    Ok((document, topology))
}

/// A check looks nothing up, because it may run where the names mean nothing.
fn compile(
    document: &Document,
    environment: &Environment,
    names: &mut Names,
) -> Result<Topology, String> {
    let is_live = !environment.is_only_checking;
    let members = &mut |name: &Address| if is_live { names.members(name) } else { Vec::new() };
    let topology = Topology::compile(&document.text, document.format, environment, members)
        .map_err(|error| format!("{}: {error}", document.origin.file))?;
    plan::check(&topology.invalidation)
        .map_err(|cause| format!("{}: {cause}", document.origin.file))?;
    if is_live {
        names.keep_to(&topology);
    }
    Ok(topology)
}

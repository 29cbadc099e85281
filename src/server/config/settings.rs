//! The options, checked against each other and against the machine.

use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};

use super::buffers::BufferSizes;
use super::commands::{AllowedCommands, CommandSettings};
use super::cpus;
use super::credentials::CredentialOptions;
use super::extended::ExtendedOption;
use super::flash::{FlashPath, FlashSettings};
use super::options::{Options, ProcessOptions, RestartOptions};
use super::pipeline::FollowOptions;
use super::router::RoutingOptions;
use super::security::{ClientCheck, SecuritySettings, Transport};
use super::values::{Port, Ports};
use super::xdp::XdpOptions;
use crate::io::DriverKind;
use crate::protocol::{ItemLimit, Protocols};
use crate::store::{self, LeaseTerms};

const DEFAULT_PORT: u16 = 11211;
const DEFAULT_CONNECTIONS: usize = 1024;
/// The kernel's usual ceiling, though a container's limit may be a thousand times that.
const MAX_DESCRIPTORS: u64 = 1 << 20;
const DEFAULT_ITEM_BYTES: usize = 1 << 20;
/// A router leaves it to its servers to refuse a value.
const DEFAULT_ROUTED_ITEM_BYTES: usize = 32 << 20;
/// A core takes about a quarter of a megabyte outside `-m`.
const MIN_BYTES_PER_DEFAULT_CORE: usize = 1 << 20;
/// memcached's default.
const USUAL_CORES: usize = 4;

/// Everything that the flags decide.
pub struct Settings {
    pub hosts: Vec<(String, Transport)>,
    pub tcp_ports: Vec<Port>,
    pub udp_port: Port,
    pub unix_socket: Option<PathBuf>,
    pub unix_mode: u32,
    pub xdp: XdpOptions,

    pub memory_bytes: usize,
    pub flash: FlashSettings,
    pub evicts: bool,
    pub lease_terms: LeaseTerms,
    pub keep_deleted_seconds: u32,
    pub counts_detail: bool,

    pub cores: usize,
    /// The CPU of each core.
    pub pinned_cpus: Option<Vec<usize>>,
    pub driver: Option<DriverKind>,
    pub metrics: Vec<SocketAddr>,
    pub has_family_metrics: bool,
    pub commands: CommandSettings,
    pub worker: WorkerSettings,
    pub process: ProcessOptions,
    pub restart: RestartOptions,
    pub security: SecuritySettings,
    pub router: RoutingOptions,
    pub credentials: CredentialOptions,
    pub pipeline: FollowOptions,
    /// The part of the command line that is mcrouter's, and that any client may see.
    pub mcrouter_arguments: String,
}

/// How a core admits connections and spends its idle time.
#[derive(Clone, Copy)]
pub struct WorkerSettings {
    pub max_connections: usize,
    /// That number comes from the limit on descriptors, and says nothing of how many are expected.
    pub is_limit_derived: bool,
    pub backlog: i32,
    /// Otherwise a connection past the limit waits, as under `-o no_maxconns_fast`.
    pub refuses_excess_connections: bool,
    pub idle_timeout: Option<Duration>,
    pub busy_poll: Option<Duration>,
    /// How many other cores share each core's CPU.
    pub siblings: usize,
    /// Only `/metrics` shows how long turns take, and measuring them costs a look at the clock.
    pub times_turns: bool,
}

impl Settings {
    /// The error says what is wrong with the command line.
    pub fn new(options: Options) -> Result<Self, String> {
        check_foreign_options(&options)?;
        let memory_bytes = (options.memory_limit as usize).saturating_mul(1 << 20);
        let threads = options.threads.map(usize::from);
        let chosen_cpus = options.cpus.as_ref().map(|list| list.take(threads)).transpose()?;
        let is_router = options.router.config.is_some();
        let cores = threads
            .or(chosen_cpus.as_ref().map(Vec::len))
            .unwrap_or_else(|| default_cores(cpus::usable(), memory_bytes, is_router));
        let (mut idle_timeout, mut refuses_excess_connections) = (None, true);
        for option in &options.extended {
            match *option {
                ExtendedOption::IdleTimeout(timeout) => idle_timeout = Some(timeout),
                ExtendedOption::RefuseExcessConnections(refuses) => {
                    refuses_excess_connections = refuses
                }
                _ => {}
            }
        }
        let (commands, leases) = (options.commands, options.leases);
        let security = options.security.settings(&options.extended, &options.credentials)?;
        let (tcp_ports, udp_port) = match (options.port, options.udp_port.unwrap_or(Port::Off)) {
            _ if options.unix_socket.is_some() => (Vec::new(), Port::Off),
            (tcp, udp) if !security.tls_ports.is_empty() => (tcp.unwrap_or_default().0, udp),
            (Some(Ports(tcp)), Port::Off) if tcp.is_empty() => {
                return Err("-p 0 leaves nothing to listen on: add -U or -s".into());
            }
            (Some(Ports(tcp)), udp) => (tcp, udp),
            (None, Port::Off) => (vec![Port::Fixed(DEFAULT_PORT)], Port::Off),
            (None, udp) => (vec![udp], udp),
        };
        let given_limit = match (options.conn_limit, options.max_conns) {
            (Some(count), _) | (_, Some(count @ 2..)) => Some(count as usize),
            (None, None) if !is_router => Some(DEFAULT_CONNECTIONS),
            _ => None,
        };
        let item_size = options.max_item_size.unwrap_or_else(|| {
            let routed =
                if is_router { DEFAULT_ROUTED_ITEM_BYTES.min(memory_bytes / 2) } else { 0 };
            format!("{}m", DEFAULT_ITEM_BYTES.max(routed) >> 20)
        });
        if !is_router && options.credentials.is_given() {
            return Err("--login-file and --pem-* need --config".into());
        }
        if udp_port != Port::Off && (security.accounts_file.is_some() || security.tls.is_some()) {
            return Err(
                "-U cannot go with -Y, -S or -Z, because UDP has neither logins nor TLS".into()
            );
        }
        if options.xdp.interface.is_some() && udp_port == Port::Off {
            return Err("--xdp serves only UDP, so it needs -U and cannot go with -s".into());
        }
        let protocols = protocols(&options.protocol)?;
        if protocols == Protocols::Binary
            && security.accounts_file.is_some()
            && !security.allows_sasl
        {
            return Err("-Y with -B binary needs -S, which is how a binary client logs in".into());
        }
        let item_limit = item_limit(&item_size, memory_bytes)?;
        Ok(Self {
            hosts: hosts(&options.listen, &security)?,
            tcp_ports,
            udp_port,
            unix_socket: options.unix_socket,
            unix_mode: options.unix_mask,
            xdp: options.xdp,
            memory_bytes,
            flash: FlashSettings::new(
                &options.extended,
                item_limit.bytes as usize,
                store::Config::shards_for(memory_bytes, cores),
            )?,
            evicts: !options.disable_evictions,
            lease_terms: LeaseTerms {
                lifetime: leases.lease_seconds,
                interval: leases.lease_interval_seconds,
            },
            keep_deleted_seconds: leases.stale_seconds,
            counts_detail: options.prefix_delimiter.is_some(),
            commands: CommandSettings {
                protocols,
                item_limit,
                uses_cas: !commands.disable_cas,
                allows: AllowedCommands {
                    shutdown: commands.enable_shutdown,
                    flush: !commands.disable_flush_all,
                    dumps: !commands.disable_dumping,
                    watch: !commands.disable_watch,
                },
                allows_sasl: security.allows_sasl,
                lease_lifetime: leases.lease_seconds,
                guarded_prefixes: leases
                    .guard_fills
                    .into_iter()
                    .map(OsStringExt::into_vec)
                    .collect(),
                prefix_delimiter: options.prefix_delimiter.unwrap_or(b':'),
            },
            worker: WorkerSettings {
                max_connections: given_limit.unwrap_or_else(connections_by_descriptors),
                is_limit_derived: given_limit.is_none(),
                backlog: options.listen_backlog,
                refuses_excess_connections,
                idle_timeout: idle_timeout.filter(|timeout| !timeout.is_zero()),
                busy_poll: options.busy_poll,
                siblings: if chosen_cpus.is_some() { 0 } else { (cores - 1) / cpus::usable() },
                times_turns: options.metrics.is_some(),
            },
            security,
            credentials: options.credentials,
            cores,
            pinned_cpus: chosen_cpus
                .or_else(|| cpus::by_default(cores))
                .filter(|_| !options.no_pin),
            metrics: options.metrics.map_or(Vec::new(), |addresses| addresses.0),
            has_family_metrics: options.metrics_families,
            driver: options.driver,
            process: options.process,
            restart: options.restart,
            router: options.router,
            pipeline: options.pipeline,
            mcrouter_arguments: options.mcrouter.shown.join(" "),
        })
    }

    /// A router's settings in effect, by the names of mcrouter's variables.
    pub fn mcrouter_options(&self) -> Vec<(&'static str, String)> {
        let list = |ports: &[Port]| {
            let numbers = ports.iter().filter_map(|port| Some(port.number()?.to_string()));
            Vec::from_iter(numbers).join(",")
        };
        let path =
            |path: Option<&PathBuf>| path.map_or(String::new(), |it| it.display().to_string());
        let tls = self.security.tls.as_ref();
        let requires_certificates =
            tls.is_some_and(|tls| tls.transport == Transport::Tls(ClientCheck::Required));
        let mut options = self.router.mcrouter_options();
        options.extend([
            ("num_proxies", self.cores.to_string()),
            ("max_conns", self.worker.max_connections.to_string()),
            ("tcp_listen_backlog", self.worker.backlog.to_string()),
            ("listen_addresses", Vec::from_iter(self.hosts.iter().map(|it| &it.0[..])).join(",")),
            ("ports", list(&self.tcp_ports)),
            ("ssl_ports", list(&self.security.tls_ports)),
            ("unix_domain_sock", path(self.unix_socket.as_ref())),
            ("pem_cert_path", path(self.credentials.pem_cert_path.as_ref())),
            ("pem_key_path", path(self.credentials.pem_key_path.as_ref())),
            ("pem_ca_path", path(self.credentials.pem_ca_path.as_ref())),
            ("server_pem_cert_path", path(tls.map(|tls| &tls.chain))),
            ("server_pem_key_path", path(tls.map(|tls| &tls.key))),
            ("server_pem_ca_path", path(tls.and_then(|tls| tls.roots.as_ref()))),
            ("ssl_require_peer_certs", u8::from(requires_certificates).to_string()),
        ]);
        options
    }

    /// The CPUs on which the cores may run.
    pub fn cpus(&self) -> Vec<usize> {
        self.pinned_cpus.clone().unwrap_or_else(cpus::allowed)
    }

    pub fn buffer_sizes(&self) -> BufferSizes {
        BufferSizes::new(self.memory_bytes, self.cores, self.router.config.is_some())
    }

    /// `flash_ids` are those of the flash files.
    pub fn store_config(&self, seed: u64, flash_ids: impl Iterator<Item = u64>) -> store::Config {
        store::Config {
            memory_bytes: self.memory_bytes,
            shards: store::Config::shards_for(self.memory_bytes, self.cores),
            cores: self.cores,
            max_item_bytes: self.commands.item_limit.bytes as usize,
            seed,
            first_cas: 0,
            evicts: self.evicts,
            lease_terms: self.lease_terms,
            keep_deleted_seconds: self.keep_deleted_seconds,
            flash: self.flash.geometry.shape(flash_ids),
        }
    }
}

/// A cache gets no more than can own a shard, so that a small one stays small on a large host.
fn default_cores(cpus: usize, memory_bytes: usize, is_router: bool) -> usize {
    let useful = if is_router { cpus } else { store::Config::shards_for(memory_bytes, cpus) };
    useful.max(USUAL_CORES).min(cpus).min(memory_bytes / MIN_BYTES_PER_DEFAULT_CORE)
}

/// A quarter of the descriptors is left for the connections to servers.
fn connections_by_descriptors() -> usize {
    let hard = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(_, hard)| hard.min(MAX_DESCRIPTORS));
    DEFAULT_CONNECTIONS.max((hard - hard / 4) as usize)
}

/// Refuses those that matter, and logs the rest.
fn check_foreign_options(options: &Options) -> Result<(), String> {
    let foreign = &options.foreign;
    let refuse = |option: &str, feature: &str| {
        Err(format!("{option} asks for {feature}, which lookaside does not have"))
    };
    let flags = [
        (foreign.slab_growth_factor.is_some(), "-f"),
        (foreign.slab_min_size.is_some(), "-n"),
        (foreign.max_reqs_per_event.is_some(), "-R"),
        (foreign.napi_ids.is_some(), "-N"),
        (foreign.enable_largepages, "-L"),
    ];
    let mut ignored: Vec<_> =
        flags.iter().filter(|flag| flag.0).map(|flag| flag.1.to_owned()).collect();
    for option in &options.extended {
        match option {
            ExtendedOption::Unsupported { name, feature } => {
                return refuse(&format!("-o {name}"), feature);
            }
            ExtendedOption::WithoutEffect(name) => ignored.push(format!("-o {name}")),
            ExtendedOption::FlashPath(FlashPath { bucket: Some(bucket), .. }) => {
                ignored.push(format!("the :{bucket} of -o ext_path"));
            }
            _ => {}
        }
    }
    if !options.mcrouter.refusals.is_empty() {
        return Err(options.mcrouter.refusals.join("; "));
    }
    ignored.extend_from_slice(&options.mcrouter.ignored);
    if !ignored.is_empty() {
        tracing::info!("these tuning options have no effect here: {}", ignored.join(", "));
    }
    options.mcrouter.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(())
}

fn hosts(
    lists: &[String],
    security: &SecuritySettings,
) -> Result<Vec<(String, Transport)>, String> {
    let addresses = lists.iter().flat_map(|list| list.split([',', ';']));
    let hosts = addresses.filter(|address| !address.trim().is_empty()).map(|address| {
        host_of(address, None, security).map_err(|cause| format!("-l {address:?}: {cause}"))
    });
    let hosts: Vec<_> = hosts.collect::<Result<_, _>>()?;
    if hosts.is_empty() { Err("-l names no address".into()) } else { Ok(hosts) }
}

/// An address of `-l` without memcached's prefixes, and what those ask for.
fn host_of(
    address: &str,
    asked: Option<Transport>,
    security: &SecuritySettings,
) -> Result<(String, Transport), String> {
    let address = address.trim();
    let (asked, rest) = match address.split_once(':') {
        Some(("notls", rest)) => (Some(Transport::Plain), rest),
        Some(("btls", rest)) => (Some(Transport::Tls(ClientCheck::None)), rest),
        Some(("mtls", rest)) => (Some(Transport::Tls(ClientCheck::Required)), rest),
        Some(("proto[negotiating]", rest)) => (asked, rest),
        Some((prefix, rest)) if prefix.starts_with("tag[") => (asked, rest),
        Some((prefix, _)) if prefix.starts_with("proto[") => {
            return Err(format!("the prefix {prefix:?} is not supported"));
        }
        _ => return Ok((address.into(), security.transport(asked)?)),
    };
    host_of(rest, asked, security)
}

fn protocols(name: &str) -> Result<Protocols, String> {
    match name {
        "auto" => Ok(Protocols::Any),
        "ascii" => Ok(Protocols::Text),
        "binary" => Ok(Protocols::Binary),
        _ => Err(format!("-B {name:?} is not one of auto, ascii and binary")),
    }
}

fn item_limit(text: &str, memory_bytes: usize) -> Result<ItemLimit, String> {
    let (digits, unit) = match (text.strip_suffix(['k', 'K']), text.strip_suffix(['m', 'M'])) {
        (Some(digits), _) => (digits, 1 << 10),
        (_, Some(digits)) => (digits, 1 << 20),
        _ => (text, 1),
    };
    let count: usize =
        digits.parse().map_err(|_| format!("-I {text:?} is not a size such as 512k or 2m"))?;
    match count.saturating_mul(unit) {
        ..1024 => Err("-I cannot be less than 1024 bytes".into()),
        bytes if bytes > 1 << 30 => Err("-I cannot be more than 1024m".into()),
        bytes if bytes > memory_bytes / 2 => Err(format!("-I {text} is more than half of -m")),
        bytes => Ok(ItemLimit { bytes: bytes as u32 }),
    }
}

#[cfg(test)]
mod tests {
    use super::default_cores;

    #[test]
    fn a_small_cache_on_a_large_host_has_few_cores_by_default() {
        let on_64_cpus = [2, 16, 64, 256, 4096].map(|mb| default_cores(64, mb << 20, false));
        assert_eq!(on_64_cpus, [2, 4, 4, 16, 64]);
        assert_eq!([default_cores(2, 64 << 20, false), default_cores(64, 64 << 20, true)], [2, 64]);
    }
}

//! The options, checked against each other and against the machine.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::thread;

use super::error::StartError;
use super::options::{Options, Port};
use crate::io::DriverKind;
use crate::protocol::ItemLimit;
use crate::store::MIN_SHARD_BYTES;

const DEFAULT_PORT: u16 = 11211;
const MAX_CORES: usize = 1024;

#[derive(Debug)]
pub struct Settings {
    pub hosts: Vec<String>,
    pub tcp_port: Port,
    pub udp_port: Port,
    pub unix_socket: Option<PathBuf>,
    pub memory_bytes: usize,
    pub item_limit: ItemLimit,
    pub max_connections: usize,
    pub cores: usize,
    /// The CPU of each core.
    pub pinned_cpus: Option<Vec<usize>>,
    pub driver: Option<DriverKind>,
    pub user: Option<String>,
}

impl Settings {
    pub fn new(options: Options) -> Result<Self, StartError> {
        let memory_bytes = options.memory_limit.get().saturating_mul(1 << 20);
        let usable_cpus = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let cores = match options.threads {
            Some(threads) if threads.get() > MAX_CORES => {
                return Err(StartError::Usage(format!("-t can be at most {MAX_CORES}")));
            }
            Some(threads) => threads.get(),
            None => usable_cpus.min(memory_bytes / MIN_SHARD_BYTES).min(MAX_CORES),
        };
        let (tcp_port, udp_port) = match (options.port, options.udp_port) {
            _ if options.unix_socket.is_some() => (Port::Off, Port::Off),
            (Some(Port::Off), None | Some(Port::Off)) => {
                return Err(StartError::Usage(
                    "-p 0 leaves nothing to listen on: add -U or -s".into(),
                ));
            }
            (Some(tcp), udp) => (tcp, udp.unwrap_or(Port::Off)),
            (None, None | Some(Port::Off)) => (Port::Fixed(DEFAULT_PORT), Port::Off),
            (None, Some(udp)) => (udp, udp),
        };
        Ok(Self {
            hosts: options.listen,
            tcp_port,
            udp_port,
            unix_socket: options.unix_socket,
            memory_bytes,
            item_limit: item_limit(&options.max_item_size, memory_bytes)
                .map_err(StartError::Usage)?,
            max_connections: options.conn_limit.get(),
            cores,
            pinned_cpus: cpus_to_pin(cores, usable_cpus).filter(|_| !options.no_pin),
            driver: options.driver,
            user: options.user,
        })
    }
}

fn cpus_to_pin(cores: usize, usable_cpus: usize) -> Option<Vec<usize>> {
    let allowed = core_affinity::get_core_ids()?;
    // Under a CPU quota, the machine's other containers would pick the same CPUs.
    let has_them_all = usable_cpus >= allowed.len();
    (has_them_all && cores <= allowed.len())
        .then(|| allowed[..cores].iter().map(|cpu| cpu.id).collect())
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

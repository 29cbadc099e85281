//! Starts and stops the servers.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use anyhow::{Context, Result, bail};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use super::{Load, Options};
use crate::load::Target;
use crate::workload::Workload;

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// Both servers need less than this for an item, besides a quarter more than its key and value.
const ITEM_OVERHEAD_BYTES: usize = 128;
const MIN_MEMORY_MB_PER_THREAD: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    Lookaside,
    Memcached,
    Pogocache,
    Twemproxy,
    Null,
}

/// Killed when dropped.
pub struct Server {
    child: Child,
    command: Command,
    pub contender: Contender,
    pub address: SocketAddr,
    certificate: Option<PathBuf>,
    pub fixed_reply: bool,
    /// The interface on which the load generator uses AF_XDP to reach it.
    pub client_interface: Option<String>,
}

impl Server {
    /// With a certificate, the server speaks TLS.
    pub fn for_load(
        contender: Contender,
        load: &Load,
        certificate: Option<&Path>,
        options: &Options,
    ) -> Result<Self> {
        let sizing = Sizing::of(load);
        let mut server = match (contender, &options.pogocache) {
            (Contender::Null, _) => Self::null(&load.workload, options)?,
            (Contender::Pogocache, Some(program)) => Self::pogocache(program, sizing, certificate)?,
            _ => {
                let mut flags = Vec::new();
                if let Some(path) = certificate.map(Path::display) {
                    flags.extend(["-Z".into(), format!("-ossl_chain_cert={path},ssl_key={path}")]);
                }
                if contender == Contender::Lookaside {
                    flags.extend_from_slice(&load.lookaside_flags);
                }
                Self::cache(contender, sizing, &flags, options)?
            }
        };
        server.certificate = certificate.map(Into::into);
        Ok(server)
    }

    fn null(workload: &Workload, options: &Options) -> Result<Self> {
        let Workload { key_bytes, value_bytes, multiget, .. } = workload;
        let (host, fixed_reply) = (&options.host, workload.suits_fixed_reply());
        let address = SocketAddr::new(host.ip(), free_address()?.port());
        let mut flags = format!("null --listen {address} --value-bytes {value_bytes}");
        if fixed_reply {
            flags += &format!(" --fixed-reply --key-bytes {key_bytes} --multiget {multiget}");
        }
        let mut command = Command::new(host.bench()?);
        command.args(flags.split(' '));
        let mut server = Self::start(Contender::Null, host.server(command, 1)?, address)?;
        server.fixed_reply = fixed_reply;
        Ok(server)
    }

    /// It keeps its own limit of memory, which is most of the machine's.
    fn pogocache(program: &Path, sizing: Sizing, certificate: Option<&Path>) -> Result<Self> {
        let (Sizing { threads, connections, .. }, address) = (sizing, free_address()?);
        let (host, port) = (address.ip(), address.port().to_string());
        let mut command = Command::new(program);
        command.args(format!("-h {host} --threads {threads} --maxconns {connections}").split(' '));
        if let Some(path) = certificate {
            command.args(["-p", "0", "--tlsport", &port]);
            for flag in ["--tlscert", "--tlskey", "--tlscacert"] {
                command.arg(flag).arg(path);
            }
        } else {
            command.args(["-p", &port]);
        }
        command.stdin(Stdio::null()).stdout(Stdio::null());
        Self::start(Contender::Pogocache, command, address)
    }

    pub fn cache(
        contender: Contender,
        sizing: Sizing,
        more_flags: &[String],
        options: &Options,
    ) -> Result<Self> {
        let is_ours = contender == Contender::Lookaside;
        let Sizing { memory_mb, threads, connections, udp } = sizing;
        let (host, port) = (options.host.ip(), free_address()?.port());
        let udp_port = if udp { port } else { 0 };
        let flags = format!(
            "-l {host} -p {port} -U {udp_port} -t {threads} -m {memory_mb} -c {connections} -u nobody"
        );
        let mut command =
            Command::new(if is_ours { &options.lookaside } else { &options.memcached });
        command.args(flags.split(' ')).args(more_flags);
        Self::start(contender, options.host.server(command, threads.min(2))?, (host, port).into())
    }

    /// As memcached needs it to save its cache.
    pub fn stop(&mut self) -> Result<()> {
        kill(Pid::from_raw(self.child.id() as i32), Signal::SIGUSR1)?;
        Ok(self.child.wait().map(drop)?)
    }

    pub fn start_again(&mut self) -> Result<()> {
        self.child = self.command.spawn()?;
        self.wait_until_listening()
    }

    pub fn take_over(&mut self, memory_mb: usize) -> Result<()> {
        self.command.args(["--takeover", "-m", &memory_mb.to_string()]);
        let mut old = mem::replace(&mut self.child, self.command.spawn()?);
        while old.try_wait()?.is_none() {
            if self.child.try_wait()?.is_some() {
                self.child = old;
                bail!("the takeover failed");
            }
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    pub fn target(&self) -> Target {
        Target {
            server: self.address.to_string(),
            udp_port: None,
            udp_ports: NonZeroU16::MIN,
            xdp: self.client_interface.clone(),
            tls_ca: self.certificate.clone(),
            fixed_reply: self.fixed_reply,
        }
    }

    pub fn resident_bytes(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let kilobytes =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
        Ok(kilobytes.context("the server has exited")?.trim().parse::<f64>()? * 1024.0)
    }

    /// A counter of `/proc/PID/io`.
    pub fn io_bytes(&self, name: &str) -> Result<f64> {
        let path = format!("/proc/{}/io", self.child.id());
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        let bytes = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        Ok(bytes.with_context(|| format!("{path} has no {name}"))?.parse()?)
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        let clock = clock_getcpuclockid(Pid::from_raw(self.child.id() as i32))?;
        Ok(Duration::from(clock.now()?).as_secs_f64())
    }

    pub fn start(contender: Contender, mut command: Command, address: SocketAddr) -> Result<Self> {
        let child = command.stderr(Stdio::piped()).spawn();
        let child =
            child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let mut server = Self {
            child,
            command,
            contender,
            address,
            certificate: None,
            fixed_reply: false,
            client_interface: None,
        };
        server.wait_until_listening().with_context(|| format!("{contender:?} did not start"))?;
        Ok(server)
    }

    fn wait_until_listening(&mut self) -> Result<()> {
        let start = Instant::now();
        while TcpStream::connect(self.address).is_err() {
            if self.child.try_wait()?.is_some() {
                bail!(self.child.stderr.take().map_or(Ok(String::new()), std::io::read_to_string)?);
            }
            if start.elapsed() > START_TIMEOUT {
                bail!("it is not listening after {START_TIMEOUT:?}");
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The flags that both caches get.
#[derive(Clone, Copy)]
pub struct Sizing {
    pub memory_mb: usize,
    pub threads: usize,
    pub connections: usize,
    pub udp: bool,
}

impl Sizing {
    /// With memory to hold every key twice over.
    fn of(load: &Load) -> Self {
        let workload = &load.workload;
        let item_bytes =
            (workload.key_bytes + workload.sizes().most as usize) * 5 / 4 + ITEM_OVERHEAD_BYTES;
        let (memory_mb, threads) =
            (64 + ((2 * item_bytes * workload.keys.get() as usize) >> 20), load.threads());
        Self {
            memory_mb: memory_mb.max(MIN_MEMORY_MB_PER_THREAD * threads),
            threads,
            connections: 1024 + 2 * workload.connections.get(),
            udp: workload.udp,
        }
    }
}

pub fn free_address() -> Result<SocketAddr> {
    for _ in 0..100 {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        if UdpSocket::bind(address).is_ok() {
            return Ok(address);
        }
    }
    bail!("found no port that is free for both TCP and UDP")
}

#[derive(Clone, Copy)]
pub struct Cpus([usize; 2]);

impl Cpus {
    pub fn first_two() -> Result<Self> {
        match core_affinity::get_core_ids().as_deref() {
            Some([first, second, ..]) => Ok(Self([first.id, second.id])),
            _ => bail!("the shootout needs two CPUs"),
        }
    }

    /// The server's CPUs, and the client's.
    pub fn divide(self, apart: bool) -> (Vec<usize>, Vec<usize>) {
        if apart { (vec![self.0[0]], vec![self.0[1]]) } else { (self.0.to_vec(), self.0.to_vec()) }
    }
}

/// Confines the calling thread, and all that it starts from now on.
pub fn run_on(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|&cpu| set.set(cpu))?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}

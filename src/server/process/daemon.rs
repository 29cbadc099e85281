//! `-d`, `-P`, systemd's notices, and the file in which scripts learn a port that was picked.
//!
//! The daemon is a second run of this program. The first waits until it serves,
//! so errors still reach the terminal and the exit code.

use std::env;
use std::ffi::{CString, OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{self, Command, ExitCode, Stdio};

use nix::sys::prctl;
use nix::unistd;

/// Set for the second run. Scripts find the process by name, which may be `memcached`.
const DAEMON_NAME: &str = "LOOKASIDE_DAEMON_NAME";
const SYSTEMD_SOCKET: &str = "NOTIFY_SOCKET";
const PORT_FILE: &str = "MEMCACHED_PORT_FILENAME";

pub fn is_daemon() -> bool {
    env::var_os(DAEMON_NAME).is_some()
}

/// Returns when the daemon is serving, or has failed.
pub fn spawn() -> io::Result<ExitCode> {
    let mut arguments = env::args_os();
    let mut daemon = Command::new(env::current_exe()?)
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .env(DAEMON_NAME, own_name()?)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    if daemon.stdout.take().is_some_and(|mut ready| ready.read_exact(&mut [0]).is_ok()) {
        return Ok(ExitCode::SUCCESS);
    }
    Ok(daemon.wait()?.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}

/// Not `prctl::get_name`, which has the kernel write to an immutable buffer.
/// An optimised build then takes the name for a run of NULs.
fn own_name() -> io::Result<OsString> {
    let line = fs::read("/proc/self/comm")?;
    Ok(OsStr::from_bytes(line.strip_suffix(b"\n").unwrap_or(&line)).into())
}

/// Lets the first run end. As in memcached, only a verbose daemon goes on logging, unless
/// systemd has started it.
pub fn detach(keeps_log: bool) -> io::Result<()> {
    let null = File::options().write(true).open("/dev/null")?;
    prctl::set_name(&CString::new(env::var_os(DAEMON_NAME).unwrap_or_default().as_bytes())?)?;
    unistd::setsid()?;
    env::set_current_dir("/")?;
    if !keeps_log && env::var_os(SYSTEMD_SOCKET).is_none() {
        unistd::dup2_stderr(&null)?;
    }
    // If the first run was killed, this process may still be the only one that serves.
    let _ = unistd::write(io::stdout(), b"\n");
    Ok(unistd::dup2_stdout(&null)?)
}

/// Tells systemd, if that is listening. The process names itself, because after a crash no predecessor does.
pub fn report_ready() {
    let _ = notify(&format!("MAINPID={}\nREADY=1\n", process::id()));
}

/// Call this before the exit, or systemd takes that for the end of the service.
pub fn report_successor(pid: u32) {
    let _ = notify(&format!("MAINPID={pid}\n"));
}

fn notify(message: &str) -> io::Result<()> {
    let Some(name) = env::var_os(SYSTEMD_SOCKET) else { return Ok(()) };
    let address = match name.as_bytes() {
        [b'@', name @ ..] => net::SocketAddr::from_abstract_name(name)?,
        _ => net::SocketAddr::from_pathname(name)?,
    };
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address).map(drop)
}

/// The file of `-P`, which is removed when this is dropped.
pub struct PidFile(PathBuf);

impl PidFile {
    pub fn write(path: &Path) -> io::Result<Self> {
        write_whole(path, format!("{}\n", process::id()))?;
        Ok(Self(path::absolute(path)?))
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

pub fn write_port_file(tcp: &[SocketAddr], udp: &[Vec<SocketAddr>]) -> io::Result<()> {
    let Some(path) = env::var_os(PORT_FILE) else { return Ok(()) };
    let line = |kind: &str, address: &SocketAddr| {
        format!("{kind} INET{}: {}\n", if address.is_ipv6() { "6" } else { "" }, address.port())
    };
    let udp = udp.iter().flat_map(|by_core| by_core.first()).map(|address| line("UDP", address));
    write_whole(path.as_ref(), tcp.iter().map(|address| line("TCP", address)).chain(udp).collect())
}

/// Whoever polls for the file never sees a part of it.
fn write_whole(path: &Path, contents: String) -> io::Result<()> {
    let partial = path.with_added_extension("tmp");
    fs::write(&partial, contents)?;
    fs::rename(partial, path)
}

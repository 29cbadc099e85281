//! Starts a server, possibly under restrictions, and watches its process.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::{Client, PATIENCE, built, free_address, wait_until};

#[derive(Clone)]
pub struct Launch {
    arguments: Vec<String>,
    /// Programs that restrict the process, and then run what follows them.
    wrappers: Vec<String>,
    denied_calls: Vec<i64>,
}

impl Launch {
    /// Two cores, so that half of all keys belong to another.
    pub fn new() -> Self {
        Self::bare().flags("-p -1 -t 2 -u root --no-pin")
    }

    pub fn bare() -> Self {
        Self { arguments: Vec::new(), wrappers: Vec::new(), denied_calls: Vec::new() }
    }

    pub fn flags(self, flags: &str) -> Self {
        self.arguments(flags.split_whitespace())
    }

    pub fn arguments<'a>(mut self, arguments: impl IntoIterator<Item = &'a str>) -> Self {
        self.arguments.extend(arguments.into_iter().map(str::to_owned));
        self
    }

    /// Follows this database in place of the first that it was given.
    pub fn following(mut self, url: &str) -> Self {
        let flag = self.arguments.iter().position(|argument| argument == "--follow").unwrap();
        self.arguments[flag + 1] = url.into();
        self
    }

    pub fn at(self, address: SocketAddr) -> Self {
        self.flags(&format!("-l {address}"))
    }

    /// A program, or a variable of the environment, that comes before the server's name.
    pub fn wrapped<'a>(mut self, wrapper: impl IntoIterator<Item = &'a str>) -> Self {
        self.wrappers.extend(wrapper.into_iter().map(str::to_owned));
        self
    }

    /// An option of `prlimit`.
    pub fn limit(mut self, option: &str) -> Self {
        self.wrappers.extend(["prlimit", option].map(str::to_owned));
        self
    }

    /// Keeps root from raising or ignoring limits.
    pub fn unprivileged(mut self) -> Self {
        if nix::unistd::geteuid().is_root() {
            let wrapper = ["setpriv", "--bounding-set=-sys_resource,-ipc_lock"];
            self.wrappers.extend(wrapper.map(str::to_owned));
        }
        self
    }

    /// Has seccomp fail these system calls with `EPERM`, as Docker does.
    pub fn deny(mut self, calls: &[i64]) -> Self {
        self.denied_calls.extend(calls);
        self
    }

    #[track_caller]
    pub fn start(self) -> Server {
        self.spawn().started()
    }

    /// The exit code and standard error of a server that should not last.
    pub fn fail(self) -> (i32, String) {
        self.spawn().exit()
    }

    #[track_caller]
    pub fn assert_refused(self, expected_code: i32, cause: &str) {
        let (code, log) = self.fail();
        assert!(code == expected_code && log.contains(cause), "{code} {log}");
    }

    pub fn spawn(self) -> Server {
        let mut command = Command::new("env");
        command.args(self.wrappers).arg(built("lookaside")).args(self.arguments);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        // A filter binds the thread that installs it, and that thread's children.
        let spawner = thread::spawn(move || {
            if !self.denied_calls.is_empty() {
                seccompiler::apply_filter(&denying(&self.denied_calls)).unwrap();
            }
            command.spawn().unwrap()
        });
        let mut child = spawner.join().unwrap();
        let (sender, lines) = mpsc::channel();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        thread::spawn(move || {
            stderr.lines().map_while(Result::ok).try_for_each(|l| sender.send(l))
        });
        Server { child, lines, log: Vec::new() }
    }
}

fn denying(calls: &[i64]) -> BpfProgram {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let (denial, machine) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH);
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, denial, machine.try_into().unwrap());
    filter.unwrap().try_into().unwrap()
}

/// Killed when dropped.
pub struct Server {
    child: Child,
    lines: Receiver<String>,
    /// Standard error, as far as it has been read: at first, to the start-up line.
    pub log: Vec<String>,
}

impl Server {
    /// The one that `MEMCACHED` names, or else the one on the `PATH`.
    pub fn memcached() -> Self {
        Self::memcached_at(free_address([127, 0, 0, 1]), &[])
    }

    pub fn memcached_at(address: SocketAddr, flags: &[&str]) -> Self {
        let child = Command::new(std::env::var_os("MEMCACHED").unwrap_or("memcached".into()))
            .args(["-l", &address.ip().to_string(), "-p", &address.port().to_string()])
            .args(["-u", "root"])
            .args(flags)
            .spawn()
            .expect("memcached, which scripts/test installs");
        let log = vec![format!("memcached on tcp {address}; cores: any")];
        let server = Self { child, lines: mpsc::channel().1, log };
        wait_until("memcached listens", || TcpStream::connect(address).is_ok());
        server
    }

    #[track_caller]
    pub fn started(mut self) -> Self {
        self.await_line("lookaside: version");
        self
    }

    /// Reads standard error up to the next line with this in it.
    #[track_caller]
    pub fn await_line(&mut self, part: &str) {
        loop {
            let line = self.lines.recv_timeout(PATIENCE);
            self.log.push(line.unwrap_or_else(|_| panic!("no {part:?} after {:?}", self.log)));
            if self.log.last().unwrap().contains(part) {
                return;
            }
        }
    }

    /// The same, unless such a line has been read already.
    #[track_caller]
    pub fn await_ever(&mut self, part: &str) {
        if !self.has_logged(part) {
            self.await_line(part);
        }
    }

    /// Among the lines that have been awaited or passed over.
    pub fn has_logged(&self, part: &str) -> bool {
        self.log.iter().any(|line| line.contains(part))
    }

    /// The `tcp`, `tls`, `udp` or `metrics` addresses in the start-up line.
    pub fn addresses(&self, kind: &str) -> Vec<SocketAddr> {
        let start_up = self.log.iter().find(|line| line.contains("; cores: "));
        let (_, rest) = start_up.unwrap().split_once(" on ").unwrap();
        let entries = rest.split(';').next().unwrap().split(", ");
        let runs = entries.filter_map(|entry| entry.strip_prefix(kind));
        runs.flat_map(|run| {
            let (first, last) = run.split_once('-').unwrap_or((run, ""));
            let first: SocketAddr = first.trim().parse().unwrap();
            let ports = first.port()..=last.parse().unwrap_or(first.port());
            ports.map(move |port| SocketAddr::new(first.ip(), port))
        })
        .collect()
    }

    pub fn address(&self) -> SocketAddr {
        self.addresses("tcp")[0]
    }

    pub fn connect(&self) -> Client {
        Client::tcp(self.address())
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Returns all of standard error.
    #[track_caller]
    pub fn stop(self) -> String {
        self.signal(Signal::SIGTERM);
        let (code, log) = self.exit();
        assert_eq!(code, 0, "{log}");
        log
    }

    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
        let is_frozen = |state: &String| state.starts_with('T');
        wait_until("it is stopped", || self.core_status("State").iter().all(is_frozen));
    }

    /// Waits for the end, and returns the exit code and standard error.
    pub fn exit(mut self) -> (i32, String) {
        wait_until("the server exits", || self.child.try_wait().unwrap().is_some());
        self.log.extend(self.lines.iter());
        (self.child.wait().unwrap().code().expect("an exit code"), self.log.join("\n"))
    }

    pub fn started_or_exit(mut self) -> Result<Self, (i32, String)> {
        while let Ok(line) = self.lines.recv_timeout(PATIENCE) {
            self.log.push(line);
            if self.has_logged("lookaside: version") {
                return Ok(self);
            }
        }
        Err(self.exit())
    }

    /// A field of `/proc/PID/status`, without its unit.
    pub fn status(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    /// The rise in memory for each of `count` connections that stay open. First `warm_ups`
    /// come and go, which must be enough to use every receive buffer.
    pub fn kb_per_idle_connection<C>(
        &self,
        warm_ups: u64,
        count: u64,
        connect: impl Fn() -> C,
    ) -> u64 {
        (0..warm_ups).for_each(|_| drop(connect()));
        let before_kb = self.status("RssAnon");
        let _idle: Vec<_> = (0..count).map(|_| connect()).collect();
        self.status("RssAnon").saturating_sub(before_kb) / count
    }

    /// A field of the status of each core's thread.
    pub fn core_status(&self, field: &str) -> Vec<String> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        let statuses = tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")));
        let mut cores: Vec<_> =
            statuses.flatten().filter(|status| status.starts_with("Name:\tcore-")).collect();
        // glommio's idle helper threads inherit the names.
        cores.sort_by_key(|status| status.lines().next().map(str::to_owned));
        cores.dedup_by_key(|status| status.lines().next().map(str::to_owned));
        let value = |status: &String| {
            let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
            line.unwrap().trim().to_owned()
        };
        cores.iter().map(value).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            self.lines.iter().for_each(|line| eprintln!("{line}"));
        }
    }
}

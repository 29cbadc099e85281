//! The package is unpacked and never installed. A socket stands in for systemd.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixDatagram;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::{CacheFile, Client, PATIENCE, built, private_address, run_tool, wait_until};
use crate::script;

const UNIT: &str = include_str!("../../packaging/systemd/lookaside.service");
const SETTINGS: &str = include_str!("../../packaging/systemd/default");
const POSTINST: &str = include_str!("../../packaging/debian/postinst");

fn value<'a>(file: &'a str, name: &str) -> &'a str {
    let value = file.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    value.unwrap().trim_matches('"')
}

#[test]
fn the_package_holds_a_working_installation() {
    let directory = tempfile::tempdir().unwrap();
    let (output, root) = (directory.path().join("my packages"), directory.path().join("root"));
    let mut build = script("package");
    build.arg(&output).env("PROGRAMS", built("")).env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    run_tool(&mut build);
    let mut packages: Vec<_> = output.read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    packages.sort();
    let [_symbols, package] = &packages[..] else { panic!("{packages:?}") };

    let field = |name| run_tool(Command::new("dpkg-deb").arg("--field").arg(package).arg(name));
    assert_eq!(field("Version").trim(), env!("CARGO_PKG_VERSION").replace('-', "~"));
    assert!(field("Depends").contains("libc6"));
    run_tool(Command::new("dpkg-deb").arg("--raw-extract").arg(package).arg(&root));
    let inside = |command: &str| {
        run_tool(Command::new("bash").args(["-eo", "pipefail", "-c", command]).current_dir(&root))
    };
    inside("md5sum --check DEBIAN/md5sums; test -f .$(cat DEBIAN/conffiles)");
    for program in ["lookaside", "lookaside-bench"] {
        inside(&format!("usr/bin/{program} --help"));
        assert!(!inside(&format!("readelf --sections usr/bin/{program}")).contains(".symtab"));
    }
    assert!(inside("zcat usr/share/man/man1/lookaside.1.gz").contains("takeover"));
    inside(
        "cd usr/share/doc/lookaside/docs
        grep -ohP '\\]\\(\\K[^)#:]+(?=[)#])' *.md | xargs ls",
    );
    let completion = "source usr/share/bash-completion/completions/lookaside
        COMP_WORDS=(lookaside --takeo) COMP_CWORD=1
        _lookaside lookaside --takeo lookaside
        echo $COMPREPLY";
    assert_eq!(inside(completion), "--takeover\n");
    inside("grep takeover usr/share/zsh/*/_lookaside; grep takeover usr/share/fish/*/*.fish");

    // It exits with 0 after a line that it does not understand.
    let verify = "sed \"s|=/usr/bin/|=$PWD/usr/bin/|\" usr/lib/systemd/system/*.service >a.service
        systemd-analyze verify --man=no ./a.service 2>&1 | sed -n '/a\\.service/p'";
    assert_eq!(inside(verify), "");
    inside("systemd-analyze security --offline=true --threshold=20 ./a.service");
}

/// The process of `ExecStart`, which is killed when this is dropped.
struct Started(Child);

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The main process after a reload, which is killed when this is dropped.
struct Main(Pid);

impl Drop for Main {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL);
    }
}

/// The unit's commands, with the flags that the package ships.
struct Unit {
    file: CacheFile,
    address: SocketAddr,
    systemd: UnixDatagram,
}

impl Unit {
    fn new() -> Self {
        let file = CacheFile::new();
        let systemd = UnixDatagram::bind(file.directory.path().join("systemd")).unwrap();
        systemd.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { file, address: private_address(), systemd }
    }

    fn command(&self, name: &str, more_flags: &str) -> Command {
        let flags = value(SETTINGS, "FLAGS").replace("127.0.0.1", &self.address.to_string());
        let flags = format!("{flags} -m 8 -u root -e {} {more_flags}", self.file.path.display());
        let line = value(UNIT, name).replace("$FLAGS", &flags);
        let mut command = Command::new(built("lookaside"));
        command.args(line.split_whitespace().skip(1)).stderr(Stdio::null());
        command.env("NOTIFY_SOCKET", self.file.directory.path().join("systemd"));
        command
    }

    /// The process that next says it is ready.
    fn await_ready(&self) -> Pid {
        let mut buffer = [0; 256];
        loop {
            let length = self.systemd.recv(&mut buffer).unwrap();
            let notice = str::from_utf8(&buffer[..length]).unwrap();
            if notice.contains("READY=1") {
                return Pid::from_raw(value(notice, "MAINPID").parse().unwrap());
            }
        }
    }

    fn start(&self, more_flags: &str) -> Started {
        let started = Started(self.command("ExecStart", more_flags).spawn().unwrap());
        assert_eq!(self.await_ready().as_raw() as u32, started.0.id());
        started
    }

    fn reload(&self, more_flags: &str) -> Option<Main> {
        let status = self.command("ExecReload", more_flags).status().unwrap();
        status.success().then(|| Main(self.await_ready()))
    }

    /// Stores an item, and ends the process by this signal.
    fn serve_until(&self, signal: Signal, more_flags: &str) {
        let mut started = self.start(more_flags);
        Client::tcp(self.address).set("greeting", "hello");
        kill(Pid::from_raw(started.0.id() as i32), signal).unwrap();
        started.0.wait().unwrap();
        wait_until("a delete would be refused", || TcpStream::connect(self.address).is_err());
    }
}

#[test]
fn the_units_reload_keeps_items_and_connections() {
    let unit = Unit::new();
    let mut first = unit.start("");
    let mut client = Client::tcp(unit.address);
    client.set("greeting", "hello");

    let main = unit.reload("").unwrap();
    assert!(first.0.wait().unwrap().success());
    assert_eq!(client.stat("pid"), main.0.as_raw() as u64);
    assert_eq!(client.get("greeting").unwrap(), "hello");

    assert!(unit.reload("-Y /nonexistent").is_none());
    assert_eq!(client.stat("pid"), main.0.as_raw() as u64);
}

#[test]
fn after_a_gap_the_unit_starts_cold_unless_the_operator_allows_downtime() {
    for (signal, flags, expected) in [
        (Signal::SIGKILL, "", None),
        (Signal::SIGTERM, "", None),
        (Signal::SIGTERM, "--max-downtime 1h", Some("hello")),
    ] {
        let unit = Unit::new();
        unit.serve_until(signal, flags);
        let _started = unit.start(flags);
        assert_eq!(Client::tcp(unit.address).get("greeting").as_deref(), expected, "{signal}");
    }
}

#[test]
fn a_reload_that_finds_the_old_process_dead_starts_cold() {
    let unit = Unit::new();
    unit.serve_until(Signal::SIGKILL, "");
    let _main = unit.reload("").unwrap();
    assert_eq!(Client::tcp(unit.address).get("greeting"), None);
}

#[test]
fn the_service_starts_again_when_its_removal_fails() {
    let directory = tempfile::tempdir().unwrap();
    let (script, stand_in) =
        (directory.path().join("postinst"), "deb-systemd-invoke() { echo \"$@\"; }");
    fs::write(&script, format!("{stand_in}\n{}", POSTINST.replace("/run/systemd/system", "/")))
        .unwrap();
    let run = |action| run_tool(Command::new("bash").arg(&script).arg(action));
    assert_eq!(["abort-remove", "abort-upgrade"].map(run), ["start lookaside.service\n", ""]);
}

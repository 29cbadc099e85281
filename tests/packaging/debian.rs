//! The package is unpacked and never installed. A socket stands in for systemd.

use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::{CacheFile, Client, PATIENCE, built, private_address, run_tool};
use crate::script;

const UNIT: &str = include_str!("../../packaging/systemd/lookaside.service");
const SETTINGS: &str = include_str!("../../packaging/systemd/default");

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

/// The main process, which is killed when this is dropped.
struct Main(Pid);

impl Drop for Main {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL);
    }
}

/// The process that next says it is ready.
fn await_ready(systemd: &UnixDatagram) -> Pid {
    let mut buffer = [0; 256];
    loop {
        let length = systemd.recv(&mut buffer).unwrap();
        let notice = str::from_utf8(&buffer[..length]).unwrap();
        if notice.contains("READY=1") {
            return Pid::from_raw(value(notice, "MAINPID").parse().unwrap());
        }
    }
}

fn unit_command(name: &str, flags: &str, socket: &Path) -> Command {
    let line = value(UNIT, name).replace("$FLAGS", flags);
    let mut command = Command::new(built("lookaside"));
    command.args(line.split(' ').skip(1)).env("NOTIFY_SOCKET", socket).stderr(Stdio::null());
    command
}

#[test]
fn the_units_reload_keeps_items_and_connections() {
    let (file, address) = (CacheFile::new(), private_address());
    let socket = file.directory.path().join("systemd");
    let systemd = UnixDatagram::bind(&socket).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let flags = value(SETTINGS, "FLAGS").replace("127.0.0.1", &address.to_string());
    let flags = format!("{flags} -m 8 -u root -e {}", file.path.display());

    let mut first = unit_command("ExecStart", &flags, &socket).spawn().unwrap();
    let mut main = Main(Pid::from_raw(first.id() as i32));
    assert_eq!(await_ready(&systemd), main.0);
    let mut client = Client::tcp(address);
    client.set("greeting", "hello");

    assert!(unit_command("ExecReload", &flags, &socket).status().unwrap().success());
    main.0 = await_ready(&systemd);
    assert!(first.wait().unwrap().success());
    assert_eq!(client.stat("pid"), main.0.as_raw() as u64);
    assert_eq!(client.get("greeting").unwrap(), "hello");

    let refused = unit_command("ExecReload", &format!("{flags} -m 16"), &socket).status().unwrap();
    assert!(!refused.success());
    assert_eq!(client.stat("pid"), main.0.as_raw() as u64);
}

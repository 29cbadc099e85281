//! Where the servers run: here, or on another machine that ssh reaches.

use std::env;
use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Args;

/// A remote program ends when its input does, so none outlives this process or its link.
const LEASH: &str = "exec 3<&0; (read -r _ <&3; kill -9 $$) >/dev/null 2>&1 & exec";

#[derive(Args)]
pub struct Host {
    /// Run the servers on the machine with this address, for the speed and load parts.
    /// --lookaside, --memcached and --bench then name its programs
    #[arg(long, value_name = "IP", requires = "part")]
    pub remote: Option<IpAddr>,
    /// The command that runs a shell command there [default: ssh IP]
    #[arg(long, value_name = "COMMAND", requires = "remote")]
    ssh: Option<String>,
    /// The first of the two CPUs there that the servers use
    #[arg(long, value_name = "NUMBER", default_value = "0", requires = "remote")]
    remote_cpu: u16,
    /// This program, there, for the null server
    #[arg(long, value_name = "PROGRAM", default_value = "lookaside-bench", requires = "remote")]
    bench: PathBuf,
}

impl Host {
    pub fn ip(&self) -> IpAddr {
        self.remote.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    pub fn link(&self) -> &'static str {
        if self.remote.is_some() { "over a network" } else { "over loopback" }
    }

    pub fn bench(&self) -> Result<PathBuf> {
        Ok(if self.remote.is_some() { self.bench.clone() } else { env::current_exe()? })
    }

    /// Here, a server has the CPUs of the thread that starts it.
    pub fn server(&self, mut local: Command, cpus: usize) -> Result<Command> {
        if self.remote.is_none() {
            local.stdin(Stdio::null());
            return Ok(local);
        }
        let (first, line) = (usize::from(self.remote_cpu), quoted(&local)?);
        let mut ssh =
            self.shell(&format!("{LEASH} taskset -c {first}-{} {line}", first + cpus - 1))?;
        ssh.stdin(Stdio::piped());
        Ok(ssh)
    }

    /// All that a program prints.
    pub fn ask(&self, program: impl AsRef<OsStr>, argument: &str) -> Result<String> {
        let mut command = Command::new(&program);
        command.arg(argument);
        if self.remote.is_some() {
            command = self.shell(&quoted(&command)?)?;
        }
        let failure = || format!("cannot run {}", program.as_ref().display());
        let output = command.output().with_context(failure)?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(output.status.success(), "{}: {}", failure(), text.trim());
        Ok(text)
    }

    fn shell(&self, line: &str) -> Result<Command> {
        let words = shlex::split(self.ssh.as_ref().unwrap_or(&format!("ssh {}", self.ip())));
        let (program, arguments) =
            words.as_ref().and_then(|it| it.split_first()).context("--ssh is no command")?;
        let mut command = Command::new(program);
        command.args(arguments).arg(line);
        Ok(command)
    }
}

fn quoted(command: &Command) -> Result<String> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let words: Option<Vec<_>> = words.map(OsStr::to_str).collect();
    Ok(shlex::try_join(words.context("a remote path must be UTF-8")?)?)
}

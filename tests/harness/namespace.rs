//! A network of the test's own, which needs root.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{self, Command};
use std::{panic, thread};

use nix::sched::{CloneFlags, setns, unshare};

use super::run_tool;

/// A network namespace with no name, so that it ends with its last user.
pub struct Network(File);

impl Network {
    /// Its loopback device is up.
    pub fn new() -> Self {
        let network = on_another_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            Self(File::open("/proc/thread-self/ns/net").unwrap())
        });
        network.shell("ip link set lo up");
        network
    }

    /// The sockets that `act` opens and the servers that it starts stay in this network.
    pub fn enter<T: Send>(&self, act: impl FnOnce() -> T + Send) -> T {
        on_another_thread(|| {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            act()
        })
    }

    /// Returns the script's output.
    pub fn shell(&self, script: &str) -> String {
        let script = format!("PATH=$PATH:/usr/sbin; {script}");
        self.enter(|| run_tool(Command::new("sh").args(["-ec", &script])))
    }

    /// By which `ip` finds it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }
}

/// Runs the shell script and then the test in a new [`Network`].
pub fn in_own_network(script: &str, test: impl FnOnce() + Send) {
    let network = Network::new();
    network.shell(script);
    network.enter(test);
}

fn on_another_thread<T: Send>(act: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(act).join()).unwrap_or_else(|it| panic::resume_unwind(it))
}

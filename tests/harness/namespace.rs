//! A network of the test's own, which needs root.

use std::process::Command;
use std::{panic, thread};

use nix::sched::{CloneFlags, unshare};

use super::run_tool;

/// Runs the shell script and then the test in a new network namespace, whose loopback device is up.
/// The servers that the test starts are there too.
pub fn in_own_network(script: &str, test: impl FnOnce() + Send) {
    let run = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let script = format!("PATH=$PATH:/usr/sbin; ip link set lo up; {script}");
        run_tool(Command::new("sh").args(["-ec", &script]));
        test();
    };
    thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|it| panic::resume_unwind(it));
}

//! Network namespaces of the shootout's own. They have no names, so each ends with its last user,
//! and takes its interfaces with it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{self, Command};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};

/// One namespace, whose loopback device is up.
pub struct Network(File);

impl Network {
    pub fn new() -> Result<Self> {
        let network = on_another_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
            Ok(Self(File::open("/proc/thread-self/ns/net")?))
        })?;
        network.shell("ip link set lo up")?;
        Ok(network)
    }

    /// The sockets that `act` opens and the programs that it starts stay in this network.
    pub fn enter<T: Send>(&self, act: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_another_thread(|| {
            setns(&self.0, CloneFlags::CLONE_NEWNET)?;
            act()
        })
    }

    /// Joins the two by a veth pair with one queue each way. Both its ends get this name, and each
    /// gets its address, with a prefix.
    pub fn join(&self, other: &Self, name: &str, addresses: [&str; 2]) -> Result<()> {
        let end = format!("name {name} numrxqueues 1 numtxqueues 1");
        let path = format!("/proc/{}/fd/{}", process::id(), other.0.as_raw_fd());
        self.shell(&format!("ip link add {end} type veth peer {end} netns {path}"))?;
        [self, other].into_iter().zip(addresses).try_for_each(|(network, address)| {
            network.shell(&format!("ip address add {address} dev {name}; ip link set {name} up"))
        })
    }

    /// Has that CPU run the kernel's stack for what the interface receives.
    pub fn steer(&self, interface: &str, cpu: usize) -> Result<()> {
        let mask = format!("{:x}{}", 1_u32 << (cpu % 32), ",0".repeat(cpu / 32));
        let file = format!("/sys/class/net/{interface}/queues/rx-0/rps_cpus");
        // A mount of sysfs shows the network of whoever made it, so this makes a private one.
        self.shell(&format!(
            "unshare --mount sh -ec 'mount -t sysfs sysfs /sys; echo {mask} > {file}'"
        ))
    }

    fn shell(&self, script: &str) -> Result<()> {
        let line = format!("PATH=$PATH:/usr/sbin; {script}");
        let output = self.enter(|| Ok(Command::new("sh").args(["-ec", &line]).output()?))?;
        let cause = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{script}: {}", cause.trim());
        Ok(())
    }
}

fn on_another_thread<T: Send>(act: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(act).join()).unwrap_or_else(|it| panic::resume_unwind(it))
}

//! Real processes for the tests, the benchmarks and the demo.
#![allow(dead_code, unused_imports, unused_macros, reason = "each program uses a part")]

mod binary;
mod cache_file;
mod client;
pub mod database;
mod deployment;
mod flash_file;
mod namespace;
mod server;
pub mod site;

use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, thread};

pub use binary::Packet;
pub use cache_file::CacheFile;
pub use client::{Client, UdpClient};
pub use deployment::{Deployment, free_address, private_address};
pub use flash_file::FlashFile;
pub use namespace::{Network, in_own_network};
pub use server::{Launch, Server};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Makes two tests of each function, which gets a [`Launch`] of one driver.
macro_rules! on_both_drivers {
    ($(fn $name:ident($launch:ident) $body:block)+) => {$(
        fn $name($launch: $crate::harness::Launch) $body

        mod $name {
            #[test]
            fn io_uring() {
                super::$name($crate::harness::Launch::new().flags("--driver io_uring"));
            }

            #[test]
            fn epoll() {
                super::$name($crate::harness::Launch::new().flags("--driver epoll"));
            }
        }
    )+};
}

/// Raises its flag when dropped, so that the threads of a load end even if a check fails.
pub struct Ending<'a>(pub &'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// A file of this build. Cargo tells an example of none, so it is found beside the running program.
pub fn built(name: &str) -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name)
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Runs a program that must succeed, and returns its standard output.
#[track_caller]
pub fn run_tool(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap_or_else(|error| {
        panic!("cannot run {command:?}, which scripts/test installs: {error}")
    });
    let stdout = String::from_utf8_lossy(&stdout).into_owned();
    assert!(status.success(), "{command:?}: {stdout}{}", String::from_utf8_lossy(&stderr));
    stdout
}

//! `feed.rs` as a process in one cluster.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Result, ensure};

use crate::harness::built;
use crate::harness::site::Site;

/// Longer than any demo.
const SECONDS: &str = "7200";

/// Killed when dropped.
pub struct Application {
    pub cluster: &'static str,
    pub totals: Totals,
    child: Child,
    reports: Receiver<Totals>,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub pages: u64,
    hits: u64,
    loads: u64,
    pub stale: u64,
}

pub fn command(site: &Site, cluster: &str) -> Command {
    let [master, replica] = site.databases.each_ref().map(|database| database.lock().url());
    let mut command = Command::new(built("examples/feed"));
    command.arg("--config").arg(site.file_for("feed"));
    command.args(["--cluster", cluster, "--master", &master]);
    if cluster.starts_with("west") {
        command.args(["--replica", &replica]);
    }
    command
}

impl Application {
    pub fn start(site: &Site, cluster: &'static str, rate: u32) -> Self {
        let mut command = command(site, cluster);
        command.args(["load", SECONDS, "--rate", &rate.to_string()]).stdout(Stdio::piped());
        let (mut child, (sender, reports)) = (command.spawn().unwrap(), mpsc::channel());
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        thread::spawn(move || lines.map(Totals::parse).try_for_each(|totals| sender.send(totals)));
        Self { cluster, totals: Totals::default(), child, reports }
    }

    /// Brings the totals up to date, and returns the share of hits since the last call.
    pub fn catch_up(&mut self) -> Result<Option<f64>> {
        ensure!(self.child.try_wait()?.is_none(), "the application in {} has failed", self.cluster);
        let before = self.totals;
        self.totals = self.reports.try_iter().last().unwrap_or(before);
        let (hits, loads) = (self.totals.hits - before.hits, self.totals.loads - before.loads);
        Ok((hits + loads > 0).then(|| hits as f64 / (hits + loads) as f64))
    }
}

impl Totals {
    fn parse(line: String) -> Self {
        let numbers: Vec<_> = line.split(' ').flat_map(str::parse).collect();
        let [pages, hits, loads, stale] = numbers[..] else { panic!("no totals in {line:?}") };
        Self { pages, hits, loads, stale }
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

//! Runs `deployment.toml` on loopback under the load of `feed.rs`, and disturbs it.
//!
//! Start it with `scripts/demo`, which also cleans up after a Ctrl-C.

#[path = "../../tests/harness/mod.rs"]
mod harness;

mod application;
mod table;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;

use application::Application;
use harness::site::{FILE, Site};
use table::Table;

const MEMBERS: &str = "500";
/// The part of the file from here on is added later.
const NEW_CLUSTER: &str = "# A new cluster";
const KILLED: &str = "cache-1.a.east";
const UPGRADED: &str = "cache-1.b.east";

#[derive(Parser)]
struct Options {
    /// The seconds between events, of which there are six
    #[arg(long, default_value = "7", value_parser = clap::value_parser!(u32).range(1..=600))]
    pace: u32,
    /// Pages a second in each cluster
    #[arg(long, default_value = "200", value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
}

struct Demo {
    /// These end before their databases do.
    applications: Vec<Application>,
    site: Site,
    options: Options,
}

/// Each returns its line.
const EVENTS: [fn(&mut Demo) -> String; 6] = [
    Demo::kill_server,
    Demo::restart_server,
    Demo::add_cluster,
    Demo::pause_replication,
    Demo::resume_replication,
    Demo::upgrade_server,
];

impl Demo {
    fn new(options: Options) -> Self {
        println!("Starting examples/demo/deployment.toml: a MariaDB primary and its replica,");
        let (text, _) = FILE.split_once(NEW_CLUSTER).expect("the file has a new cluster");
        let site = Site::new(text, "--probe-timeout-max 1000", Box::new(|_, _, address| address));
        harness::run_tool(application::command(&site, "east/a").args(["set-up", MEMBERS]));
        site.await_replica();
        site.start_all();
        let running = site.names().filter(|name| site.process(name).is_some()).count();
        println!("{running} caches and routers, and the feed application in each cluster.\n");
        let start = |cluster| Application::start(&site, cluster, options.rate);
        Self { applications: ["east/a", "east/b", "west/a"].map(start).into(), site, options }
    }

    fn kill_server(&mut self) -> String {
        *self.site.process(KILLED) = None;
        format!("kill -9 {KILLED}: the gutter takes its keys, and routers spool its deletes")
    }

    fn restart_server(&mut self) -> String {
        self.site.start_all();
        format!("{KILLED} is back with {} items, and gets its deletes", self.items_of(KILLED))
    }

    fn add_cluster(&mut self) -> String {
        self.site.edit_file(|_| FILE.into());
        self.site.start_all();
        self.applications.push(Application::start(&self.site, "east/c", self.options.rate));
        "east/c joins with empty caches, and fills them from east/a".into()
    }

    fn pause_replication(&mut self) -> String {
        self.site.databases[1].lock().sql("STOP REPLICA SQL_THREAD");
        "replication is paused: markers send the west to the primary for its own writes".into()
    }

    fn resume_replication(&mut self) -> String {
        self.site.databases[1].lock().sql("START REPLICA");
        "replication goes on, and the west's pipeline deletes what has changed".into()
    }

    fn upgrade_server(&mut self) -> String {
        self.site.take_over(UPGRADED);
        let items = self.items_of(UPGRADED);
        format!("a new process takes over {UPGRADED}, with its connections and {items} items")
    }

    fn items_of(&self, name: &str) -> u64 {
        self.site.connect(name).stat("curr_items")
    }
}

fn main() -> Result<()> {
    let mut demo = Demo::new(Options::parse());
    let (mut table, began, pace) = (Table::new(&demo.site), Instant::now(), demo.options.pace);
    let mut events = EVENTS.iter();
    for second in 1..=pace * (EVENTS.len() as u32 + 1) {
        thread::sleep(Duration::from_secs(second.into()).saturating_sub(began.elapsed()));
        table.print_row(second, &demo.site, &mut demo.applications)?;
        if second.is_multiple_of(pace)
            && let Some(event) = events.next()
        {
            println!("--- {}", event(&mut demo));
        }
    }
    let totals = demo.applications.iter().map(|application| application.totals);
    let [pages, stale] =
        totals.fold([0, 0], |[pages, stale], more| [pages + more.pages, stale + more.stale]);
    println!("\n{pages} pages were served, with no error and {stale} stale reads.");
    ensure!(stale == 0, "a writer has missed its own write");
    Ok(())
}

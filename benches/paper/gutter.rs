//! One of four servers is killed behind a router that shows its errors.

use nix::sys::signal::Signal;

use crate::chart::{OFF, ON, Panel, Scale};
use crate::harness::database::Database;
use crate::harness::{Client, Deployment};
use crate::report::{Report, verdict};
use crate::rig::{self, FOR_EVER, Rows, key_of};

const KEYS: usize = 10_000;
const READS_PER_SECOND: usize = 3000;
const SECONDS: usize = 16;
const SECONDS_BEFORE_KILL: usize = 2;
const SECONDS_AFTER_KILL: usize = SECONDS - SECONDS_BEFORE_KILL;

const WITHOUT: &str = "pool.default.servers = ['$0', '$1', '$2', '$3']";
const WITH: &str = "
    pool.default = { servers = ['$0', '$1', '$2', '$3'], gutter = 'gutter' }
    pool.gutter.servers = ['$4']";

/// By second.
#[derive(Default)]
struct Counts {
    failures: [usize; SECONDS],
    queries: [usize; SECONDS],
}

pub fn run() -> Report {
    let database = rig::database(KEYS);
    let [off, on] = [WITHOUT, WITH].map(|file| rig::block_on(measure(&database, file)));

    let mut panels = ["Failed requests a second", "Database reads a second"]
        .map(|title| Panel::new(title, "seconds", [Scale::Linear; 2]));
    let mut rows = Vec::new();
    for (name, colour, counts) in [("no gutter", OFF, &off), ("gutter", ON, &on)] {
        panels[0].add(name, colour, rig::numbered(counts.failures));
        panels[1].add(name, colour, rig::numbered(counts.queries));
        let peak = counts.queries.iter().max().unwrap();
        rows.push(format!("{name} | {} | {} | {peak}", counts.failed(), counts.query_rate()));
    }
    let [off_cell, on_cell] = [&off, &on].map(|counts| {
        format!("{} failures; {} database reads a second", counts.failed(), counts.query_rate())
    });
    Report {
        summary: Some([off_cell, on_cell, verdict(on.failed() == 0 && off.failed() > 0).into()]),
        panels: panels.into(),
        heading: "Pool | Failed requests | Database reads a second after the kill | Their peak",
        rows,
    }
}

async fn measure(database: &Database, file: &str) -> Counts {
    let caches = [(); 5].map(|()| rig::cache(""));
    let deployment = Deployment::new(file, &caches.each_ref());
    let router = rig::router(&deployment, "--disable-miss-on-get-errors");
    rig::store_all(&rig::client_of(&router).await, &rig::keys(KEYS), 1, FOR_EVER).await;
    let (rows, mut client, mut counts) = (Rows::of(database), router.connect(), Counts::default());
    let reads = rig::paced(SECONDS * READS_PER_SECOND, READS_PER_SECOND);
    for (number, id) in reads.zip(rig::popular_ids(KEYS, 0)) {
        if number == SECONDS_BEFORE_KILL * READS_PER_SECOND {
            caches[0].signal(Signal::SIGKILL);
        }
        let (key, second) = (key_of(id), number / READS_PER_SECOND);
        let found = is_cached(&mut client, &key);
        if found != Ok(true) {
            let value = rows.version(id).await.to_string();
            counts.queries[second] += 1;
            let has_failed = found.is_err()
                || client.ask(&format!("set {key} 0 0 {}|{value}|", value.len())) != "STORED";
            counts.failures[second] += usize::from(has_failed);
        }
    }
    counts
}

fn is_cached(client: &mut Client, key: &str) -> Result<bool, String> {
    match client.ask(&format!("get {key}|")) {
        line if line == "END" => Ok(false),
        line if line.starts_with("VALUE") => {
            client.line();
            client.expect("END|");
            Ok(true)
        }
        error => Err(error),
    }
}

impl Counts {
    fn failed(&self) -> usize {
        self.failures.iter().sum()
    }

    fn query_rate(&self) -> usize {
        self.queries[SECONDS_BEFORE_KILL..].iter().sum::<usize>() / SECONDS_AFTER_KILL
    }
}

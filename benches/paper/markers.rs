//! Writers in a region whose replica lags read their own writes back.

use std::time::Duration;

use futures_util::future::join_all;
use lookaside::{Builder, Client, Error, Source};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::chart::{OFF, ON, OTHER, Panel, Scale};
use crate::harness::{Deployment, private_address};
use crate::report::{Report, verdict};
use crate::rig::{self, FOR_EVER, Rows, decode, encode, key_of};

const LAG_SECONDS: u32 = 2;
/// From a write to its read.
const PAUSES_MS: [u64; 7] = [0, 500, 1000, 1500, 2000, 2500, 3000];
const WRITES_FOR_A_PAUSE: usize = 200;
const WRITES: usize = PAUSES_MS.len() * WRITES_FOR_A_PAUSE;
const WRITE_INTERVAL: Duration = Duration::from_millis(2);

struct Region {
    client: Client,
    master: Rows,
    replica: Rows,
}

/// By pause.
#[derive(Default)]
struct Counts {
    stale: [usize; PAUSES_MS.len()],
    from_master: [usize; PAUSES_MS.len()],
}

pub fn run() -> Report {
    let master = rig::database(2 * WRITES);
    let replica = master.replica();
    replica
        .sql(&format!("STOP REPLICA; CHANGE MASTER TO master_delay={LAG_SECONDS}; START REPLICA"));
    let (caches, router) = (["", "", "-M"].map(rig::cache), private_address());
    let file = format!(
        "master = 'east'
         invalidate.items = ['item:{{id}}']
         region.east = {{ database = '{}', cluster.a.pool.default.servers = ['$0'] }}
         [region.west]
         database = '{}'
         markers = 'markers'
         pool.markers.servers = ['$2']
         cluster.a = {{ routers = ['{router}'], pool.default.servers = ['$1'] }}",
        master.url(),
        replica.url()
    );
    let (deployment, state) = (Deployment::new(&file, &caches.each_ref()), TempDir::new().unwrap());
    let flags = format!("-l {router} --cluster west/a --state-dir {}", state.path().display());
    let _router = rig::router(&deployment, &flags);
    rig::block_on(async {
        let client = rig::connect(Builder::deployment(&deployment.file, "west/a")).await;
        let region = Region { client, master: Rows::of(&master), replica: Rows::of(&replica) };
        report(&region.measure(false).await, &region.measure(true).await)
    })
}

impl Region {
    /// Each write has a row of its own.
    async fn measure(&self, marks: bool) -> Counts {
        let write_and_read = async |number: usize| {
            let (id, pause) = (usize::from(marks) * WRITES + number, number % PAUSES_MS.len());
            sleep(WRITE_INTERVAL * number as u32).await;
            let (before, _) = self.read(id).await;
            self.write(id, marks).await;
            sleep(Duration::from_millis(PAUSES_MS[pause])).await;
            let (after, source) = self.read(id).await;
            (pause, after == before, source)
        };
        let mut counts = Counts::default();
        for (pause, is_stale, source) in join_all((0..WRITES).map(write_and_read)).await {
            counts.stale[pause] += usize::from(is_stale);
            counts.from_master[pause] += usize::from(source == Some(Source::Master));
        }
        counts
    }

    async fn write(&self, id: usize, marks: bool) {
        if marks {
            let write = self.client.begin_write(&[key_of(id)]).await.unwrap();
            self.master.change(&write.comment(), id, 1).await;
            write.committed().await.unwrap();
        } else {
            self.master.change("", id, 1).await;
            self.client.delete(&key_of(id)).await.unwrap();
        }
    }

    /// Also says where it was loaded from, if it was.
    async fn read(&self, id: usize) -> (u64, Option<Source>) {
        let mut used = None;
        let load = |source| {
            used = Some(source);
            let rows = if source == Source::Master { &self.master } else { &self.replica };
            async move { Ok::<_, Error>(encode(rows.version(id).await)) }
        };
        (decode(self.client.get_or_load(&key_of(id), FOR_EVER, load).await.unwrap()), used)
    }
}

fn report(off: &Counts, on: &Counts) -> Report {
    let mut panel =
        Panel::new("Reads of one's own write (%)", "ms since the write", [Scale::Linear; 2]);
    for (name, colour, counts) in [
        ("stale, without markers", OFF, off.stale),
        ("stale, with markers", ON, on.stale),
        ("sent to the master by a marker", OTHER, on.from_master),
    ] {
        let point = |(ms, count)| (ms as f64, rig::percent(count, WRITES_FOR_A_PAUSE));
        panel.add(name, colour, PAUSES_MS.into_iter().zip(counts).map(point));
    }
    let total = |counts: &[usize]| counts.iter().sum::<usize>();
    let row = |name, counts: &Counts| {
        format!("{name} | {WRITES} | {} | {}", total(&counts.stale), total(&counts.from_master))
    };
    let [stale_off, stale_on] = [off, on].map(|counts| total(&counts.stale));
    Report {
        summary: Some([
            format!("{stale_off} stale of {WRITES}"),
            format!("{stale_on} stale of {WRITES}"),
            verdict(stale_on == 0 && stale_off > 0).into(),
        ]),
        panels: vec![panel],
        heading: "Writers | Reads | Stale | From the master",
        rows: vec![row("only delete", off), row("mark their keys", on)],
    }
}

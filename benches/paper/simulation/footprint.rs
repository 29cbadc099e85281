//! The connections and memory of a real router, whose servers are all addresses of one cache.

use super::{SERVERS, hosts};
use crate::chart::{ON, Panel, Scale};
use crate::harness::{Deployment, Launch};
use crate::report::Report;
use crate::rig::{self, FOR_EVER};

const POOL_SIZES: [usize; 4] = [10, 100, 500, SERVERS];
const KEYS: usize = 20_000;
/// Enough that each core has one.
const CLIENTS: usize = 8;

pub fn run() -> Report {
    let mut panels = ["Connections of a router", "Its resident memory (MB)"]
        .map(|title| Panel::new(title, "simulated servers", [Scale::Linear; 2]));
    let results = POOL_SIZES.map(|size| (size as f64, rig::block_on(measure(size))));
    for (index, panel) in panels.iter_mut().enumerate() {
        panel.add("a router with 2 cores", ON, results.map(|(size, pair)| (size, pair[index])));
    }
    let row = |(size, [connections, megabytes]): (f64, [f64; 2])| {
        format!("{size} | {connections} | {megabytes:.1}")
    };
    Report {
        summary: None,
        panels: panels.into(),
        heading: "Simulated servers | Connections | Resident memory (MB)",
        rows: results.map(row).into(),
    }
}

/// Connections, and megabytes.
async fn measure(count: usize) -> [f64; 2] {
    // The namespace has no address but its loopback's.
    let cache = rig::cache("-l 0.0.0.0 -c 4096");
    let (port, mut observer) = (cache.address().port(), cache.connect());
    let servers: Vec<_> = hosts(0..count).map(|host| format!("{host}:{port}")).collect();
    let deployment = Deployment::new(&format!("pool.default.servers = {servers:?}"), &[]);
    let (before, router) =
        (observer.stat("curr_connections"), deployment.used_by(Launch::new()).start());
    let (keys, mut clients) = (rig::keys(KEYS), Vec::new());
    for _ in 0..CLIENTS {
        let client = rig::client_of(&router).await;
        rig::store_all(&client, &keys, 32, FOR_EVER).await;
        assert!(client.get_many(&keys).await.unwrap().iter().all(Option::is_some));
        clients.push(client);
    }
    [(observer.stat("curr_connections") - before) as f64, router.status("VmRSS") as f64 / 1024.0]
}

//! An empty cluster takes traffic, and fills from the database or from a warm cluster.

use lookaside::{Client, Error};

use crate::chart::{OFF, ON, Panel, Scale};
use crate::harness::{Deployment, Server};
use crate::report::Report;
use crate::rig::{self, FOR_EVER, Rows, encode, key_of};

const KEYS: usize = 100_000;
const KEYS_IN_A_GET: usize = 100;
const READS_IN_A_STEP: usize = 10_000;
const GOAL_PERCENT: f64 = 90.0;
/// The warm cluster has served until it hits this often.
const WARM_PERCENT: f64 = 97.0;

const FILE: &str = "
    [region.east]
    cluster.warm.pool.default.servers = ['$0']
    cluster.alone.pool.default.servers = ['$1']
    cluster.helped = { pool.default.servers = ['$2'], warm_from = 'warm' }";

#[derive(Clone, Copy)]
struct Step {
    /// These two count from the start.
    reads: usize,
    database_reads: usize,
    own_hit_percent: f64,
}

pub fn run() -> Report {
    let (database, caches) = (rig::database(KEYS), [(); 3].map(|()| rig::cache("")));
    let deployment = Deployment::new(FILE, &caches.each_ref());
    let serve = |cluster, cache, goal_percent, seed| {
        let router = rig::router(&deployment, &format!("--cluster east/{cluster}"));
        rig::block_on(async {
            let client = rig::client_of(&router).await;
            serve_until(goal_percent, &client, cache, &Rows::of(&database), seed).await
        })
    };
    serve("warm", &caches[0], WARM_PERCENT, 0);
    let off = serve("alone", &caches[1], GOAL_PERCENT, 1);
    let on = serve("helped", &caches[2], GOAL_PERCENT, 1);

    let mut panels = ["Database reads so far", "Hits in the cold cluster itself (%)"]
        .map(|title| Panel::new(title, "reads", [Scale::Linear; 2]));
    let mut rows = Vec::new();
    for (name, colour, steps) in [("the database", OFF, &off), ("a warm cluster", ON, &on)] {
        let (label, last) = (format!("filled from {name}"), steps[steps.len() - 1]);
        let points = |y: fn(&Step) -> f64| steps.iter().map(move |at| (at.reads as f64, y(at)));
        panels[0].add(&label, colour, points(|step| step.database_reads as f64));
        panels[1].add(&label, colour, points(|step| step.own_hit_percent));
        let first_percent = rig::percent(steps[0].database_reads, READS_IN_A_STEP);
        rows.push(format!(
            "{name} | {} | {} | {first_percent:.1}%",
            last.reads, last.database_reads
        ));
    }
    let [off, on] = [off, on].map(|steps| steps[steps.len() - 1].database_reads);
    Report {
        summary: Some([
            format!("{off} database reads"),
            format!("{on}, {:.1}× fewer", off as f64 / on as f64),
            "measured".into(),
        ]),
        panels: panels.into(),
        heading: "Filled from | Reads until 90% hits | Database reads | \
                  Share of the first 10,000 reads",
        rows,
    }
}

async fn serve_until(
    goal_percent: f64,
    client: &Client,
    cache: &Server,
    rows: &Rows,
    seed: u64,
) -> Vec<Step> {
    let (mut ids, mut steps, mut items) = (rig::popular_ids(KEYS, seed), Vec::<Step>::new(), 0);
    while steps.last().is_none_or(|step| step.own_hit_percent < goal_percent) {
        for _ in 0..READS_IN_A_STEP / KEYS_IN_A_GET {
            let keys: Vec<_> = ids.by_ref().take(KEYS_IN_A_GET).map(key_of).collect();
            client.get_or_load_many(&keys, FOR_EVER, |keys, _| load(rows, keys)).await.unwrap();
        }
        // Nothing is evicted, so each miss has left one more item, wherever that came from.
        let before = std::mem::replace(&mut items, cache.connect().stat("curr_items") as usize);
        steps.push(Step {
            reads: (steps.len() + 1) * READS_IN_A_STEP,
            database_reads: client.stats().loads as usize,
            own_hit_percent: 100.0 - rig::percent(items - before, READS_IN_A_STEP),
        });
    }
    steps
}

async fn load(rows: &Rows, keys: Vec<String>) -> Result<Vec<Vec<u8>>, Error> {
    let ids = keys.join(",").replace("item:", "");
    let query = format!("SELECT version FROM items WHERE id IN ({ids}) ORDER BY FIELD(id, {ids})");
    Ok(rows.query(query).await.into_iter().map(encode).collect())
}

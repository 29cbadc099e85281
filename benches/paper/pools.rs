//! A family that churns beside one that lasts, in the same two servers or in one each.

use lookaside::{Builder, Client};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::chart::{OFF, ON, Panel, Scale};
use crate::harness::Deployment;
use crate::report::Report;
use crate::rig::{self, FOR_EVER};

const LASTING_KEYS: usize = 10_000;
const VALUE_BYTES: usize = 1000;
const STEPS: usize = 1000;
const LASTING_READS_IN_A_STEP: usize = 50;
/// New keys for each read of a lasting one. The summary has the last.
const CHURNS: [usize; 4] = [0, 1, 2, 4];
/// A new key is read when it is made and at these later steps, and then never again.
const READ_AGES: [usize; 3] = [0, 2, 10];

const SHARED: &str = "pool.default.servers = ['$0', '$1']";
const APART: &str = "
    families.'new:' = 'churning'
    pool.default.servers = ['$0']
    pool.churning.servers = ['$1']";

/// Of the reads in the second half of a run.
#[derive(Clone, Copy, Default)]
struct Family {
    reads: usize,
    misses: usize,
}

pub fn run() -> Report {
    let [shared, apart] =
        [SHARED, APART].map(|file| CHURNS.map(|churn| rig::block_on(measure(file, churn))));

    let x_name = "new keys for each read of a lasting key";
    let mut panel = Panel::new("Reads of lasting keys that miss (%)", x_name, [Scale::Linear; 2]);
    let mut rows = Vec::new();
    for (name, colour, results) in [("one pool", OFF, shared), ("a pool each", ON, apart)] {
        let by_churn = CHURNS.into_iter().zip(results);
        panel.add(
            name,
            colour,
            by_churn.clone().map(|(x, [lasting, _])| (x as f64, lasting.miss_percent())),
        );
        rows.extend(by_churn.skip(1).map(|(churn, [lasting, churning])| {
            format!(
                "{name} | {churn} | {:.1}% | {:.1}%",
                lasting.miss_percent(),
                churning.miss_percent()
            )
        }));
    }
    let [off, on] = [shared, apart].map(|[.., [lasting, _]]| lasting.miss_percent());
    Report {
        summary: Some([
            format!("{off:.1}% of lasting keys miss, at the highest churn"),
            format!("{on:.1}%"),
            "measured".into(),
        ]),
        panels: vec![panel],
        heading: "Families are in | Churn | Misses of lasting keys | Misses of churning keys",
        rows,
    }
}

async fn measure(file: &str, churn: usize) -> [Family; 2] {
    let caches = [(); 2].map(|()| rig::cache("-m 16"));
    let deployment = Deployment::new(file, &caches.each_ref());
    let client = rig::connect(Builder::deployment(&deployment.file, "")).await;
    rig::store_all(&client, &rig::keys(LASTING_KEYS), VALUE_BYTES, FOR_EVER).await;
    let (mut random, mut families) = (SmallRng::seed_from_u64(0), [Family::default(); 2]);
    for step in 0..STEPS {
        if step == STEPS / 2 {
            families = Default::default();
        }
        let lasting = (0..LASTING_READS_IN_A_STEP).map(|_| random.random_range(0..LASTING_KEYS));
        families[0].read(&client, lasting.map(rig::key_of).collect()).await;
        let births = READ_AGES.into_iter().filter_map(|age| step.checked_sub(age));
        let churning = births.flat_map(|birth| {
            (0..churn * LASTING_READS_IN_A_STEP).map(move |number| format!("new:{birth}:{number}"))
        });
        families[1].read(&client, churning.collect()).await;
    }
    families
}

impl Family {
    async fn read(&mut self, client: &Client, mut keys: Vec<String>) {
        self.reads += keys.len();
        let mut values = client.get_many(&keys).await.unwrap().into_iter();
        keys.retain(|_| values.next().unwrap().is_none());
        self.misses += keys.len();
        rig::store_all(client, &keys, VALUE_BYTES, FOR_EVER).await;
    }

    fn miss_percent(self) -> f64 {
        rig::percent(self.misses, self.reads)
    }
}

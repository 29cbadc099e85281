//! What being right costs the database: reads for the repeats, and CPU for the inspections.

use std::fmt::Write;
use std::thread;
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;

use crate::harness::database::{Database, Engine};
use crate::harness::wait_until;
use crate::{create_users, follower, medians, run, update};

const KEYS: u32 = 10_000;
const READS_FOR_EACH_WRITE: u32 = 50;
const WRITE_PACE: Duration = Duration::from_millis(20);
/// Longer than the last repeat.
const WARM_UP_WRITES: u32 = 600;
const COUNTED_WRITES: u32 = 1000;
const TABLES: u32 = 3000;
const TEMPLATES: u32 = 40;
const CPU_SPAN: Duration = Duration::from_secs(4);

pub const REPEATS: &str = "
## Repeats

Two caches follow one MariaDB, one with `--delete-again off` and one with the default. Both get the same 2,500 reads a second of
10,000 keys, by Zipf 0.99, beside 50 writes a second. Each miss counts as a read of the database. The count starts after 12 seconds, and
runs for 20. A repeat costs at most one read for each write, and only if the key was read since the delete before.

| Writes go to | Database reads for each write, without / with repeats | Hits, without / with |
|---|--:|--:|
";

pub const INSPECTION: &str = "
## Inspection

The CPU time of all the database's processes while an idle cache follows 40 templates among 3,000 tables, less that with no cache, in
alternating rounds of 4 seconds, from 4 seconds after the start. It includes the heartbeats and the sampling of the lag. The target is under 2%.

| Database | Share of one core |
|---|--:|
";

pub fn repeats(report: &mut String) {
    let database = Database::new(Engine::Mariadb);
    create_users(&database);
    for (name, are_writes_hot) in [("Any row alike", false), ("The rows that are read most", true)]
    {
        let misses = count_misses(&database, are_writes_hot);
        let [without, with] = misses.map(|misses| f64::from(misses) / f64::from(COUNTED_WRITES));
        let hits = [without, with].map(|it| 100.0 - 100.0 * it / f64::from(READS_FOR_EACH_WRITE));
        let _ = writeln!(
            report,
            "| {name} | {without:.2} / {with:.2} | {:.1}% / {:.1}% |",
            hits[0], hits[1]
        );
    }
}

fn count_misses(database: &Database, are_writes_hot: bool) -> [u32; 2] {
    let caches = ["--delete-again off", ""].map(|flags| {
        let (launch, state) = follower(database);
        (launch.flags(flags).start(), state)
    });
    let mut clients = caches.each_ref().map(|(server, _)| server.connect());
    for client in &mut clients {
        (0..KEYS).for_each(|id| client.set(&format!("user:{id}"), "v"));
    }
    let (mut random, zipf) =
        (SmallRng::seed_from_u64(0), Zipf::new(KEYS.into(), 0.99_f64).unwrap());
    let (start, mut misses) = (Instant::now(), [0; 2]);
    let writes = (0..WARM_UP_WRITES + COUNTED_WRITES).map(|write| {
        for read in 0..READS_FOR_EACH_WRITE {
            let due = start + write * WRITE_PACE + read * WRITE_PACE / READS_FOR_EACH_WRITE;
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let key = format!("user:{}", random.sample(zipf) as u32 - 1);
            for (client, misses) in clients.iter_mut().zip(&mut misses) {
                if client.get(&key).is_none() {
                    *misses += u32::from(write >= WARM_UP_WRITES);
                    client.set(&key, "v");
                }
            }
        }
        update(
            1,
            if are_writes_hot {
                random.sample(zipf) as u32 - 1
            } else {
                random.random_range(0..KEYS)
            },
        )
    });
    run(database, writes);
    misses
}

/// In percent of a core.
pub fn inspection(database: &Database) -> f64 {
    let columns =
        "id int PRIMARY KEY, a int, b int, c varchar(40), d varchar(99), e text, f date, g date";
    run(database, (0..TABLES).map(|number| format!("CREATE TABLE t{number} ({columns});\n")));
    let templates: String =
        (1..TEMPLATES).map(|it| format!(" --invalidate t{it}=t{it}:{{id}}")).collect();
    let share = || {
        let before = database.cpu_time();
        thread::sleep(CPU_SPAN);
        100.0 * database.cpu_time().saturating_sub(before).div_duration_f64(CPU_SPAN)
    };
    let [cost] = medians(|| {
        let (idle, (launch, _state)) = (share(), follower(database));
        let server = launch.flags(&templates).start();
        wait_until("it follows", || server.connect().stat("pipeline_connected") == 1);
        // Finding its place in the log is a cost of the start.
        share();
        [share() - idle]
    });
    cost
}

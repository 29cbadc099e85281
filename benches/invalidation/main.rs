//! The pipeline's delay, speed and cost, on throw-away databases. It writes `perf/invalidation.md`.

mod costs;
#[path = "../../tests/harness/mod.rs"]
mod harness;
mod own_writes;

use std::fmt::Write as _;
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{array, env, fs, thread};

use harness::database::{Database, Engine};
use harness::{Launch, Server, run_tool, wait_until};
use tempfile::TempDir;

const ROUNDS: usize = 5;
const PACED_COMMITS: u32 = 3000;
const PACE: Duration = Duration::from_millis(1);
const POLL_INTERVAL: Duration = Duration::from_micros(100);
const ROWS: u32 = 100_000;
/// Rows in each transaction, and transactions.
const BACKLOGS: [(u32, u32); 2] = [(100, 4000), (1, 40_000)];
const LOAD: (u32, u32) = (10, 10_000);

const METHOD: &str = "\
# Invalidation

Written by `cargo bench --bench invalidation`. The database, its one client and a cache with `-t 1` share two
CPUs, and the database does not sync its disk. Each figure is the median of 5 rounds.

| Measure | Method | Target |
|---|---|---|
| Delay | From the start of an UPDATE in the database, so with its commit, to the first miss, at 1,000 a second. In brackets, with `--delete-again off`, in alternating rounds | p99 under 10 ms |
| Catch-up | Keys from the start of the process to the last delete, in transactions of 100 rows and of 1. In brackets, how busy the process kept one CPU | 200,000 a second |
| Batching | Deletes for each 1,448 B packet, while 10-row transactions commit back to back. Unbatched is 1 | 18 |
| Cache p99 | 5,000 gets a second beside the delay's load, with and without `--follow` in alternating rounds | Barely moved |

| Database | Delay p50 / p99 (ms) | Catch-up (thousands of keys a second) | Batching | Cache p99 with / without (µs) |
|---|--:|--:|--:|--:|
";

fn main() {
    let (mut report, mut inspections) = (METHOD.to_owned(), costs::INSPECTION.to_owned());
    let mut own_writes = own_writes::OWN_WRITES.to_owned();
    let mysql = env::var_os("DATABASES").map(|_| ("MySQL", Engine::Mysql));
    for (name, engine) in
        [Some(("MariaDB", Engine::Mariadb)), mysql, Some(("PostgreSQL", Engine::Postgres))]
            .into_iter()
            .flatten()
    {
        let database = Database::new(engine);
        create_users(&database);
        let version = database.sql(if engine.is_postgres() {
            "SHOW server_version"
        } else {
            "SELECT version()"
        });
        let version = version.split(['-', ' ']).next().unwrap_or_default();
        let [p50, p99, bare_p50, bare_p99] = medians(|| {
            let ([p50, p99], bare) = (delay(&database, ""), delay(&database, "--delete-again off"));
            [p50, p99, bare[0], bare[1]]
        });
        let [[wide, wide_busy], [narrow, narrow_busy]] =
            BACKLOGS.map(|backlog| medians(|| catch_up(&database, backlog)));
        let [batching] = medians(|| [batching(&database)]);
        let [with, without] =
            medians(|| [true, false].map(|follows| cache_p99(&database, follows)));
        let _ = writeln!(
            report,
            "| {name} {version} | {p50:.1} / {p99:.1} ({bare_p50:.1} / {bare_p99:.1}) | {wide:.0} ({wide_busy:.2}) / {narrow:.0} ({narrow_busy:.2}) | {batching:.0} | {with:.0} / {without:.0} |"
        );
        let _ =
            writeln!(inspections, "| {name} {version} | {:.1}% |", costs::inspection(&database));
        let (launch, _state) = follower(&database);
        let cells = own_writes::row(&database, &launch.start());
        let _ = writeln!(own_writes, "| {name} {version} | {cells} |");
    }
    report += &own_writes;
    report += costs::REPEATS;
    costs::repeats(&mut report);
    report += &inspections;
    println!("{report}");
    fs::write("perf/invalidation.md", report).expect("perf/ is writable");
}

fn create_users(database: &Database) {
    database.sql("CREATE TABLE users (id int PRIMARY KEY, name varchar(40), visits int, changed_at double precision)");
    let insert = |batch| {
        let rows: Vec<_> =
            (0..1000).map(|row| format!("({}, 'somebody', 0, 0)", batch * 1000 + row)).collect();
        format!("INSERT INTO users VALUES {};\n", rows.join(","))
    };
    run(database, (0..ROWS / 1000).map(insert));
}

fn medians<const FIGURES: usize>(round: impl FnMut() -> [f64; FIGURES]) -> [f64; FIGURES] {
    let mut rounds: Vec<_> = std::iter::repeat_with(round).take(ROUNDS).collect();
    array::from_fn(|figure| {
        rounds.sort_by(|first, second| first[figure].total_cmp(&second[figure]));
        rounds[ROUNDS / 2][figure]
    })
}

/// It begins at the end of the log.
fn follower(database: &Database) -> (Launch, TempDir) {
    if database.engine.is_postgres() {
        let is_free = "SELECT count(*) FROM pg_replication_slots WHERE active";
        wait_until("the slot is free", || database.sql(is_free) == "0");
        database.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
    }
    let state = TempDir::new().unwrap();
    let flags =
        format!("-t 1 --invalidate users=user:{{id}} --follow {} --state-dir", database.url());
    (Launch::new().flags(&flags).arguments(state.path().to_str()), state)
}

fn run(database: &Database, statements: impl Iterator<Item = String>) {
    let mut client = database.client("app", "").stdin(Stdio::piped()).spawn().unwrap();
    let mut input = client.stdin.take().unwrap();
    statements.for_each(|statement| input.write_all(statement.as_bytes()).unwrap());
    drop(input);
    assert!(client.wait().unwrap().success());
}

fn update(rows: u32, number: u32) -> String {
    let first = number * rows % ROWS;
    format!(
        "UPDATE users SET visits = visits + 1 WHERE id BETWEEN {first} AND {};\n",
        first + rows - 1
    )
}

/// It starts once the client has had time to connect.
fn run_paced(database: &Database, mut on_send: impl FnMut(u32)) {
    let now = if database.engine.is_postgres() {
        "extract(epoch from now())"
    } else {
        "unix_timestamp(now(6))"
    };
    let start = Instant::now() + 200 * PACE;
    let paced = (0..PACED_COMMITS).map(|number| {
        thread::sleep((start + number * PACE).saturating_duration_since(Instant::now()));
        on_send(number);
        format!("UPDATE users SET changed_at = {now} WHERE id = {number};\n")
    });
    run(database, paced);
}

fn delay(database: &Database, flags: &str) -> [f64; 2] {
    let (launch, _state) = follower(database);
    let server = launch.flags(flags).start();
    let mut client = server.connect();
    (0..PACED_COMMITS).for_each(|number| client.set(&format!("user:{number}"), "v"));
    let (sender, sent) = mpsc::channel();
    let watch = move |number: u32| {
        while client.get(&format!("user:{number}")).is_some() {
            thread::sleep(POLL_INTERVAL);
        }
        UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
    };
    let watcher = thread::spawn(move || sent.into_iter().map(watch).collect::<Vec<_>>());
    run_paced(database, move |number| sender.send(number).unwrap());
    let missed_at = watcher.join().unwrap();
    let changed_at = database
        .sql(&format!("SELECT changed_at FROM users WHERE id < {PACED_COMMITS} ORDER BY id"));
    let delay = |(missed, changed): (f64, &str)| (missed - changed.parse::<f64>().unwrap()) * 1e3;
    let mut delays: Vec<_> = missed_at.into_iter().zip(changed_at.lines()).map(delay).collect();
    delays.sort_by(f64::total_cmp);
    [50, 99].map(|percent| delays[delays.len() * percent / 100])
}

fn await_deletes(server: &Server, count: u32) {
    let mut client = server.connect();
    wait_until("all are deleted", || client.stat("pipeline_deletes") >= count.into());
}

/// Thousands of keys a second, and the share of a CPU.
fn catch_up(database: &Database, (rows, transactions): (u32, u32)) -> [f64; 2] {
    let (launch, _state) = follower(database);
    launch.clone().start().stop();
    run(database, (0..transactions).map(|number| update(rows, number)));
    let start = Instant::now();
    let server = launch.start();
    await_deletes(&server, rows * transactions);
    let (seconds, stats) = (start.elapsed().as_secs_f64(), server.connect().stats(""));
    let busy: f64 = ["rusage_user", "rusage_system"]
        .iter()
        .map(|&name| stats[name].parse::<f64>().unwrap())
        .sum();
    [f64::from(rows * transactions) / 1e3 / seconds, busy / seconds]
}

fn batching(database: &Database) -> f64 {
    let ((launch, _state), (rows, transactions)) = (follower(database), LOAD);
    let server = launch.start();
    run(database, (0..transactions).map(|number| update(rows, number)));
    await_deletes(&server, rows * transactions);
    server.connect().stats("pipeline")["deletes_per_packet"].parse().unwrap()
}

fn cache_p99(database: &Database, follows: bool) -> f64 {
    let (launch, _state) = follower(database);
    let server = if follows { launch } else { Launch::new().flags("-t 1") }.start();
    let flags =
        format!("run -s {} -c 8 --rate 5000 --keys 10000 --seconds 3 --json", server.address());
    let load = thread::spawn(move || {
        run_tool(Command::new(env!("CARGO_BIN_EXE_lookaside-bench")).args(flags.split(' ')))
    });
    run_paced(database, drop);
    let report: serde_json::Value = serde_json::from_str(&load.join().unwrap()).unwrap();
    report["latency_us"]["p99"].as_f64().unwrap()
}

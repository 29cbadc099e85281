//! How long `catch_up` takes, and whether writers then read their own writes.

use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::Stdio;
use std::thread;
use std::time::Instant;

use crate::harness::database::Database;
use crate::harness::{Client, Deployment, Launch, Server};

const COMMITS: usize = 2000;
const WRITERS: usize = 16;

pub const OWN_WRITES: &str = "
## Reading your own write

A writer stores a key, updates its row, sends `catch_up` as soon as the commit returns, and gets the key. There are 2,000 commits in
each run. The router does not follow, and asks the cache. A read is stale if the get finds the key.

| Database | `catch_up` p50 / p99 (ms) | Through a router | With 16 writers | Queries for each of their calls | Stale reads with / without `catch_up` |
|---|--:|--:|--:|--:|--:|
";

/// The cells of the database's row. The cache follows `users`.
pub fn row(database: &Database, cache: &Server) -> String {
    let deployment = Deployment::of_one_pool(&[cache]);
    let router = deployment.used_by(Launch::new().flags("-t 1")).start();
    let (mut cells, mut stale) = (String::new(), 0);
    let queries = || cache.connect().stat("pipeline_catch_up_queries");
    let mut earlier_queries = 0;
    for (server, writers) in [(cache, 1), (&router, 1), (cache, WRITERS)] {
        let server = server.address();
        earlier_queries = queries();
        let reads = thread::scope(|scope| {
            let spawn =
                |id| scope.spawn(move || write(database, server, id, COMMITS / writers, true));
            let threads = Vec::from_iter((0..writers).map(spawn));
            Vec::from_iter(threads.into_iter().flat_map(|thread| thread.join().unwrap()))
        });
        stale += reads.iter().filter(|(_, is_stale)| *is_stale).count();
        let mut times = Vec::from_iter(reads.into_iter().map(|(time_ms, _)| time_ms));
        times.sort_by(f64::total_cmp);
        let [p50, p99] = [50, 99].map(|percent| times[times.len() * percent / 100]);
        let _ = write!(cells, "{p50:.1} / {p99:.1} | ");
    }
    let share = (queries() - earlier_queries) as f64 / COMMITS as f64;
    let unwaited = write(database, cache.address(), 0, COMMITS, false);
    let stale_without = unwaited.iter().filter(|(_, is_stale)| *is_stale).count();
    format!("{cells}{share:.2} | {stale} of {} / {stale_without} of {COMMITS}", 3 * COMMITS)
}

/// For each commit, the milliseconds of its wait, and whether its key was still there after that.
fn write(
    database: &Database,
    server: SocketAddr,
    id: usize,
    commits: usize,
    waits: bool,
) -> Vec<(f64, bool)> {
    let mut session = database.client("app", "");
    session.args((!database.engine.is_postgres()).then_some("--unbuffered"));
    let mut session = session.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = session.stdin.take().unwrap();
    let mut lines = BufReader::new(session.stdout.take().unwrap()).lines();
    let (mut client, key) = (Client::tcp(server), format!("user:{id}"));
    let statements = format!("UPDATE users SET visits = visits + 1 WHERE id = {id}; SELECT 1;\n");
    let commit = |_| {
        // The first may be dropped, as the fill of the last miss.
        (0..2).for_each(|_| client.set(&key, "v"));
        input.write_all(statements.as_bytes()).unwrap();
        lines.next().unwrap().unwrap();
        let began = Instant::now();
        if waits {
            client.check("catch_up 60000|", "OK|");
        }
        (began.elapsed().as_secs_f64() * 1e3, client.get(&key).is_some())
    };
    let reads = (0..commits).map(commit).collect();
    drop(input);
    assert!(session.wait().unwrap().success());
    reads
}

//! What the experiments share: a table of versioned rows, caches, keys and pacing.

use std::time::{Duration, Instant};
use std::{iter, thread};

use futures_util::future::join_all;
use lookaside::{Builder, Client};
use mysql_async::Pool;
use mysql_async::prelude::Queryable;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;
use tempfile::TempDir;

use crate::harness::database::{Database, Engine};
use crate::harness::{Deployment, Launch, PATIENCE, Server, private_address};

pub const FOR_EVER: Duration = Duration::MAX;

/// Connections to a database that has the table of [`database`].
pub struct Rows(Pool);

/// A router that also runs its region's pipeline.
pub struct Pipeline {
    _servers: [Server; 2],
    _deployment: Deployment,
    _state: TempDir,
}

/// On one thread, which leaves the other CPUs to the servers.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

pub fn cache(flags: &str) -> Server {
    Launch::new().flags("-t 1").flags(flags).start()
}

/// By TCP, and so patient that a busy machine causes no miss.
pub async fn connect(builder: Builder) -> Client {
    builder.udp(false).timeout(PATIENCE).build().await.unwrap()
}

pub async fn client_of(server: &Server) -> Client {
    connect(Builder::servers([server.address().to_string()])).await
}

pub async fn store_all(client: &Client, keys: &[String], bytes: usize, ttl: Duration) {
    let value = vec![b'v'; bytes];
    for keys in keys.chunks(1000) {
        let stored = join_all(keys.iter().map(|key| client.set(key, &value, ttl))).await;
        stored.into_iter().for_each(Result::unwrap);
    }
}

pub fn key_of(id: usize) -> String {
    format!("item:{id}")
}

pub fn keys(count: usize) -> Vec<String> {
    (0..count).map(key_of).collect()
}

/// Ids below `count`, by Zipf's law.
pub fn popular_ids(count: usize, seed: u64) -> impl Iterator<Item = usize> {
    let (mut random, zipf) =
        (SmallRng::seed_from_u64(seed), Zipf::new(count as f64, 0.99).unwrap());
    iter::repeat_with(move || random.sample(zipf) as usize - 1)
}

/// Gives each number when it is due. After a stall it catches up.
pub fn paced(count: usize, per_second: usize) -> impl Iterator<Item = usize> {
    let start = Instant::now();
    (0..count).inspect(move |&number| {
        let due = Duration::from_secs_f64(number as f64 / per_second as f64);
        thread::sleep(due.saturating_sub(start.elapsed()));
    })
}

pub fn ms_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[((values.len() as f64 * share).ceil() as usize).max(1) - 1]
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

pub fn percent(part: usize, whole: usize) -> f64 {
    100.0 * part as f64 / whole as f64
}

/// Points at 1, 2 and so on.
pub fn numbered(counts: impl IntoIterator<Item = usize>) -> impl Iterator<Item = (f64, f64)> {
    (1..).zip(counts).map(|(number, count)| (f64::from(number), count as f64))
}

pub fn database(rows: usize) -> Database {
    let database = Database::new(Engine::Mariadb);
    database.sql(&format!(
        "CREATE TABLE items (id int PRIMARY KEY, version int); \
         INSERT INTO items SELECT seq, 0 FROM seq_0_to_{}; GRANT ALL ON app.* TO cache",
        rows - 1
    ));
    database
}

impl Rows {
    pub fn of(database: &Database) -> Self {
        let options = "prefer_socket=false&reset_connection=false&pool_min=100&pool_max=100";
        Self(Pool::from_url(format!("{}?{options}", database.url())).unwrap())
    }

    pub async fn query(&self, statement: String) -> Vec<u64> {
        self.0.get_conn().await.unwrap().query(statement).await.unwrap()
    }

    pub async fn version(&self, id: usize) -> u64 {
        self.query(format!("SELECT version FROM items WHERE id = {id}")).await[0]
    }

    /// One transaction. `comment` is that of a `Write`, or empty.
    pub async fn change(&self, comment: &str, first: usize, count: usize) {
        let rows = format!("id BETWEEN {first} AND {}", first + count - 1);
        self.query(format!("{comment} UPDATE items SET version = version + 1 WHERE {rows}")).await;
    }
}

pub fn encode(version: u64) -> Vec<u8> {
    version.to_be_bytes().into()
}

pub fn decode(value: Vec<u8>) -> u64 {
    u64::from_be_bytes(value.try_into().unwrap())
}

pub fn router(deployment: &Deployment, flags: &str) -> Server {
    deployment.used_by(Launch::new()).flags("-t 1").flags(flags).start()
}

impl Pipeline {
    /// Its deletes go by TCP to `router`. A pipeline serves its own cluster from within its process,
    /// so this one is at home in another.
    pub fn start(database: &Database, router: &Server, cache: &Server) -> Self {
        let (own, home, state) = (private_address(), self::cache(""), TempDir::new().unwrap());
        let text = format!(
            "invalidate.items = ['item:{{id}}']
             [region.here]
             database = '{}'
             cluster.home = {{ routers = ['{own}'], pool.default.servers = ['$2'] }}
             cluster.measured = {{ routers = ['$0'], pool.default.servers = ['$1'] }}",
            database.url()
        );
        let deployment = Deployment::new(&text, &[router, cache, &home]);
        let flags = format!(
            "-l {own} --cluster here/home --delete-again off --state-dir {}",
            state.path().display()
        );
        let pipeline = self::router(&deployment, &flags);
        Self { _servers: [pipeline, home], _deployment: deployment, _state: state }
    }
}

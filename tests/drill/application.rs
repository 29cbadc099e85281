//! Readers and writers of versioned rows, which check each value that they see.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;
use lookaside::{Builder, Client, Source};
use mysql_async::Pool;
use mysql_async::prelude::Queryable;
use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::SmallRng;
use tokio::time::sleep;

use crate::harness::site::Site;
use crate::rows::{self, Way};

pub const TIMEOUT: Duration = Duration::from_millis(250);
/// Each has a name, a cluster, and perhaps the one router that it reads through.
pub const ALL: [(&str, &str, Option<&str>); 6] = [
    ("app.a.east", "east/a", None),
    ("app.b.east", "east/b", None),
    ("app.c.east", "east/c", None),
    ("app.a.west", "west/a", None),
    ("routed.a.east", "east/a", Some("router-2.a.east")),
    ("routed.c.east", "east/c", Some("router-1.c.east")),
];
/// All crowd around a few rows, and move on. So each row has a race that no later write mends.
const CROWD_ROWS: usize = 6;
/// A slow read must begin before the crowd comes, to end in the midst of its writes.
const ROWS_AHEAD: usize = 40;

/// What all applications share.
pub struct Record {
    /// By row. No version can be higher.
    writes_begun: Vec<AtomicU64>,
    pub reads: AtomicU64,
    pub own_writes_checked: AtomicU64,
    pub violations: Mutex<Vec<String>>,
}

/// One round's load. The crowd passes each row once in `length`.
pub struct Shift {
    pub began: Instant,
    pub length: Duration,
    pub is_over: AtomicBool,
}

pub struct Application {
    name: &'static str,
    way: Way,
    cache: Client,
    master: Pool,
    nearby: Pool,
    /// By row, the latest version that it has been promised to see.
    own_writes: Vec<AtomicU64>,
    record: Arc<Record>,
}

impl Record {
    pub fn new() -> Self {
        Self {
            writes_begun: zeros(),
            reads: 0.into(),
            own_writes_checked: 0.into(),
            violations: Mutex::default(),
        }
    }

    pub fn writes(&self) -> u64 {
        self.writes_begun.iter().map(|count| count.load(SeqCst)).sum()
    }
}

impl Shift {
    fn crowded_row(&self, random: &mut SmallRng) -> usize {
        let first = self.began.elapsed().div_duration_f64(self.length) * rows::COUNT as f64;
        (first as usize + random.random_range(0..CROWD_ROWS)) % rows::COUNT
    }
}

impl Application {
    pub async fn new(
        site: &Site,
        (name, cluster, router): (&'static str, &str, Option<&str>),
        record: Arc<Record>,
    ) -> Self {
        let (way, builder) = match router {
            None => (Way::Direct, Builder::deployment(site.file_for(name), cluster)),
            Some(router) => {
                (Way::Routed, Builder::servers([site.address_for(name, router).to_string()]))
            }
        };
        let timeout = if way == Way::Direct { TIMEOUT } else { 4 * TIMEOUT };
        let pool = |index: usize| {
            Pool::from_url(site.databases[index].lock().url() + "?reset_connection=false").unwrap()
        };
        Self {
            name,
            way,
            cache: builder.timeout(timeout).hot_miss_patience(TIMEOUT / 5).build().await.unwrap(),
            master: pool(0),
            nearby: pool(cluster.starts_with("west").into()),
            own_writes: zeros(),
            record,
        }
    }

    /// A database may be down, so an error is no violation.
    pub async fn keep_reading(self: Arc<Self>, shift: Arc<Shift>, mut random: SmallRng) {
        while !shift.is_over.load(SeqCst) {
            let (near, far) = (shift.crowded_row(&mut random), random.random_range(0..rows::COUNT));
            let ahead = (near + random.random_range(0..ROWS_AHEAD)) % rows::COUNT;
            let dawdle = Duration::from_millis([0, 0, 5, 40][random.random_range(0..4)]);
            let _ = join_all([near, ahead, far].map(|id| self.read(id, dawdle))).await;
            sleep(Duration::from_millis(random.random_range(1..20))).await;
        }
    }

    pub async fn keep_writing(self: Arc<Self>, shift: Arc<Shift>, mut random: SmallRng) {
        while shift.began.elapsed() < shift.length {
            let id = shift.crowded_row(&mut random);
            let _ = self.write(id).await;
            let _ = self.read(id, Duration::ZERO).await;
            sleep(Duration::from_millis(random.random_range(1..80))).await;
        }
    }

    /// A loader dawdles between the database and its fill.
    async fn read(&self, id: usize, dawdle: Duration) -> Result<()> {
        let (key, promised) = (self.way.key(id), self.own_writes[id].load(SeqCst));
        let load = async |source| -> Result<Vec<u8>> {
            let database = if source == Source::Master { &self.master } else { &self.nearby };
            let query = format!("SELECT version FROM counters WHERE id = {id}");
            let version = database.get_conn().await?.query_first(query).await?;
            sleep(dawdle).await;
            Ok(rows::value(id, version.expect("every row exists")).into())
        };
        let value = self.cache.get_or_load(&key, Duration::MAX, load).await?;
        self.record.reads.fetch_add(1, SeqCst);
        self.record.own_writes_checked.fetch_add((promised > 0).into(), SeqCst);
        let highest = self.record.writes_begun[id].load(SeqCst);
        let violation = match rows::version_in(&value, id).filter(|&version| version <= highest) {
            None => format!("a value that was never written: {}", value.escape_ascii()),
            Some(version) if version < promised => {
                format!("its own write is lost: version {version} after {promised}")
            }
            Some(_) => return Ok(()),
        };
        self.record.violations.lock().push(format!("{} reads {key}: {violation}", self.name));
        Ok(())
    }

    async fn write(&self, id: usize) -> Result<()> {
        let mut connection = self.master.get_conn().await?;
        let write = self.cache.begin_write(&[self.way.key(id)]).await?;
        let update = "UPDATE counters SET version = last_insert_id(version + 1)";
        self.record.writes_begun[id].fetch_add(1, SeqCst);
        let outcome =
            connection.query_drop(format!("{} {update} WHERE id = {id}", write.comment())).await;
        let is_marked = write.is_marked();
        write.committed().await?;
        outcome?;
        if is_marked {
            let version = connection.last_insert_id().expect("the update gives its version");
            self.own_writes[id].fetch_max(version, SeqCst);
        }
        Ok(())
    }
}

fn zeros() -> Vec<AtomicU64> {
    (0..rows::COUNT).map(|_| 0.into()).collect()
}

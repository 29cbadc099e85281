//! A small social feed on MariaDB or MySQL, which reads its own writes in any region.
//!
//! ```sh
//! feed() { cargo run --example feed -- --config deployment.toml --cluster west/a --master "$MASTER" --replica "$REPLICA" "$@"; }
//! feed set-up 100
//! feed post 1 'hello'
//! feed show 1
//! feed load 10
//! ```

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};
use futures_util::future::try_join_all;
use lookaside::{Builder, Client, Source};
use mysql_async::Pool;
use mysql_async::prelude::Queryable;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

const TTL: Duration = Duration::from_secs(600);
const FOLLOWED: u64 = 5;
const PAGE_POSTS: usize = 10;
const LATEST: &str = "SELECT id FROM posts WHERE author = ? ORDER BY id DESC LIMIT 10";
const VISITORS: u32 = 8;
const VISITS_PER_POST: u64 = 20;

#[derive(Parser)]
struct Options {
    /// The deployment file
    #[arg(long)]
    config: PathBuf,
    #[arg(long, default_value = "")]
    cluster: String,
    /// The URL of the database that takes writes
    #[arg(long)]
    master: String,
    /// That of this region's replica [default: the master]
    #[arg(long)]
    replica: Option<String>,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Make the tables, with this many members
    SetUp {
        members: u64,
    },
    Post {
        member: u64,
        text: String,
    },
    Show {
        member: u64,
    },
    /// Visit and post for this long. Each second it prints totals; a stale read lacks the reader's own post
    Load {
        seconds: f64,
        /// The most pages a second
        #[arg(long, default_value = "100000")]
        rate: NonZeroU32,
    },
}

struct Feed {
    cache: Client,
    master: Pool,
    replica: Pool,
}

/// What the visitors share.
struct Load {
    members: u64,
    /// Between one visitor's pages.
    period: Duration,
    until: Instant,
    pages: Cell<u64>,
    stale_reads: Cell<u64>,
}

impl Feed {
    /// It takes three round trips to the cache, however many members and posts it shows.
    async fn page(&self, member: u64) -> Result<Vec<String>> {
        let authors =
            self.ids("follows", "SELECT author FROM follows WHERE member = ?", member).await?;
        let mut posts =
            try_join_all(authors.iter().map(|&author| self.ids("posts", LATEST, author)))
                .await?
                .concat();
        posts.sort_by(|first, second| second.cmp(first));
        let line = "SELECT concat('member ', author, ': ', text) FROM posts WHERE id = ?";
        // A post never changes, but one that was named by the master may not be on the replica yet.
        try_join_all(
            posts.iter().take(PAGE_POSTS).map(|&post| self.cached("post", line, post, true)),
        )
        .await
    }

    /// Returns its id.
    async fn post(&self, author: u64, text: &str) -> Result<u64> {
        let mut connection = self.master.get_conn().await?;
        let write = self.cache.begin_write(&[format!("posts:{author}")]).await?;
        let insert = format!("{} INSERT INTO posts (author, text) VALUES (?, ?)", write.comment());
        let outcome = connection.exec_drop(insert, (author, text)).await;
        // Even after an error, it may have been committed.
        write.committed().await?;
        Ok(outcome.map(|()| connection.last_insert_id().unwrap_or_default())?)
    }

    async fn ids(&self, kind: &str, query: &str, id: u64) -> Result<Vec<u64>> {
        Ok(self
            .cached(kind, query, id, false)
            .await?
            .lines()
            .map(str::parse)
            .collect::<Result<_, _>>()?)
    }

    /// The rows of a query with one column, a line each.
    async fn cached(&self, kind: &str, query: &str, id: u64, must_exist: bool) -> Result<String> {
        let read = async |database: &Pool| -> Result<Vec<String>> {
            let rows: Vec<mysql_async::Value> =
                database.get_conn().await?.exec(query, (id,)).await?;
            Ok(rows
                .into_iter()
                .map(|value| {
                    mysql_async::from_value_opt(value.clone())
                        .unwrap_or_else(|_| value.as_sql(true))
                })
                .collect())
        };
        let load = async |source| -> Result<Vec<u8>> {
            let mut rows =
                read(if source == Source::Master { &self.master } else { &self.replica }).await?;
            if must_exist && rows.is_empty() {
                rows = read(&self.master).await?;
            }
            Ok(rows.join("\n").into())
        };
        Ok(String::from_utf8(self.cache.get_or_load(&format!("{kind}:{id}"), TTL, load).await?)?)
    }

    async fn set_up(&self, members: u64) -> Result<()> {
        let mut connection = self.master.get_conn().await?;
        let posts = "CREATE TABLE posts (id bigint AUTO_INCREMENT PRIMARY KEY, author bigint, text text, KEY (author, id))";
        connection.query_drop(posts).await?;
        connection
            .query_drop(
                "CREATE TABLE follows (member bigint, author bigint, PRIMARY KEY (member, author))",
            )
            .await?;
        // Each follows itself and the next few.
        let follows = |member| {
            (0..FOLLOWED.min(members))
                .map(move |step| format!("({member}, {})", (member + step) % members))
        };
        let rows: Vec<_> = (0..members).flat_map(follows).collect();
        Ok(connection.query_drop(format!("INSERT INTO follows VALUES {}", rows.join(", "))).await?)
    }

    async fn visit(&self, load: &Load) -> Result<()> {
        let mut turns = interval(load.period);
        turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while turns.tick().await < load.until {
            let page = load.pages.replace(load.pages.get() + 1);
            let member = RandomState::new().hash_one(page) % load.members;
            if page.is_multiple_of(VISITS_PER_POST) {
                let post = self.post(member, &format!("a post on visit {page}")).await?;
                let own = self.ids("posts", LATEST, member).await?;
                load.stale_reads
                    .update(|count| count + u64::from(own.iter().all(|&seen| seen < post)));
            }
            self.page(member).await?;
        }
        Ok(())
    }

    async fn report(&self, load: &Load) -> Result<()> {
        while Instant::now() < load.until {
            sleep_until(load.until.min(Instant::now() + Duration::from_secs(1))).await;
            let (pages, stats, stale) =
                (load.pages.get(), self.cache.stats(), load.stale_reads.get());
            println!("{pages} pages, {} hits, {} loads, {stale} stale", stats.hits, stats.loads);
        }
        Ok(())
    }

    async fn load(&self, time: Duration, rate: NonZeroU32) -> Result<()> {
        let count = "SELECT count(DISTINCT member) FROM follows";
        let members: Option<u64> = self.master.get_conn().await?.query_first(count).await?;
        let load = Load {
            members: members.unwrap_or_default().max(1),
            period: Duration::from_secs(VISITORS.into()) / rate.get(),
            until: Instant::now() + time,
            pages: 0.into(),
            stale_reads: 0.into(),
        };
        let visits = try_join_all((0..VISITORS).map(|_| self.visit(&load)));
        tokio::try_join!(visits, self.report(&load)).map(drop)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let feed = Feed {
        cache: Builder::deployment(options.config, options.cluster).build().await?,
        master: Pool::from_url(&options.master)?,
        replica: Pool::from_url(options.replica.as_ref().unwrap_or(&options.master))?,
    };
    match options.action {
        Action::SetUp { members } => feed.set_up(members.max(1)).await?,
        Action::Post { member, text } => println!("post {}", feed.post(member, &text).await?),
        Action::Show { member } => {
            feed.page(member).await?.iter().for_each(|line| println!("{line}"))
        }
        Action::Load { seconds, rate } => {
            feed.load(Duration::try_from_secs_f64(seconds)?, rate).await?
        }
    }
    Ok(())
}

//! A row of figures each second.

use std::time::Instant;

use anyhow::Result;

use crate::application::Application;
use crate::harness::site::{PIPELINES, Site};

const CLUSTERS: [&str; 4] = ["east/a", "east/b", "east/c", "west/a"];
const ROWS_PER_HEADING: u32 = 21;
const LEGEND: &str = "\
A stale read is one in which a writer misses its own post. Others see a post once its delete arrives.
The replica is behind by that many transactions. Lag is sampled, so up to 100 ms of it is idle time.
";
const HEADING: &str = "    \
        -------- hit rate, % --------   database queries/s   pipeline lag, ms   replica  stale
  s  east/a  east/b  east/c  west/a    primary   replica       east    west    behind  reads";
/// Only the application prepares statements, so this leaves out the pipeline's and ours.
const COUNTS: &str = "SELECT variable_value, substring_index(@@gtid_binlog_pos, '-', -1) \
     FROM information_schema.global_status WHERE variable_name = 'COM_STMT_EXECUTE'";

pub struct Table {
    /// Of the primary and the replica.
    databases: [Counts; 2],
    read_at: Instant,
}

#[derive(Clone, Copy)]
struct Counts {
    queries: u64,
    transactions: u64,
}

impl Table {
    pub fn new(site: &Site) -> Self {
        // The replica is read first, so that it never seems to be ahead.
        let [replica, primary] = [1, 0].map(|index| {
            let row = site.databases[index].lock().sql(COUNTS);
            let (queries, transactions) = row.split_once('\t').expect("two columns");
            Counts {
                queries: queries.parse().unwrap(),
                transactions: transactions.parse().unwrap(),
            }
        });
        Self { databases: [primary, replica], read_at: Instant::now() }
    }

    pub fn print_row(
        &mut self,
        second: u32,
        site: &Site,
        applications: &mut [Application],
    ) -> Result<()> {
        let mut hit_rates = String::new();
        for cluster in CLUSTERS {
            let application = applications.iter_mut().find(|each| each.cluster == cluster);
            let share = application.map(Application::catch_up).transpose()?.flatten();
            hit_rates +=
                &share.map_or(format!("{:>8}", "-"), |share| format!("{:8.1}", 100.0 * share));
        }
        let before = std::mem::replace(self, Self::new(site));
        let [primary, replica] = [0, 1].map(|index| {
            let queries = self.databases[index].queries - before.databases[index].queries;
            queries as f64 / (self.read_at - before.read_at).as_secs_f64()
        });
        let [east, west] = PIPELINES.map(|name| site.connect(name).stat("pipeline_lag_ms"));
        let behind = self.databases[0].transactions - self.databases[1].transactions;
        let stale: u64 = applications.iter().map(|application| application.totals.stale).sum();
        if second == 1 {
            println!("{LEGEND}");
        }
        if second % ROWS_PER_HEADING == 1 {
            println!("{HEADING}");
        }
        println!(
            "{second:3}{hit_rates}{primary:11.0}{replica:10.0}{east:11}{west:8}{behind:10}{stale:7}"
        );
        Ok(())
    }
}

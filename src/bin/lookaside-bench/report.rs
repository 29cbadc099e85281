//! The result of one measurement, as a table or as JSON.

use std::fmt;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::client::RouterStats;

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub seconds: f64,
    pub round_trips: u64,
    pub hits: u64,
    pub misses: u64,
    pub sets: u64,
    pub lost: u64,
    pub unsent: u64,
    pub keys_per_second: f64,
    /// From the server's own `rusage` statistics, if it has them.
    pub server_cpu_ns_per_key: Option<f64>,
    pub server_cores_busy: Option<f64>,
    pub latency_us: Latency,
}

/// Of a whole round trip.
#[derive(Clone, Debug, Serialize)]
pub struct Latency {
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Report {
    pub fn new(stats: &RouterStats, server_cpu_seconds: Option<f64>) -> Result<Self> {
        ensure!(!stats.latency_ns.is_empty(), "no request was answered");
        let counts = stats.counts;
        let keys = (counts.hits + counts.misses + counts.sets) as f64;
        let seconds = stats.elapsed.as_secs_f64();
        let quantile = |share| stats.latency_ns.value_at_quantile(share) as f64 / 1e3;
        Ok(Self {
            seconds,
            round_trips: stats.latency_ns.len(),
            hits: counts.hits,
            misses: counts.misses,
            sets: counts.sets,
            lost: stats.lost,
            unsent: stats.unsent,
            keys_per_second: keys / seconds,
            server_cpu_ns_per_key: server_cpu_seconds.map(|cpu| cpu * 1e9 / keys),
            server_cores_busy: server_cpu_seconds.map(|cpu| cpu / seconds),
            latency_us: Latency {
                p50: quantile(0.5),
                p99: quantile(0.99),
                p999: quantile(0.999),
                max: quantile(1.0),
            },
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let if_any = |count: u64| (count > 0).then_some(count as f64);
        let rows = [
            ("keys a second", Some(self.keys_per_second), 0),
            ("round trips", Some(self.round_trips as f64), 0),
            ("hits", Some(self.hits as f64), 0),
            ("misses", Some(self.misses as f64), 0),
            ("sets", Some(self.sets as f64), 0),
            ("round trips lost", if_any(self.lost), 0),
            ("round trips behind the rate", if_any(self.unsent), 0),
            ("server CPU a key (ns)", self.server_cpu_ns_per_key, 0),
            ("server cores busy", self.server_cores_busy, 2),
            ("latency p50 (us)", Some(self.latency_us.p50), 1),
            ("latency p99 (us)", Some(self.latency_us.p99), 1),
            ("latency p99.9 (us)", Some(self.latency_us.p999), 1),
            ("latency max (us)", Some(self.latency_us.max), 1),
        ];
        let line = |(name, value, decimals): (&str, Option<f64>, usize)| {
            Some(format!("{name:<28}{:>12.decimals$}", value?))
        };
        formatter.write_str(&rows.into_iter().filter_map(line).collect::<Vec<_>>().join("\n"))
    }
}

//! The sums of all cores' counters, by mcrouter's names.

use std::sync::Arc;

use crate::base::histogram::Histogram;
use crate::router::{RouterCounter, RouterStats, ServerRequests, SharedRouter, Verdict};
use crate::topology::{Fault, Operation};

/// The name of the total of the servers' reply times, in microseconds.
pub const REPLY_TIME: &str = "reply_time_us";
/// The name of the number of those replies.
pub const REPLIES: &str = "replies";

const RESULTS: [(&str, Fault); 6] = [
    ("tko", Fault::Down),
    ("connect_error", Fault::ConnectError),
    ("connect_timeout", Fault::ConnectTimeout),
    ("data_timeout", Fault::Timeout),
    ("remote_error", Fault::Remote),
    ("local_error", Fault::Local),
];

/// Each has the name of its rate. The order is always the same.
pub fn read(cores: &[Arc<RouterStats>], shared_router: &SharedRouter) -> Vec<(String, u64)> {
    let sum = |count: &dyn Fn(&RouterStats) -> u64| cores.iter().map(|core| count(core)).sum();
    let mut totals: Vec<(String, u64)> = Vec::new();
    for operation in Operation::ALL {
        let name = format!("cmd_{}", operation.name().replace('-', "_"));
        let sent = cores.iter().map(|core| core.sent(operation)).sum();
        totals.push((name.clone(), sum(&|core| core.answers(&[operation], &Verdict::ALL))));
        totals.extend(normal_and_all(format!("{name}_out"), sent));
    }
    let answers = |verdicts: &[Verdict]| sum(&|core| core.answers(&Operation::ALL, verdicts));
    let counter = |counter| sum(&|core| core.get(counter));
    let spooled = counter(RouterCounter::Spooled);
    let latency = Histogram::sum(cores.iter().map(|core| &core.latency));
    let named = [
        ("cmd_flushall", counter(RouterCounter::Flushes)),
        ("request_sent", answers(&Verdict::ALL)),
        ("request_replied", answers(&Verdict::ALL)),
        ("request_success", answers(&[Verdict::Hit, Verdict::Miss, Verdict::Mismatch])),
        ("request_error", answers(&[Verdict::Failure])),
        ("failover_all", counter(RouterCounter::Failovers)),
        ("asynclog_requests", spooled),
        ("asynclog_spool_success", spooled.saturating_sub(shared_router.spools.failures())),
        (REPLY_TIME, latency.total.as_micros() as u64),
        (REPLIES, latency.count),
    ];
    totals.extend(named.map(|(name, total)| (name.into(), total)));
    let faults = |fault| cores.iter().map(|core| core.faults(fault)).sum::<ServerRequests>();
    let results = RESULTS.map(|(name, fault)| (name, faults(fault)));
    let errors = ("error", results.iter().map(|&(_, total)| total).sum());
    for (name, total) in results.into_iter().chain([errors]) {
        totals.extend(normal_and_all(format!("result_{name}"), total));
    }
    totals
}

fn normal_and_all(name: String, requests: ServerRequests) -> [(String, u64); 2] {
    [(format!("{name}_all"), requests.all), (name, requests.normal)]
}

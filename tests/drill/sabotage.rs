//! The drill can fail: with any one safeguard off, it finds the promise that this kept.

use std::process::Command;
use std::{env, thread};

use crate::TURN;
use crate::faults::Fault;
use crate::harness::run_tool;
use crate::rounds::Drill;

const VARIABLE: &str = "LOOKASIDE_SABOTAGE";
const STALE: &str = "stale for good";
/// The rarest race, that of a copy, comes in about one round of three.
const MAX_ROUNDS: usize = 30;

/// The client reads the variable too, so the test starts itself again with it.
fn catches(safeguard: &str, faults: &[Fault], symptom: &str) {
    if env::var_os(VARIABLE).is_none() {
        let (_turn, mut test) = (TURN.lock(), Command::new(env::current_exe().unwrap()));
        test.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
        let report = run_tool(test.env(VARIABLE, safeguard));
        return println!("{}", report.lines().find(|line| line.contains(symptom)).unwrap());
    }
    let mut drill = Drill::new(0);
    let faults: Vec<_> = faults.iter().copied().map(Drill::throughout).collect();
    let mut violations = (1..=MAX_ROUNDS).flat_map(|round| {
        drill.round(&faults).into_iter().map(move |text| format!("in round {round}, {text}"))
    });
    println!("{}", violations.find(|text| text.contains(symptom)).expect("it goes unnoticed"));
}

#[test]
#[cfg_attr(not(feature = "testing"), ignore = "it needs --features testing")]
fn without_leases_a_slow_loader_leaves_a_stale_value() {
    catches("leases", &[], STALE);
}

#[test]
#[cfg_attr(not(feature = "testing"), ignore = "it needs --features testing")]
fn without_the_fence_a_slow_commit_leaves_a_stale_value() {
    catches("barrier", &[Fault::SlowCommits], STALE);
}

#[test]
#[cfg_attr(not(feature = "testing"), ignore = "it needs --features testing")]
fn without_its_spool_a_server_returns_with_stale_values() {
    catches("spool", &[Fault::Kill("cache-1.b.east")], STALE);
}

#[test]
#[cfg_attr(not(feature = "testing"), ignore = "it needs --features testing")]
fn without_hold_offs_a_slow_copy_leaves_a_stale_value() {
    catches("holdoffs", &[Fault::Slow("app.c.east", 40)], STALE);
}

#[test]
#[cfg_attr(not(feature = "testing"), ignore = "it needs --features testing")]
fn without_markers_a_writer_beside_a_late_replica_misses_its_write() {
    catches("markers", &[Fault::ReplicaLag("SQL_THREAD")], "its own write is lost");
}

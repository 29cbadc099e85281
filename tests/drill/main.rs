//! The fault drill: the whole deployment, as real processes, against `docs/consistency.md`.
//!
//! A seed fixes the faults and their times, though not how threads interleave. `scripts/drill` runs many.

#[path = "../harness/mod.rs"]
mod harness;

mod application;
mod audit;
mod faults;
mod network;
mod rounds;
mod rows;
mod sabotage;

use std::env;
use std::time::Duration;

use faults::Fault;
use parking_lot::Mutex;
use rounds::Drill;

const FAULTS_AT_ONCE: usize = 3;

/// One deployment is load enough for a small machine.
static TURN: Mutex<()> = Mutex::new(());

fn seed() -> u64 {
    env::var("SEED").map_or(0, |seed| seed.parse().expect("SEED is a number"))
}

#[test]
fn the_promises_hold_through_every_kind_of_fault() {
    let (seed, _turn) = (seed(), TURN.lock());
    let mut drill = Drill::new(seed);
    for faults in Fault::deck(&drill.site, &mut drill.random).chunks(FAULTS_AT_ONCE) {
        let faults: Vec<_> = faults.iter().map(|&fault| drill.plan(fault)).collect();
        let violations = drill.round(&faults);
        assert!(violations.is_empty(), "seed {seed}:\n{}", violations.join("\n"));
    }
    println!("seed {seed}: {}", drill.summary());
}

#[test]
fn the_promises_hold_while_servers_leave_and_return() {
    let (seed, _turn) = (seed(), TURN.lock());
    let mut drill = Drill::without_relays(seed);
    for other in [Fault::Takeover("router-2.a.east"), Fault::Kill("cache-2.a.east")] {
        let faults = [Fault::Membership, other].map(|fault| drill.plan(fault));
        let violations = drill.round_of(Duration::from_secs(10), &faults);
        assert!(violations.is_empty(), "seed {seed}:\n{}", violations.join("\n"));
    }
}

/// With no marker to go by, the west reads the master, where a commit shows later than on the replica.
#[test]
fn a_value_from_a_master_that_is_behind_its_replica_does_not_stay() {
    let _turn = TURN.lock();
    let faults = [Fault::Kill("markers.west"), Fault::SlowCommits].map(Drill::throughout);
    let mut drill = Drill::new(0);
    assert_eq!([(); 2].map(|()| drill.round(&faults)).concat(), [""; 0]);
}

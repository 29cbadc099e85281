//! One deployment under load, put through rounds of faults.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{mem, thread};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::runtime::{self, Runtime};
use tokio::task::JoinSet;

use crate::application::{self, Application, Record, Shift, TIMEOUT};
use crate::audit::{self, GUTTER_TTL};
use crate::faults::Fault;
use crate::harness::site::{FILE, Site};
use crate::network::Network;
use crate::rows;

/// Writers work this long. A fault may outlast them, and a hold-off.
const ROUND: Duration = Duration::from_secs(3);
const READERS: usize = 3;
/// Readers stay this long after the last fault, to meet what comes back.
const AFTERMATH: Duration = Duration::from_millis(500);

/// When it starts, and how long it lasts.
pub type Planned = (Fault, Duration, Duration);

pub struct Drill {
    pub site: Site,
    pub random: SmallRng,
    network: Arc<Network>,
    applications: Vec<Arc<Application>>,
    record: Arc<Record>,
    runtime: Runtime,
}

impl Drill {
    pub fn new(seed: u64) -> Self {
        Self::start(seed, true)
    }

    /// Every process reaches a host at the same address, and the network has no faults.
    pub fn without_relays(seed: u64) -> Self {
        Self::start(seed, false)
    }

    fn start(seed: u64, has_relays: bool) -> Self {
        let runtime = runtime::Builder::new_multi_thread().enable_all().build().unwrap();
        let (network, record) =
            (Arc::new(Network::new(runtime.handle().clone())), Arc::new(Record::new()));
        let text = FILE
            .replace(r#""app.follows" = ["follows:{member}"]"#, rows::TEMPLATES)
            .replace("10s", &format!("{GUTTER_TTL:?}"));
        let timeout_ms = TIMEOUT.as_millis();
        // A repeat would hide the failure of any other safeguard.
        let flags =
            format!("--server-timeout {timeout_ms} --probe-timeout-max 1000 --delete-again off");
        let relays = Arc::clone(&network);
        let site = Site::new(
            &text,
            &flags,
            Box::new(
                move |from, to, at| if has_relays { relays.entrance(from, to, at) } else { at },
            ),
        );
        site.databases[0].lock().sql(&rows::set_up());
        site.await_replica();
        site.start_all();
        let start = |entry| runtime.block_on(Application::new(&site, entry, Arc::clone(&record)));
        let applications = application::ALL.map(start).map(Arc::new).into();
        let random = SmallRng::seed_from_u64(seed);
        let mut drill = Self { site, random, network, applications, record, runtime };
        drill.work(ROUND / 3, &[]);
        drill
    }

    pub fn plan(&mut self, fault: Fault) -> Planned {
        let [start, time] = [0..1500, 300..3500].map(|range| self.random.random_range(range));
        (fault, Duration::from_millis(start), Duration::from_millis(time))
    }

    pub fn throughout(fault: Fault) -> Planned {
        (fault, Duration::ZERO, ROUND)
    }

    /// Returns the promises that were broken.
    pub fn round(&mut self, faults: &[Planned]) -> Vec<String> {
        self.round_of(ROUND, faults)
    }

    pub fn round_of(&mut self, length: Duration, faults: &[Planned]) -> Vec<String> {
        println!("{faults:?}");
        self.work(length, faults);
        let mut violations = mem::take(&mut *self.record.violations.lock());
        match audit::run(&self.site) {
            Ok(cached) => assert!(cached > 0, "there was nothing to compare"),
            Err(wrong) => violations.extend(wrong),
        }
        violations
    }

    pub fn summary(&self) -> String {
        let (reads, own) = (&self.record.reads, &self.record.own_writes_checked);
        assert!(own.load(SeqCst) > 0, "no write was read back");
        format!("{} writes, {reads:?} reads, {own:?} of own writes", self.record.writes())
    }

    fn work(&mut self, length: Duration, faults: &[Planned]) {
        let shift = Arc::new(Shift { began: Instant::now(), length, is_over: false.into() });
        let (mut writers, mut readers, _context) =
            (JoinSet::new(), JoinSet::new(), self.runtime.enter());
        for application in &self.applications {
            let mut parts = || (Arc::clone(application), Arc::clone(&shift), self.random.fork());
            let (own, own_shift, random) = parts();
            writers.spawn(own.keep_writing(own_shift, random));
            for (own, own_shift, random) in std::iter::repeat_with(parts).take(READERS) {
                readers.spawn(own.keep_reading(own_shift, random));
            }
        }
        let (site, network) = (&self.site, &self.network);
        thread::scope(|scope| {
            for &(fault, start, time) in faults {
                scope.spawn(move || {
                    thread::sleep(start);
                    fault.inflict(site, network, time);
                    thread::sleep(AFTERMATH);
                });
            }
        });
        self.runtime.block_on(writers.join_all());
        shift.is_over.store(true, SeqCst);
        self.runtime.block_on(readers.join_all());
    }
}

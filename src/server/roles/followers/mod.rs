//! `--max-lag` in a router that follows no database. It polls the listed routers of its region, and
//! makes the templates' keys miss while none of them has delivered recent deletes to its cluster.

mod poll;
mod state;

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::router::RouterRole;
use crate::base::latest::Latest;
use crate::base::time::uptime;
use crate::invalidation::Coverage;
use crate::topology::{Address, Topology};
use state::{Answer, Followers};

/// How often the lag is compared with its limit, and how often routers are polled while keys miss.
const TICK: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// So that a follower that is up to date never seems too far behind.
const POLLS_IN_MAX_LAG: u32 = 4;
/// How long a start waits for the first answers before it says that it serves.
const START_TIMEOUT: Duration = Duration::from_secs(2);
const START_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Tells the cores which of the file's keys are guarded, and which must miss.
pub struct FollowerWatch {
    pub coverage: Latest<Coverage>,
    /// `None` if nobody is polled.
    max_lag: Option<Duration>,
    followers: Mutex<Followers>,
}

impl FollowerWatch {
    pub fn new(max_lag: Option<Duration>) -> Self {
        Self {
            coverage: Latest::default(),
            max_lag,
            followers: Mutex::new(Followers::new(max_lag)),
        }
    }

    pub fn note_topology(&self, topology: &Topology) {
        self.change(|followers| followers.note_topology(topology));
    }

    /// Waits a short while for the listed routers, so that the first clients seldom find that keys
    /// miss.
    pub fn await_first_answers(&self) {
        let began = Instant::now();
        while self.followers.lock().awaits_first_answers() && began.elapsed() < START_TIMEOUT {
            thread::sleep(START_POLL_INTERVAL);
        }
    }

    /// Keeps one task for each listed router, so that a silent one delays no other.
    pub async fn run(&'static self, router: &'static RouterRole) {
        let Some(max_lag) = self.max_lag else { return };
        let (mut tasks, most) =
            (HashMap::<Address, JoinHandle<()>>::new(), max_lag / POLLS_IN_MAX_LAG);
        loop {
            let has_following_server = router.shared_router.snapshot().has_following_server();
            self.change(|followers| followers.has_following_server = has_following_server);
            let listed = self.followers.lock().listed();
            tasks.extract_if(|address, _| !listed.contains(address)).for_each(|(_, it)| it.abort());
            let tick = if listed.is_empty() { POLL_INTERVAL } else { TICK };
            for address in listed {
                let spawn =
                    |it: &Address| tokio::spawn(self.keep_polling(router, it.clone(), most));
                tasks.entry(address).or_insert_with_key(spawn);
            }
            sleep(tick.min(most)).await;
        }
    }

    async fn keep_polling(&self, router: &'static RouterRole, address: Address, most: Duration) {
        let mut connection = None;
        loop {
            let asked_at = uptime();
            let answer = match poll::ask(router, &address, &mut connection).await {
                Ok(Some(report)) => Answer::Follows { report, asked_at },
                Ok(None) => Answer::DoesNotFollow,
                Err(error) => Answer::Failed(error.to_string()),
            };
            self.change(|followers| followers.note_answer(&address, answer));
            let interval = if self.followers.lock().is_behind() { TICK } else { POLL_INTERVAL };
            sleep(interval.min(most)).await;
        }
    }

    /// The lock is held throughout, so that an older coverage never replaces a newer one.
    fn change(&self, change: impl FnOnce(&mut Followers)) {
        let mut followers = self.followers.lock();
        change(&mut followers);
        if let Some(coverage) = followers.next_coverage(uptime()) {
            self.coverage.publish(coverage);
        }
    }
}

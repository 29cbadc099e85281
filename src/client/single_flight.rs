//! Singleflight: callers in one process that miss the same key share one load.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// As long as a lease lasts. A loader that hangs, or waits for its own key, holds up others no
/// longer than this.
const LIFETIME: Duration = Duration::from_secs(10);

/// The loads that are under way, by key.
#[derive(Default)]
pub struct SingleFlight(Mutex<State>);

#[derive(Default)]
struct State {
    /// How many loads have begun. Each has its count as its number.
    begun: u64,
    by_key: HashMap<Box<str>, SharedLoad>,
}

/// A waiter's handle on another caller's load.
#[derive(Clone)]
pub struct SharedLoad {
    number: u64,
    expires: Instant,
    value: watch::Receiver<Option<Vec<u8>>>,
}

/// The handle of the caller that loads. Dropping it ends the load, and wakes its waiters.
pub struct Leader<'a> {
    single_flight: &'a SingleFlight,
    key: &'a str,
    number: u64,
    value: watch::Sender<Option<Vec<u8>>>,
}

impl SingleFlight {
    pub fn begun(&self) -> u64 {
        self.0.lock().begun
    }

    pub fn find(&self, key: &str) -> Option<SharedLoad> {
        self.0.lock().find(key)
    }

    /// Begins a load for a caller that has a lease. Any load under way was begun for an older
    /// lease, and is replaced.
    pub fn lead<'a>(&'a self, key: &'a str) -> Leader<'a> {
        self.begin(&mut self.0.lock(), key)
    }

    pub fn lead_or_find<'a>(&'a self, key: &'a str) -> Result<Leader<'a>, SharedLoad> {
        let mut state = self.0.lock();
        state.find(key).map_or_else(|| Ok(self.begin(&mut state, key)), Err)
    }

    fn begin<'a>(&'a self, state: &mut State, key: &'a str) -> Leader<'a> {
        state.begun += 1;
        let ((sender, receiver), number) = (watch::channel(None), state.begun);
        state.by_key.insert(
            key.into(),
            SharedLoad { number, expires: Instant::now() + LIFETIME, value: receiver },
        );
        Leader { single_flight: self, key, number, value: sender }
    }
}

impl State {
    fn find(&self, key: &str) -> Option<SharedLoad> {
        self.by_key.get(key).filter(|shared_load| Instant::now() < shared_load.expires).cloned()
    }
}

impl SharedLoad {
    /// Waits for the load, and gives its value if it came after the first `begun` loads. A load
    /// that began before the caller did may have missed the caller's own write.
    pub async fn value_if_after(mut self, begun: u64) -> Option<Vec<u8>> {
        let value =
            timeout_at(self.expires, self.value.wait_for(Option::is_some)).await.ok()?.ok()?;
        value.clone().filter(|_| self.number > begun)
    }
}

impl Leader<'_> {
    pub fn share(self, value: &[u8]) {
        self.withdraw();
        if !self.value.is_closed() {
            self.value.send_replace(Some(value.into()));
        }
    }

    fn withdraw(&self) {
        let by_key = &mut self.single_flight.0.lock().by_key;
        if by_key.get(self.key).is_some_and(|shared_load| shared_load.number == self.number) {
            by_key.remove(self.key);
        }
    }
}

impl Drop for Leader<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

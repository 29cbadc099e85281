//! The loads that are under way in this process, so that callers can share them.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// As for a lease. A loader that hangs, or waits for its own key, holds up others no longer.
const LIFETIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Flights(Mutex<State>);

#[derive(Default)]
struct State {
    begun: u64,
    by_key: HashMap<Box<str>, Flight>,
}

#[derive(Clone)]
pub struct Flight {
    number: u64,
    expires: Instant,
    value: watch::Receiver<Option<Vec<u8>>>,
}

/// Of the caller that loads. Dropping it ends the flight.
pub struct Lead<'a> {
    flights: &'a Flights,
    key: &'a str,
    number: u64,
    value: watch::Sender<Option<Vec<u8>>>,
}

impl Flights {
    pub fn begun(&self) -> u64 {
        self.0.lock().begun
    }

    pub fn find(&self, key: &str) -> Option<Flight> {
        self.0.lock().find(key)
    }

    /// With a lease, whatever is under way was begun for an older one.
    pub fn lead<'a>(&'a self, key: &'a str) -> Lead<'a> {
        self.begin(&mut self.0.lock(), key)
    }

    pub fn lead_or_find<'a>(&'a self, key: &'a str) -> Result<Lead<'a>, Flight> {
        let mut state = self.0.lock();
        state.find(key).map_or_else(|| Ok(self.begin(&mut state, key)), Err)
    }

    fn begin<'a>(&'a self, state: &mut State, key: &'a str) -> Lead<'a> {
        state.begun += 1;
        let ((sender, receiver), number) = (watch::channel(None), state.begun);
        state.by_key.insert(
            key.into(),
            Flight { number, expires: Instant::now() + LIFETIME, value: receiver },
        );
        Lead { flights: self, key, number, value: sender }
    }
}

impl State {
    fn find(&self, key: &str) -> Option<Flight> {
        self.by_key.get(key).filter(|flight| Instant::now() < flight.expires).cloned()
    }
}

impl Flight {
    /// Waits for its end. One that began before the caller did may have missed the caller's own write.
    pub async fn value_if_after(mut self, begun: u64) -> Option<Vec<u8>> {
        let value =
            timeout_at(self.expires, self.value.wait_for(Option::is_some)).await.ok()?.ok()?;
        value.clone().filter(|_| self.number > begun)
    }
}

impl Lead<'_> {
    pub fn share(self, value: &[u8]) {
        self.withdraw();
        if !self.value.is_closed() {
            self.value.send_replace(Some(value.into()));
        }
    }

    fn withdraw(&self) {
        let by_key = &mut self.flights.0.lock().by_key;
        if by_key.get(self.key).is_some_and(|flight| flight.number == self.number) {
            by_key.remove(self.key);
        }
    }
}

impl Drop for Lead<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

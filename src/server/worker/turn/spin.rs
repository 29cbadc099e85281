//! Decides when a core with nothing to do looks for mail a little longer before it sleeps.
//!
//! Waking a core costs its sender a system call, and takes longer than the write that it is woken for.
//! So a core that has just sent or answered a batch stays awake, for as long as that pays. It yields
//! its CPU between two looks. Where cores share CPUs, the owner can then answer many senders at once.

use std::time::{Duration, Instant};

/// A little more than a client's round trip on loopback.
const SPIN_TIME: Duration = Duration::from_micros(60);
/// A spin with fewer looks has spent its time on other threads, and has cost little.
const COSTLY_LOOKS: u32 = 8;
/// After costly spins that found nothing, up to this many chances pass unused.
const MAX_SKIPS: u32 = 256;
/// A yield can give a busy program a whole time slice, which a sleep would have cut short. After one
/// that long, the core does not spin for `PAUSE_FACTOR` times as long.
const MAX_YIELD: Duration = Duration::from_micros(700);
/// Another core on the same CPU may use a whole slice too, and that is what the yield is for.
const MAX_YIELD_PER_SIBLING: Duration = Duration::from_millis(3);
const PAUSE_FACTOR: u32 = 100;
/// While answers come from flash, mail is too slow to spin for.
const DISK_PAUSE: Duration = Duration::from_millis(2);

/// One core's spin, and how well the earlier ones have paid.
pub struct Spin {
    max_yield: Duration,
    state: State,
    skips: u32,
    backoff: u32,
    paused_until: Instant,
}

#[derive(Clone, Copy)]
enum State {
    Off,
    /// It begins once the core has nothing else to do.
    Due,
    Looking {
        until: Instant,
        looks: u32,
    },
}

impl Spin {
    /// `siblings` is how many other cores share this one's CPU.
    pub fn new(siblings: usize, now: Instant) -> Self {
        let max_yield = MAX_YIELD + MAX_YIELD_PER_SIBLING * siblings as u32;
        Self { max_yield, state: State::Off, skips: 0, backoff: 0, paused_until: now }
    }

    /// The core has had a batch, and may get another.
    #[inline]
    pub fn note_mail(&mut self) {
        if let State::Looking { .. } = self.state {
            (self.state, self.backoff) = (State::Off, self.backoff / 2);
        }
        self.expect_mail();
    }

    /// The core has posted a batch.
    #[inline]
    pub fn expect_mail(&mut self) {
        if let State::Off = self.state {
            self.state = State::Due;
        }
    }

    pub fn note_disk(&mut self, now: Instant) {
        (self.state, self.paused_until) = (State::Off, self.paused_until.max(now + DISK_PAUSE));
    }

    /// Whether to yield and look again, in place of a sleep.
    #[inline]
    pub fn goes_on(&mut self, now: Instant) -> bool {
        self.state = match self.state {
            State::Off => return false,
            State::Due if self.skips > 0 || now < self.paused_until => {
                self.skips = self.skips.saturating_sub(1);
                State::Off
            }
            State::Due => State::Looking { until: now + SPIN_TIME, looks: 1 },
            State::Looking { until, looks } if now < until => {
                State::Looking { until, looks: looks.saturating_add(1) }
            }
            State::Looking { looks, .. } => {
                if looks >= COSTLY_LOOKS {
                    self.backoff = (2 * self.backoff + 1).min(MAX_SKIPS);
                    self.skips = self.backoff;
                }
                State::Off
            }
        };
        matches!(self.state, State::Looking { .. })
    }

    pub fn note_yield(&mut self, before: Instant, after: Instant) {
        if after - before > self.max_yield {
            (self.state, self.paused_until) = (State::Off, after + PAUSE_FACTOR * (after - before));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOOK: Duration = Duration::from_micros(1);

    /// The share of the time that is spent spinning, if mail comes at this interval.
    fn spinning_share(spin: &mut Spin, now: &mut Instant, interval: Duration) -> f64 {
        let mut spun = Duration::ZERO;
        for _ in 0..2000 {
            let next = *now + interval;
            spin.note_mail();
            while *now < next && spin.goes_on(*now) {
                (*now, spun) = (*now + LOOK, spun + LOOK);
            }
            *now = next;
        }
        spun.div_duration_f64(2000 * interval)
    }

    #[test]
    fn a_core_spins_only_while_mail_comes_often() {
        let now = &mut Instant::now();
        let spin = &mut Spin::new(0, *now);
        let shares = [20, 200, 20].map(|us| spinning_share(spin, now, us * LOOK));
        assert!(shares[0] > 0.99 && shares[1] < 0.005 && shares[2] > 0.8, "{shares:?}");
    }

    #[test]
    fn a_core_stops_yielding_to_a_program_that_keeps_the_cpu() {
        let now = &mut Instant::now();
        let spin = &mut Spin::new(0, *now);
        spin.note_yield(*now, *now + Duration::from_millis(3));
        assert_eq!(spinning_share(spin, now, 20 * LOOK), 0.0);
        *now += Duration::from_secs(1);
        assert!(spinning_share(spin, now, 20 * LOOK) > 0.99);
    }
}

//! Decides when a core with nothing to do looks for mail a little longer before it sleeps.
//!
//! Waking a core costs its sender a system call, and takes longer than the write that it is woken for.
//! So a core that has just sent or answered a batch stays awake, for as long as that pays.

use std::time::{Duration, Instant};

/// After spins that found nothing, up to this many chances pass unused.
const MAX_BACKOFF: u32 = 256;

/// One core's spin, and its record.
#[derive(Default)]
pub struct Spin {
    until: Option<Instant>,
    /// Whether the core has had nothing else to do since the spin began.
    has_idled: bool,
    skips: u32,
    backoff: u32,
}

pub static KNOBS: std::sync::LazyLock<[u64; 4]> = std::sync::LazyLock::new(|| {
    ["LK_A", "LK_B", "LK_Y", "LK_X"].map(|name| std::env::var(name).map_or(0, |it| it.parse().unwrap()))
});

impl Spin {
    /// Ends a turn in which the core has had mail, or awaits some.
    #[inline]
    pub fn expect_mail(&mut self, has_had_mail: bool, awaits: bool, now: Instant) {
        if has_had_mail && self.until.take().is_some() && self.has_idled {
            self.backoff /= 2;
        }
        if self.until.is_none() {
            match self.skips.checked_sub(1) {
                Some(skips) => self.skips = skips,
                None => {
                    let time = Duration::from_micros(KNOBS[usize::from(!awaits)]);
                    (self.until, self.has_idled) = ((!time.is_zero()).then(|| now + time), false)
                }
            }
        }
    }

    /// Asked in place of each sleep.
    #[inline]
    pub fn goes_on(&mut self, now: Instant) -> bool {
        if self.until.take_if(|until| *until <= now).is_some() && self.has_idled && KNOBS[3] == 0 {
            self.backoff = (2 * self.backoff + 1).min(MAX_BACKOFF);
            self.skips = self.backoff;
        }
        self.has_idled = true;
        self.until.is_some()
    }
}

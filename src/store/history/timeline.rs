//! From an item's sequence number to the time of its write, which the item does not hold.

use crate::base::time::UnixTime;

/// Thinning leaves about 1,500 at most, however long the process runs.
const MAX_SPANS: usize = 2048;
/// Spans are joined while they stay shorter than this fraction of their age.
const AGE_DIVISOR: u32 = 32;

/// The times between which an item was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteTime {
    /// `None` for an item of an earlier process.
    pub from: Option<UnixTime>,
    /// `None` if this process has written nothing since.
    pub until: Option<UnixTime>,
}

/// The writes from one sequence number up to the next span's.
struct Span {
    first_sequence: u64,
    from: UnixTime,
    until: UnixTime,
}

/// A span for each second in which a shard was written, and longer ones for the distant past.
#[derive(Default)]
pub struct Timeline {
    spans: Vec<Span>,
    last_second: u32,
}

impl Timeline {
    #[inline]
    pub fn note_write(&mut self, sequence: u64, now: UnixTime) {
        if now.0 != self.last_second {
            self.begin_span(sequence, now);
        }
    }

    pub fn time_of(&self, sequence: u64) -> WriteTime {
        let later = self.spans.partition_point(|span| span.first_sequence <= sequence);
        match later.checked_sub(1).map(|index| &self.spans[index]) {
            Some(span) => WriteTime { from: Some(span.from), until: Some(span.until) },
            None => WriteTime { from: None, until: self.spans.first().map(|span| span.from) },
        }
    }

    #[cold]
    fn begin_span(&mut self, first_sequence: u64, now: UnixTime) {
        if self.spans.len() >= MAX_SPANS {
            self.spans.dedup_by(|later, earlier| {
                let length = later.until.0.saturating_sub(earlier.from.0);
                let joins = length <= now.0.saturating_sub(later.until.0) / AGE_DIVISOR;
                if joins {
                    earlier.until = later.until;
                }
                joins
            });
        }
        self.last_second = now.0;
        self.spans.push(Span { first_sequence, from: now, until: now });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_time_is_exact_at_first_and_later_within_a_small_part_of_its_age() {
        let (mut timeline, end) = (Timeline::default(), 200_000);
        (1..=end).for_each(|second| timeline.note_write(10 * u64::from(second), UnixTime(second)));
        assert!(timeline.spans.len() <= MAX_SPANS);
        for second in (1..=end).rev().step_by(13) {
            let WriteTime { from, until } = timeline.time_of(10 * u64::from(second) + 9);
            let (from, until) = (from.unwrap().0, until.unwrap().0);
            assert!((from..=until).contains(&second));
            assert!(until - from <= (end - second) / AGE_DIVISOR, "{second}: {from} to {until}");
        }
        assert_eq!(timeline.time_of(9), WriteTime { from: None, until: Some(UnixTime(1)) });
    }
}

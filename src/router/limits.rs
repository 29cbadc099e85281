//! Times and sizes on which several parts of the router must agree.

use std::time::Duration;

/// How often each process polls the servers for signs of a move.
pub const MOVE_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A mover's question that nobody deletes for this long has every router's consent.
pub const CONSENT_TIME: Duration = Duration::from_secs(2);
/// After this long, every other process has polled the servers, and seen what has happened there.
pub const NOTICE_TIME: Duration = MOVE_POLL_INTERVAL.saturating_add(Duration::from_millis(100));
/// A stage that waits for other routers says so after this long, and again as often.
pub const REMINDER_INTERVAL: Duration = Duration::from_secs(30);
/// How long a delete during a warm-up refuses copies from the warm side.
pub const HOLD_OFF_SECONDS: u32 = 2;
/// The capacity that a buffer keeps after a burst.
pub const LASTING_BUFFER_BYTES: usize = 8 << 10;

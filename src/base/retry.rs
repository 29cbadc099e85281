//! Waits for what a process that has just ended still holds.

use std::time::Duration;
use std::{io, thread};

const RETRIES: usize = 100;
const BACKOFF: Duration = Duration::from_millis(10);

/// Tries for a second while the error is `AddrInUse`. The kernel takes a dead process's rings down
/// in the background, and until then they hold its sockets, its mappings and so its file locks.
pub fn retry_while_in_use<T>(mut take: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..RETRIES {
        match take() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => thread::sleep(BACKOFF),
            result => return result,
        }
    }
    take()
}

//! Touches memory just ahead of a growing cache, on a thread that runs only
//! when a CPU is idle. The kernel clears a huge page in one go, and may first
//! have to compact memory for it, which would stall a core for milliseconds.

use std::time::Duration;
use std::{io, thread};

use crate::io::run_only_when_idle;
use crate::store::Store;

const POLL_WHILE_GROWING: Duration = Duration::from_millis(10);
const POLL_AT_REST: Duration = Duration::from_millis(250);

/// All of a file is resident already, but this process has yet to map it.
pub fn spawn_for_file(store: &'static Store) -> io::Result<()> {
    thread::Builder::new().name("prefault".into()).spawn(|| store.map_ahead()).map(drop)
}

/// The thread ends once all of the mapping is resident.
pub fn spawn(store: &'static Store) -> io::Result<()> {
    let run = move || {
        run_only_when_idle();
        let (mut done_bytes, mut pause) = (0, POLL_AT_REST);
        while let Some(bytes) = store.prefault(done_bytes) {
            pause =
                if bytes > done_bytes { POLL_WHILE_GROWING } else { POLL_AT_REST.min(pause * 2) };
            done_bytes = bytes;
            thread::sleep(pause);
        }
    };
    thread::Builder::new().name("prefault".into()).spawn(run).map(drop)
}

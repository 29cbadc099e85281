//! Starts the pipeline's threads. Without one of them the cache would go on serving stale values,
//! so the process exits if one dies.

use std::panic::{self, AssertUnwindSafe};
use std::{process, thread};

use crate::base::sabotage;

/// `EX_SOFTWARE`, as for a core.
const EXIT_THREAD_DIED: i32 = 70;

pub fn spawn(name: &'static str, work: impl FnOnce() + Send + 'static) {
    let guarded = move || {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            assert!(!sabotage::is_listed(name), "LOOKASIDE_SABOTAGE names this thread");
            work();
        }));
        outcome.unwrap_or_else(|_| exit(name, "has died"));
    };
    if let Err(error) = thread::Builder::new().name(name.into()).spawn(guarded) {
        exit(name, &format!("cannot start: {error}"));
    }
}

fn exit(name: &str, cause: &str) {
    tracing::error!("stopping, because the pipeline's {name} thread {cause}");
    process::exit(EXIT_THREAD_DIED);
}

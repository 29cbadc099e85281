//! `--metrics`: Prometheus's text, health and readiness over HTTP, from a thread that is no core.

mod catalogue;
mod exposition;
mod http;
mod probes;

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use socket2::Socket;

use super::shared::Shared;
use crate::base::histogram::Histogram;
use crate::base::time::Moment;
use http::Status;

/// What a core shows of itself.
#[derive(Default)]
pub struct Vitals {
    /// From its waking with a client's input to the end of that turn.
    pub turns: Histogram,
    last_beat: AtomicU64,
    cpu_microseconds: AtomicU64,
}

impl Vitals {
    /// On the core's own thread.
    pub fn beat(&self, now: Moment) {
        let cpu_time = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
        self.cpu_microseconds.store(cpu_time.unwrap_or_default().as_micros() as u64, Relaxed);
        self.last_beat.store(now.0, Relaxed);
    }
}

pub fn serve(listener: &Socket, shared: &'static Shared) -> io::Result<()> {
    // A core that has yet to take its first turn is not stuck.
    for core in shared.cores.iter() {
        core.vitals.last_beat.fetch_max(shared.clock.now().0, Relaxed);
    }
    http::spawn(listener.try_clone()?, move |path| {
        let probe = match path {
            "/metrics" => return (Status::Ok, exposition::text(shared)),
            "/health" => probes::health,
            "/ready" => probes::readiness,
            "/ready/pipeline" => probes::pipeline_readiness,
            _ => return (Status::NotFound, "try /metrics, /health or /ready\n".into()),
        };
        match probe(shared) {
            Ok(()) => (Status::Ok, "ok\n".into()),
            Err(cause) => (Status::Unavailable, format!("{cause}\n")),
        }
    })
}

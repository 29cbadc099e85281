//! `--metrics`: Prometheus's text, health and readiness over HTTP, from a thread that is no core.

mod exposition;
mod http;
mod probes;

use std::io;

use socket2::Socket;

use super::stats::StatSources;
use http::HttpStatus;

pub fn serve(listener: &Socket, sources: &'static StatSources) -> io::Result<()> {
    let since = sources.clock.now();
    http::spawn(listener.try_clone()?, move |path| {
        let verdict = match path {
            "/metrics" => return (HttpStatus::Ok, exposition::text(sources)),
            "/health" => probes::health(sources, since),
            "/ready" => probes::health(sources, since).and_then(|()| probes::readiness(sources)),
            "/ready/pipeline" => probes::pipeline_readiness(sources.pipeline),
            _ => return (HttpStatus::NotFound, "try /metrics, /health or /ready\n".into()),
        };
        match verdict {
            Ok(()) => (HttpStatus::Ok, "ok\n".into()),
            Err(cause) => (HttpStatus::Unavailable, format!("{cause}\n")),
        }
    })
}

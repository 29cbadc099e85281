//! Log lines on standard error, at a verbosity that a client can change.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{fmt, io};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

const MAX_VERBOSITY: u32 = 2;

static VERBOSITY: AtomicU32 = AtomicU32::new(0);

pub fn start(initial_verbosity: u32) {
    set_verbosity(initial_verbosity);
    let filter = dynamic_filter_fn(|metadata, _| {
        let most = [Level::INFO, Level::DEBUG, Level::TRACE][verbosity() as usize];
        metadata.target().starts_with("lookaside") && *metadata.level() <= most
    });
    // Reporting a closed standard error on standard error would panic.
    let lines = tracing_subscriber::fmt::layer()
        .log_internal_errors(false)
        .event_format(Plain)
        .with_writer(io::stderr);
    tracing_subscriber::registry().with(lines.with_filter(filter)).init();
}

pub fn verbosity() -> u32 {
    VERBOSITY.load(Relaxed)
}

pub fn set_verbosity(level: u32) {
    VERBOSITY.store(level.min(MAX_VERBOSITY), Relaxed);
}

/// No time stamp: the journal or the container runtime adds one.
struct Plain;

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<S, N>,
        mut writer: Writer,
        event: &Event,
    ) -> fmt::Result {
        writer.write_str(match *event.metadata().level() {
            Level::ERROR => "lookaside: error: ",
            Level::WARN => "lookaside: warning: ",
            _ => "lookaside: ",
        })?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

//! Log lines on standard error, at a verbosity that a client can change.

use std::collections::HashMap;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, io, mem, thread};

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::server::config::LogFormat;

const MAX_VERBOSITY: u32 = 2;
/// Each place in the code may write this many lines in a period.
const LINES_IN_A_PERIOD: u64 = 20;
const PERIOD: Duration = Duration::from_secs(10);

/// While standard error is blocked, this many lines wait, and later ones are dropped.
const MAX_QUEUED_LINES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(200);

static VERBOSITY: AtomicU32 = AtomicU32::new(0);
/// Once it is set, a thread of its own writes the lines.
static QUEUE: OnceLock<SyncSender<Queued>> = OnceLock::new();

enum Queued {
    Line(Vec<u8>),
    /// It is dropped once the lines before it are written.
    Flush(SyncSender<()>),
}

/// Where the lines go. An error is flushed, since it may be the last word of the process.
#[derive(Clone, Copy)]
struct Output {
    flushes: bool,
}

struct Lines {
    format: LogFormat,
    allowances: Mutex<HashMap<Identifier, Allowance>>,
}

struct Allowance {
    since: Instant,
    lines: u64,
}

pub fn start(initial_verbosity: u32, format: LogFormat) {
    set_verbosity(initial_verbosity);
    let filter = dynamic_filter_fn(|metadata, _| {
        let most = [Level::INFO, Level::DEBUG, Level::TRACE][verbosity() as usize];
        metadata.target().starts_with("lookaside") && *metadata.level() <= most
    });
    // Reporting a closed standard error on standard error would panic.
    let lines = tracing_subscriber::fmt::layer()
        .log_internal_errors(false)
        .event_format(Lines { format, allowances: Mutex::default() })
        .with_writer(Output { flushes: false });
    tracing_subscriber::registry().with(lines.with_filter(filter)).init();
}

/// From now on, no thread waits for standard error.
pub fn write_in_background() -> io::Result<()> {
    let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED_LINES);
    thread::Builder::new().name("log".into()).spawn(move || {
        for queued in receiver {
            match queued {
                Queued::Line(line) => drop(io::stderr().write_all(&line)),
                Queued::Flush(waiter) => drop(waiter),
            }
        }
    })?;
    QUEUE.get_or_init(|| sender);
    Ok(())
}

/// Waits a short while for the queued lines. Call this before an exit.
pub fn flush() {
    let (sender, written) = mpsc::sync_channel(0);
    if QUEUE.get().is_some_and(|queue| queue.try_send(Queued::Flush(sender)).is_ok()) {
        let _ = written.recv_timeout(FLUSH_TIMEOUT);
    }
}

impl Write for Output {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match QUEUE.get() {
            Some(queue) => drop(queue.try_send(Queued::Line(line.into()))),
            None => io::stderr().write_all(line)?,
        }
        if self.flushes {
            flush();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl MakeWriter<'_> for Output {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        *self
    }

    fn make_writer_for(&self, metadata: &Metadata) -> Self {
        Self { flushes: *metadata.level() == Level::ERROR }
    }
}

pub fn verbosity() -> u32 {
    VERBOSITY.load(Relaxed)
}

pub fn set_verbosity(level: u32) {
    VERBOSITY.store(level.min(MAX_VERBOSITY), Relaxed);
}

impl Allowance {
    /// Returns what to add to the line, or `None` to leave it out.
    fn take(&mut self, now: Instant) -> Option<String> {
        let mut left_out = 0;
        if now - self.since >= PERIOD {
            let over = mem::replace(self, Self { since: now, lines: 0 });
            left_out = over.lines.saturating_sub(LINES_IN_A_PERIOD);
        }
        self.lines += 1;
        match self.lines {
            _ if left_out > 0 => Some(format!(" ({left_out} like this were left out)")),
            ..LINES_IN_A_PERIOD => Some(String::new()),
            LINES_IN_A_PERIOD => {
                Some(format!(" (more like this are left out for up to {PERIOD:?})"))
            }
            _ => None,
        }
    }
}

impl<S, N> FormatEvent<S, N> for Lines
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
        let (level, now) = (*event.metadata().level(), Instant::now());
        // Whoever asks for every connection gets them.
        let remark = if level == Level::TRACE {
            Some(String::new())
        } else {
            let mut allowances = self.allowances.lock();
            let allowance = allowances.entry(event.metadata().callsite());
            allowance.or_insert(Allowance { since: now, lines: 0 }).take(now)
        };
        let Some(remark) = remark else { return Ok(()) };
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        message.push_str(&remark);
        match (self.format, level) {
            (LogFormat::Text, Level::ERROR) => writeln!(writer, "lookaside: error: {message}"),
            (LogFormat::Text, Level::WARN) => writeln!(writer, "lookaside: warning: {message}"),
            (LogFormat::Text, _) => writeln!(writer, "lookaside: {message}"),
            (LogFormat::Json, _) => {
                let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
                let level = level.as_str().to_ascii_lowercase();
                let line = serde_json::json!({ "time": time, "level": level, "message": message });
                writeln!(writer, "{line}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_of_a_period_counts_those_that_were_left_out() {
        let since = Instant::now();
        let mut allowance = Allowance { since, lines: 0 };
        assert_eq!((0..50).filter_map(|_| allowance.take(since)).count(), 20);
        assert_eq!(allowance.take(since + PERIOD).unwrap(), " (30 like this were left out)");
        assert_eq!(allowance.take(since + PERIOD).unwrap(), "");
    }
}

//! Progress bars. They show only on a terminal.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const REDRAW: Duration = Duration::from_millis(200);

pub fn bar(message: &str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}% {msg}")
        .expect("the template is valid");
    ProgressBar::new(length)
        .with_style(style)
        .with_message(message.to_owned())
        .with_finish(ProgressFinish::AndClear)
}

/// Shows the time passing while `work` runs.
pub fn timed<T>(message: &str, expected: Duration, work: impl FnOnce() -> T) -> T {
    let bar = bar(message, expected.as_millis() as u64);
    let (working, finished) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while finished.recv_timeout(REDRAW) == Err(RecvTimeoutError::Timeout) {
                bar.set_position(bar.elapsed().as_millis() as u64);
            }
        });
        let _working = working;
        work()
    })
}

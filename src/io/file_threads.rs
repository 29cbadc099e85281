//! Reads and writes of files for the epoll driver. epoll cannot wait for a file, so threads do.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::{io, thread};

use crossbeam::channel::{self, Receiver, Sender};

use super::driver::Event;
use super::waker::Waker;
use crate::base::transfer::{Direction, Transfer};

const MAX_THREADS: usize = 16;
const STACK_BYTES: usize = 128 << 10;

type Job = (&'static File, Transfer);
type Outcome = (Transfer, io::Result<()>);

/// One core's threads, which it starts as it needs them. They end when this is dropped.
pub struct FileThreads {
    jobs: (Sender<Job>, Receiver<Job>),
    outcomes: (Sender<Outcome>, Receiver<Outcome>),
    waker: Waker,
    threads: usize,
    under_way: usize,
}

impl FileThreads {
    pub fn new(waker: Waker) -> Self {
        let (jobs, outcomes) = (channel::unbounded(), channel::unbounded());
        Self { jobs, outcomes, waker, threads: 0, under_way: 0 }
    }

    pub fn start(&mut self, file: &'static File, transfer: Transfer) {
        self.under_way += 1;
        if self.threads < self.under_way.min(MAX_THREADS) {
            match self.spawn() {
                Ok(()) => self.threads += 1,
                Err(error) if self.threads == 0 => {
                    return report((transfer, Err(error)), &self.outcomes.0, &self.waker);
                }
                Err(_) => {}
            }
        }
        let _ = self.jobs.0.send((file, transfer));
    }

    pub fn drain(&mut self, on_event: &mut dyn FnMut(Event)) {
        while self.under_way > 0
            && let Ok((transfer, outcome)) = self.outcomes.1.try_recv()
        {
            self.under_way -= 1;
            on_event(Event::Transferred { transfer, outcome });
        }
    }

    fn spawn(&self) -> io::Result<()> {
        let (jobs, outcomes, waker) =
            (self.jobs.1.clone(), self.outcomes.0.clone(), self.waker.clone());
        let work = move || {
            for (file, mut transfer) in jobs {
                let outcome = perform(file, &mut transfer);
                report((transfer, outcome), &outcomes, &waker);
            }
        };
        thread::Builder::new().name("flash".into()).stack_size(STACK_BYTES).spawn(work).map(drop)
    }
}

/// Blocks.
pub(super) fn perform(file: &File, transfer: &mut Transfer) -> io::Result<()> {
    match transfer.direction {
        Direction::Read => file.read_exact_at(&mut transfer.buffer, transfer.offset),
        Direction::Write => file.write_all_at(&transfer.buffer, transfer.offset),
    }
}

fn report(outcome: Outcome, outcomes: &Sender<Outcome>, waker: &Waker) {
    let _ = outcomes.send(outcome);
    waker.wake();
}

//! The simulated driver's disk. A seed decides when each transfer ends, in what order, and how.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rand::RngExt;
use rand::rngs::SmallRng;

use super::driver::Event;
use super::file_threads::perform;
use crate::base::transfer::{Direction, Transfer};

const SECTOR_BYTES: usize = 512;
const MAX_DELAY: Duration = Duration::from_millis(3);
/// Longer than anything waits for a transfer.
const STALL: Duration = Duration::from_millis(1300);

/// One core's transfers. The bytes go to a real file when the transfer ends.
#[derive(Default)]
pub struct SimulatedDisk {
    /// Without faults, it only delays.
    pub is_faulty: bool,
    under_way: Vec<(Instant, &'static File, Transfer)>,
}

impl SimulatedDisk {
    pub fn start(&mut self, job: (&'static File, Transfer), now: Instant, random: &mut SmallRng) {
        let stalls = self.is_faulty && random.random_ratio(1, 200);
        let delay = if stalls { STALL } else { MAX_DELAY.mul_f64(random.random_range(0.0..1.0)) };
        self.under_way.push((now + delay, job.0, job.1));
    }

    pub fn drain(&mut self, now: Instant, random: &mut SmallRng, on_event: &mut dyn FnMut(Event)) {
        for (_, file, mut transfer) in self.under_way.extract_if(.., |(end, ..)| *end <= now) {
            let fault = self.is_faulty.then(|| random.random_range(0..40));
            let outcome = match (fault, transfer.direction) {
                // The device may or may not notice that a write is torn.
                (Some(fault @ 0..3), Direction::Write) => {
                    tear(file, &transfer, random);
                    if fault == 0 {
                        Err(io::Error::from_raw_os_error(libc::ENOSPC))
                    } else {
                        Ok(())
                    }
                }
                (Some(0), Direction::Read) => Err(io::Error::from_raw_os_error(libc::EIO)),
                (Some(1), Direction::Read) => perform(file, &mut transfer).inspect(|()| {
                    let byte = random.random_range(0..transfer.buffer.len());
                    transfer.buffer[byte] ^= 1;
                }),
                _ => perform(file, &mut transfer),
            };
            on_event(Event::Transferred { transfer, outcome });
        }
    }
}

/// Writes only some of the sectors, and leaves the others as they were.
fn tear(file: &File, transfer: &Transfer, random: &mut SmallRng) {
    let share = [0.0, 0.5, 0.99][random.random_range(0..3)];
    for (index, sector) in transfer.buffer.chunks(SECTOR_BYTES).enumerate() {
        if random.random_bool(share) {
            file.write_all_at(sector, transfer.offset + (index * SECTOR_BYTES) as u64).unwrap();
        }
    }
}

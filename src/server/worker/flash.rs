//! Joins a core's shard to the driver, for the transfers of its flash tier.

use std::io;

use crate::base::transfer::{Direction, Transfer};
use crate::base::warnings::Warnings;
use crate::io::Driver;
use crate::server::handoff::FlashFile;
use crate::store::Shard;

/// The flash files, as one core uses them.
pub struct FlashFiles {
    files: &'static [FlashFile],
    warnings: Warnings,
}

impl FlashFiles {
    pub fn new(files: &'static [FlashFile]) -> Self {
        Self { files, warnings: Warnings::default() }
    }

    pub fn start_transfers(&self, shard: &mut Shard, driver: &mut dyn Driver) {
        while let Some(transfer) = shard.next_transfer() {
            driver.transfer(&self.files[transfer.file].file, transfer);
        }
    }

    pub fn on_transferred(
        &mut self,
        transfer: Transfer,
        outcome: io::Result<()>,
        shard: &mut Shard,
    ) {
        if let Err(error) = &outcome {
            let path = &self.files[transfer.file].path;
            self.warnings.warn(match transfer.direction {
                Direction::Read => format!("cannot read {path:?}, so some values miss: {error}"),
                Direction::Write => {
                    format!("cannot write {path:?}, so it takes no values for now: {error}")
                }
            });
        }
        shard.finish_transfer(transfer, outcome.is_ok());
    }
}

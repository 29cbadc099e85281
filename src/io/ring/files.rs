//! Reads and writes of files on the ring.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::AsRawFd;

use io_uring::opcode;
use io_uring::types::Fd;
use slab::Slab;

use super::queue::{Completion, Kind, Queue};
use crate::base::transfer::{Direction, Transfer};
use crate::io::driver::Event;

/// The transfers whose buffers the kernel may be using.
#[derive(Default)]
pub struct Files(Slab<Transfer>);

impl Files {
    pub fn start(&mut self, file: &'static File, transfer: Transfer, queue: &mut Queue) {
        let index = self.0.vacant_key();
        let Transfer { direction, offset, buffer, .. } = self.0.vacant_entry().insert(transfer);
        let (fd, start, bytes) = (Fd(file.as_raw_fd()), buffer.as_mut_ptr(), buffer.len() as u32);
        let entry = match direction {
            Direction::Read => opcode::Read::new(fd, start, bytes).offset(*offset).build(),
            Direction::Write => opcode::Write::new(fd, start, bytes).offset(*offset).build(),
        };
        // SAFETY: the file is never closed. The buffer's bytes do not move, and nothing touches or
        // frees them before the completion.
        unsafe { queue.push(Kind::Transfer, index, entry) };
    }

    pub fn on_completion(&mut self, completion: &Completion, on_event: &mut dyn FnMut(Event)) {
        let transfer = self.0.remove(completion.index);
        let outcome = match (completion.result(), transfer.direction) {
            (Ok(bytes), _) if bytes == transfer.buffer.len() => Ok(()),
            (Ok(_), Direction::Read) => Err(ErrorKind::UnexpectedEof.into()),
            (Ok(_), Direction::Write) => Err(io::Error::other("it was cut short")),
            (Err(errno), _) => Err(io::Error::from_raw_os_error(errno)),
        };
        on_event(Event::Transferred { transfer, outcome });
    }
}

impl Drop for Files {
    /// A transfer that has reached the device cannot be cancelled, so its buffer has to leak.
    fn drop(&mut self) {
        self.0.drain().for_each(mem::forget);
    }
}

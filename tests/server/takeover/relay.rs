//! Stands between the two processes of a takeover, and holds it at any step.

use std::fs;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::harness::{CacheFile, Launch, PATIENCE, Server};

const BATCH_BYTES: usize = rustix::cmsg_space!(ScmRights(253));

/// The message that has been sent, and has not arrived.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Hello,
    Welcomed,
    Ready,
    Offered,
}

impl Step {
    pub const ALL: [Self; 4] = [Self::Hello, Self::Welcomed, Self::Ready, Self::Offered];
}

pub struct Relay {
    /// The next speaker is first.
    ends: [UnixStream; 2],
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

impl Relay {
    /// Starts a new process.
    pub fn up_to(step: Step, file: &CacheFile, launch: &Launch) -> (Server, Self) {
        let [door, aside] = ["sock", "aside"].map(|extension| file.path.with_extension(extension));
        fs::rename(&door, &aside).unwrap();
        let listener = UnixListener::bind(&door).unwrap();
        socket2::SockRef::from(&listener).set_read_timeout(Some(PATIENCE)).unwrap();
        let new = launch.clone().flags("--takeover").spawn();
        let from_new = listener.accept().unwrap().0;
        fs::rename(&aside, &door).unwrap();
        let ends = [from_new, UnixStream::connect(&door).unwrap()];
        ends.iter().for_each(|end| end.set_read_timeout(Some(PATIENCE)).unwrap());
        let mut relay = Self { ends, bytes: Vec::new(), descriptors: Vec::new() };
        relay.collect();
        for _ in 0..step as usize {
            relay.deliver();
            relay.collect();
        }
        (new, relay)
    }

    pub fn collect(&mut self) {
        let mut lengths = [[0; 8]; 2];
        self.ends[0].read_exact(lengths.as_flattened_mut()).unwrap();
        let [body_bytes, count] = lengths.map(u64::from_le_bytes);
        self.bytes = lengths.as_flattened().into();
        (&self.ends[0]).take(body_bytes).read_to_end(&mut self.bytes).unwrap();
        if count > 0 {
            let mut room = [MaybeUninit::uninit(); BATCH_BYTES];
            let (mut rights, byte) = (RecvAncillaryBuffer::new(&mut room), &mut [0]);
            recvmsg(
                &self.ends[0],
                &mut [IoSliceMut::new(byte)],
                &mut rights,
                RecvFlags::CMSG_CLOEXEC,
            )
            .unwrap();
            let Some(RecvAncillaryMessage::ScmRights(batch)) = rights.drain().next() else {
                panic!("no descriptors came")
            };
            self.descriptors = batch.collect();
        }
    }

    /// The receiver may be dead.
    pub fn deliver(&mut self) {
        self.ends.swap(0, 1);
        let _ = self.ends[0].write_all(&self.bytes);
        let descriptors = std::mem::take(&mut self.descriptors);
        let batch: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        if !batch.is_empty() {
            let mut room = [MaybeUninit::uninit(); BATCH_BYTES];
            let mut rights = SendAncillaryBuffer::new(&mut room);
            rights.push(SendAncillaryMessage::ScmRights(&batch));
            let _ = sendmsg(&self.ends[0], &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL);
        }
    }
}

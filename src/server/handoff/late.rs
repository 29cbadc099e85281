//! Passes on the connections that hold many bytes after the takeover, so that no other client waits for
//! that copy.
//!
//! The successor sends one byte once it has won and its cores serve. The predecessor then sends these
//! connections one by one, and only then exits. If it dies first, they are closed.

use std::io::{self, Write};
use std::time::Duration;

use socket2::Socket;

use super::channel::{HandoffChannel, Late};
use super::quiesce::{SavedConnections, Workers};
use crate::server::engine::SessionSnapshot;

/// The offer takes this much in all, and beyond that only connections that hold next to nothing.
const MAX_OFFERED_BYTES: usize = 1 << 20;
const NEGLIGIBLE_BYTES: usize = 1 << 10;
/// For each connection.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The predecessor's connections that are left out of its offer.
#[derive(Default)]
pub struct LateConnections(Vec<(Socket, Late)>);

/// The successor's end, from which they are still to come.
pub struct LateArrivals {
    pub(super) channel: HandoffChannel,
    pub count: usize,
}

impl LateConnections {
    pub fn take_from(by_core: &mut [SavedConnections]) -> Self {
        let (mut late, mut room) = (Vec::new(), MAX_OFFERED_BYTES);
        for (core, connections) in by_core.iter_mut().enumerate() {
            let taken = connections.extract_if(.., |(_, snapshot)| {
                let bytes = snapshot.as_ref().map_or(0, |snapshot| snapshot.buffered_bytes());
                let is_late = bytes > room.max(NEGLIGIBLE_BYTES);
                room -= if is_late { 0 } else { bytes.min(room) };
                is_late
            });
            late.extend(taken.map(|(socket, snapshot)| (socket, Late { core, snapshot })));
        }
        late.sort_by_key(|(_, late)| late.snapshot.as_ref().map(|it| it.buffered_bytes()));
        Self(late)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// After a takeover that failed.
    pub fn put_back(self, by_core: &mut [SavedConnections]) {
        for (socket, Late { core, snapshot }) in self.0 {
            by_core[core].push((socket, snapshot));
        }
    }

    /// The successor has won, so a failure costs only these connections.
    pub fn send(self, channel: &mut HandoffChannel) {
        let outcome = self.0.into_iter().try_for_each(|(socket, late)| {
            channel.allow(TIMEOUT);
            channel.send(&late, [&socket])
        });
        if let Err(error) = outcome {
            tracing::warn!(
                "some connections with unsent replies could not be handed over: {error}"
            );
        }
    }
}

impl LateArrivals {
    /// The cores must be serving.
    pub fn give_to(mut self, workers: &Workers, adapt: impl Fn(&mut SessionSnapshot)) {
        if self.count > 0
            && let Err(error) = self.receive(workers, adapt)
        {
            tracing::warn!("some connections with unsent replies were not handed over: {error}");
        }
    }

    fn receive(
        &mut self,
        workers: &Workers,
        adapt: impl Fn(&mut SessionSnapshot),
    ) -> io::Result<()> {
        self.channel.allow(TIMEOUT);
        // The predecessor may have stopped waiting for this, and have sent them all.
        let _ = self.channel.write_all(&[0]);
        for _ in 0..self.count {
            self.channel.allow(TIMEOUT);
            let (Late { core, mut snapshot }, sockets) = self.channel.receive()?;
            snapshot.iter_mut().for_each(&adapt);
            workers.add(core, sockets.into_iter().zip([snapshot]).collect());
        }
        Ok(())
    }
}

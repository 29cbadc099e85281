//! `stats families`, which walks the index over several turns. After a takeover it starts again.

use super::{Dispatch, Pause, Session};
use crate::protocol::{Failure, Reply, Request, encode};
use crate::server::engine::context::Engine;

/// Roughly what a bucket costs, as bytes copied.
const STEP_COST_BYTES: usize = 8 << 10;

impl<D: Dispatch> Session<D> {
    pub(super) fn run_census(
        &mut self,
        request: &Request,
        turn_end: usize,
        engine: &mut Engine,
    ) -> Result<(), Pause> {
        let mut census = match self.census.take() {
            Some(census) => census,
            None if engine.executor.has_all_items() => Box::new(engine.executor.start_census()),
            None => return self.refuse(request, Failure::KeysNotListed, engine),
        };
        while !self.is_peer_gone && census.step(engine.store, engine.executor.now()) {
            engine.executor.charge(STEP_COST_BYTES);
            if let Err(pause) = self.admit(turn_end, engine) {
                self.census = Some(census);
                return Err(pause);
            }
        }
        let out = self.replies.tail(&mut engine.buffers);
        for (name, [items, bytes, hits, misses, evictions]) in census.finish(engine.store) {
            let value = format!(
                "items:{items} bytes:{bytes} hits:{hits} misses:{misses} evictions:{evictions}"
            );
            encode(request, &Reply::Stat { name: &name, value: &value }, out);
        }
        encode(request, &Reply::End, out);
        Ok(())
    }
}

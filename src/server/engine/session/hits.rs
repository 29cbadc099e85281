//! The short path from a run of plain gets to their replies.
//!
//! It answers only small hits that nobody observes, and tests once for the run what
//! [`Session::dispatch`] tests for each request. It stops at anything else, having done nothing for it.

use super::{Cache, Session};
use crate::base::sabotage::Safeguard;
use crate::protocol::{Command, Request, RunEncoder};
use crate::server::engine::context::Engine;
use crate::store::Probe;

impl Session<Cache> {
    /// `probes` are those of the requests that have a key. Returns how many requests it has answered.
    #[inline(never)]
    pub(super) fn answer_hits(
        &mut self,
        requests: &[Request],
        probes: &mut &[Probe<'static>],
        turn_end: usize,
        engine: &mut Engine,
    ) -> usize {
        let Engine { executor, outboxes, buffers, staging, .. } = engine;
        if self.is_peer_gone || self.replies.blocks_all() || !executor.may_answer_plainly() {
            return 0;
        }
        let mut count = requests.len().min(turn_end.saturating_sub(executor.work()));
        // A get must not overtake a write of its key that another core has yet to make.
        if self.replies.blocks_keys() || self.reply_to.is_datagram() {
            let mut hashes = probes.iter().map(|probe| probe.hash);
            let must_wait = |hash| {
                (self.replies.blocks_key(hash) && !Safeguard::ReadYourWrites.is_off())
                    || (self.reply_to.is_datagram() && outboxes.may_carry_datagram_write(hash))
            };
            let may_go = |request: &&Request| match request.command {
                Command::Get(_) => !hashes.next().is_some_and(must_wait),
                command => command == Command::EndOfGet,
            };
            count = requests[..count].iter().take_while(may_go).count();
        }
        let allowance = self.max_output_bytes.min(self.output_claim.allowance());
        let room = allowance.saturating_sub(self.output_bytes());
        let mut out = RunEncoder::new(staging, self.replies.tail(buffers));
        let (mut done, mut rest) = (0, *probes);
        for request in &requests[..count] {
            let room = room.saturating_sub(out.bytes());
            match (&request.command, rest) {
                (Command::Get(fetch), [probe, later @ ..]) => {
                    if !executor.answer_small_hit(request, fetch, probe, room, &mut out) {
                        break;
                    }
                    rest = later;
                }
                (Command::EndOfGet, _) => out.end(request),
                _ => break,
            }
            done += 1;
        }
        *probes = rest;
        executor.charge_run(done, out.finish());
        executor.count_small_hits(&requests[..done]);
        done
    }
}

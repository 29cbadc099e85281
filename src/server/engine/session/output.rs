//! A session's part in the budget for replies. It makes a large reply only once it has room for it.

use super::{Dispatch, Need, Pause, Session};
use crate::io::Output;
use crate::server::engine::budget::{CoreBudget, Permit};
use crate::server::engine::context::Engine;

/// A connection may hold this much with no claim, so small replies never wait for the budget.
pub const FREE_OUTPUT_BYTES: usize = 2 << 10;
/// The least by which a claim grows.
const STEP_BYTES: usize = 16 << 10;

/// What a session holds of the budget for its replies.
#[derive(Default)]
pub struct OutputClaim {
    /// Of the share.
    bytes: usize,
    permit: Option<Permit>,
    /// Room for this turn only: a new permit's, or what the socket would take at once.
    lent_bytes: usize,
    /// The size of the reply for which there was no room.
    wanted_bytes: Option<usize>,
    /// The share has had no room for it in this turn.
    is_short: bool,
    /// In a router, the number of the reply for which its room is kept.
    pub kept_for: Option<u64>,
    /// The memory of the send under way.
    sending_bytes: usize,
}

impl OutputClaim {
    /// For a datagram or a local link, which have bounds of their own.
    pub fn unlimited() -> Self {
        Self { lent_bytes: usize::MAX / 2, ..Self::default() }
    }

    /// How much the session may hold now.
    #[inline]
    pub fn allowance(&self) -> usize {
        FREE_OUTPUT_BYTES + self.bytes + self.lent_bytes
    }

    pub fn has_permit(&self) -> bool {
        self.permit.is_some()
    }

    #[inline]
    pub fn begin_turn(&mut self) {
        (self.wanted_bytes, self.is_short) = (None, false);
    }

    pub fn release(&mut self, budget: &mut CoreBudget) {
        budget.output.set(&mut self.bytes, 0);
        self.permit.take().into_iter().for_each(|permit| budget.release(permit));
    }
}

impl<D: Dispatch> Session<D> {
    /// What its next reply waits for, as of the last [`Self::settle`].
    #[inline]
    pub fn output_need(&self) -> Option<Need> {
        let claim = &self.output_claim;
        let bytes = claim.wanted_bytes.filter(|_| claim.permit.is_none() && !self.is_sending())?;
        Some(Need::Reply { bytes })
    }

    /// Whether it has nothing to send because the share is used up.
    #[inline]
    pub fn is_short_of_output(&self) -> bool {
        self.output_claim.is_short && !self.is_sending()
    }

    /// Lets it make so many bytes of replies in this turn, whatever is left of the share.
    pub fn lend_output(&mut self, bytes: usize) {
        self.output_claim.lent_bytes = self.output_claim.lent_bytes.max(bytes);
    }

    pub(super) fn grant_output(&mut self, permit: Permit, engine: &mut Engine) {
        self.lend_output(self.output_bytes() + self.output_claim.wanted_bytes.unwrap_or(0));
        self.output_claim
            .permit
            .replace(permit)
            .into_iter()
            .for_each(|old| engine.budget.release(old));
    }

    /// Whether it has, or can get, room for so many more bytes.
    #[inline]
    pub(super) fn claim_output(&mut self, more_bytes: usize, engine: &mut Engine) -> bool {
        let bytes = self.output_bytes() + more_bytes;
        let (claim, credit) = (&mut self.output_claim, &mut engine.budget.output);
        let has_room = bytes <= claim.allowance()
            || credit.try_raise(&mut claim.bytes, bytes + STEP_BYTES)
            || credit.try_raise(&mut claim.bytes, bytes);
        claim.is_short |= !has_room;
        has_room
    }

    /// The same for one reply, which queues for a permit if there is no room.
    pub(super) fn claim_reply(&mut self, bytes: usize, engine: &mut Engine) -> Result<(), Pause> {
        if self.claim_output(bytes, engine) {
            return Ok(());
        }
        self.output_claim.wanted_bytes = Some(bytes);
        Err(Pause::OutputFull)
    }

    /// A send may last, so it takes a pooled buffer that is too large only if the share can spare that.
    #[inline]
    pub(super) fn begin_send(&mut self, output: &mut Output, engine: &mut Engine) {
        let claim = &mut self.output_claim;
        if output.capacity() > (claim.allowance() + FREE_OUTPUT_BYTES).max(2 * output.len())
            && !engine.budget.output.try_raise(&mut claim.bytes, output.capacity())
        {
            let fitting = output.buffer.clone();
            engine.buffers.give_back(std::mem::replace(&mut output.buffer, fitting));
        }
        (self.unsent_bytes, claim.sending_bytes) = (output.len(), output.capacity());
    }

    /// Makes the claim match what is held. A permit goes as soon as the share can take its place.
    #[inline]
    pub(super) fn settle_output(&mut self, engine: &mut Engine) {
        let sending_bytes = if self.is_sending() { self.output_claim.sending_bytes } else { 0 };
        let (claim, budget) = (&mut self.output_claim, &mut engine.budget);
        if claim.kept_for.is_some_and(|number| number >= self.replies.first_number()) {
            return;
        }
        let mut bytes = (self.replies.bytes() + sending_bytes).saturating_sub(FREE_OUTPUT_BYTES);
        // What it holds may be waiting behind the reply for which it needs its next permit.
        let needs_another = claim.wanted_bytes.is_some() && sending_bytes == 0;
        if claim.permit.is_some()
            && !budget.output.try_raise(&mut claim.bytes, bytes)
            && !needs_another
        {
            bytes = claim.bytes;
        } else {
            claim.permit.take().into_iter().for_each(|permit| budget.release(permit));
        }
        if !D::READS_STORE {
            // A router has an account of its own for replies that came when there was no room.
            bytes = bytes.min(claim.bytes + claim.lent_bytes);
        }
        budget.output.set(&mut claim.bytes, bytes);
        (claim.lent_bytes, claim.kept_for) = (0, None);
    }
}

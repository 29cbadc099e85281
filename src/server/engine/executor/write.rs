//! Stores, deletes and increments, and what they do to leases and hold-offs.

use std::time::Duration;

use super::owner::Owner;
use super::why::source_of;
use crate::base::sabotage::Safeguard;
use crate::protocol::{
    Arithmetic, Command, Delete, Direction, Exptime, Failure, Hit, MAX_HOLD_OFF_SECONDS, Reply,
    StoreCommand, StoreMode, encode, marker,
};
use crate::server::mailbox::{Call, Guard, NotYet};
use crate::server::observe::{ClassCounter, Counter};
use crate::store::{
    Attributes, Cause, Change, End, Holders, Item, Kind, Refusal, Source, State, Summary, Token,
};

/// A longer value is not copied to see whether it starts with a number.
const MAX_NUMBER_BYTES: usize = 1024;

/// Why a write stored nothing.
pub(super) enum WriteFailure {
    Reply(Reply<'static>),
    NotYet,
}

impl From<Refusal> for WriteFailure {
    fn from(refusal: Refusal) -> Self {
        Self::Reply(match refusal {
            Refusal::NotYet => return Self::NotYet,
            Refusal::OutOfMemory => Reply::Failed(Failure::OutOfMemory),
            Refusal::NotANumber => Reply::Failed(Failure::NotANumber),
            Refusal::Absent | Refusal::BadLength => Reply::NotStored,
        })
    }
}

impl Owner<'_> {
    /// Even a write that finds nothing to change voids the key's leases: its
    /// client has seen the database change, and the fill under way may not have.
    #[inline]
    pub(super) fn write(&mut self, call: &Call, out: &mut Vec<u8>) -> Result<Guard, NotYet> {
        let key = call.key;
        let is_guard_valid = match call.caller.guard {
            Guard::Holding(token) => {
                Some(self.shard.accepts(key, Holders::Many, token, self.moment))
            }
            Guard::Off | Guard::Ready => None,
        };
        // Once a reader can miss, its lease must stand, or nobody might fill the key.
        let ends_item = match &call.request.command {
            Command::Store(store) if is_guard_valid.is_some() && store.may_be_fill() => false,
            Command::Store(StoreCommand {
                mode: StoreMode::Set | StoreMode::Replace,
                exptime,
                ..
            }) => self.is_past(*exptime),
            Command::Delete(delete) => delete.empties.is_none() || delete.invalidates,
            command => matches!(command, Command::StoreTooLarge { .. }),
        };
        if ends_item {
            self.shard.void_leases(key);
        }
        let voids = match (&call.request.command, is_guard_valid) {
            (Command::Store(store), Some(is_valid)) if store.may_be_fill() => {
                self.fill(call, store, is_valid, out)?;
                return Ok(Guard::Ready);
            }
            (Command::Store(store), _) => {
                let stored = self.store(call, store, out)?;
                stored || !matches!(store.mode, StoreMode::Add | StoreMode::LeaseSet)
            }
            (Command::Delete(delete), _) => self.delete(call, delete, out).map(|()| true)?,
            (Command::Arithmetic(arithmetic), _) => {
                self.arithmetic(call, arithmetic, out).map(|()| true)?
            }
            (command, _) => {
                if matches!(command, Command::StoreTooLarge { outdates: true }) {
                    self.remove(call, Cause::FailedSet, Source::UNKNOWN);
                }
                self.reporter.answer_too_large(call, out);
                true
            }
        };
        if !voids {
            return Ok(Guard::Off);
        }
        if !ends_item {
            self.shard.void_leases(key);
        }
        // Only the writes of other connections spoil a guard.
        let renewed = (is_guard_valid == Some(true))
            .then(|| self.shard.lease(key, Holders::Many, self.moment));
        Ok(renewed.and_then(|grant| grant.token()).map_or(Guard::Off, Guard::Holding))
    }

    /// Even a dropped fill leaves the other guards alone. If it voided them,
    /// each would void the next, and a busy key would never be filled again.
    fn fill(
        &mut self,
        call: &Call,
        store: &StoreCommand,
        is_valid: bool,
        out: &mut Vec<u8>,
    ) -> Result<(), NotYet> {
        if is_valid {
            if self.store(call, store, out)? {
                self.shard.mark_filled(call.key);
            }
            return Ok(());
        }
        self.counters.count(Counter::GuardedFillsDropped);
        let mut reply = Reply::NotStored;
        if store.mode == StoreMode::Set {
            // It may have been a real update, which the old value must not outlive.
            self.shard.void_sole_lease(call.key);
            self.remove(call, Cause::DroppedFill, Source::UNKNOWN);
            reply = Reply::Stored { cas: 0, value_bytes: call.request.value.len() };
        }
        self.reporter.answer_store(call, store, &reply, None, out);
        Ok(())
    }

    /// Returns whether it stored.
    #[inline]
    fn store(
        &mut self,
        call: &Call,
        store: &StoreCommand,
        out: &mut Vec<u8>,
    ) -> Result<bool, NotYet> {
        match self.try_store(call, store) {
            Ok(summary) => {
                // A lease that is given back leaves no item to refuse a copy.
                if store.mode != StoreMode::LeaseSet {
                    self.shard.end_hold_off(call.key, self.moment);
                }
                self.charge(summary.value_bytes);
                let cas = self.settings.shown_cas(summary.cas);
                let reply = Reply::Stored { cas, value_bytes: summary.value_bytes };
                self.reporter.answer_store(call, store, &reply, Some(&summary), out);
                Ok(true)
            }
            Err(WriteFailure::Reply(reply)) => {
                // A marker has other writers' marks, which a failed append does not outdate.
                let outdates = store.outdates && !marker::is_marker(call.key.bytes);
                if outdates && reply == Reply::Failed(Failure::OutOfMemory) {
                    self.remove(call, Cause::FailedSet, Source::UNKNOWN);
                }
                self.reporter.answer_store(call, store, &reply, None, out);
                Ok(false)
            }
            Err(WriteFailure::NotYet) => Err(NotYet),
        }
    }

    #[inline]
    fn try_store(&mut self, call: &Call, store: &StoreCommand) -> Result<Summary, WriteFailure> {
        let (key, value, now) = (call.key, call.request.value, self.now());
        let mut attributes = Attributes {
            flags: store.flags,
            expires: self.expires(store.exptime),
            state: State::default(),
            cas: store.new_cas.map(u64::from),
        };
        let is_plain = store.mode == StoreMode::Set && store.compare.is_none();
        let old = if is_plain { None } else { self.shard.peek(key, now) };
        let refuse = |reply| Err(WriteFailure::Reply(reply));
        match (store.mode, store.compare, old) {
            (StoreMode::Set, None, _) | (StoreMode::Replace, None, Some(_)) => {}
            (StoreMode::Set | StoreMode::Replace, Some(_), None) => return refuse(Reply::NotFound),
            (StoreMode::Set | StoreMode::Replace, Some(cas), Some(old)) => {
                if store.accepts_outdated && (1..self.settings.shown_cas(old.cas)).contains(&cas) {
                    attributes.expires = old.expires;
                    attributes.state = State { kind: Kind::Outdated, ..old.state };
                } else if !self.has_cas(&old, cas) {
                    return refuse(Reply::Exists);
                }
            }
            (StoreMode::Add, _, None) => {
                if self.shard.is_held_off(key, self.moment) && !Safeguard::HoldOffs.is_off() {
                    self.counters.count(Counter::AddsHeldOff);
                    return refuse(Reply::NotStored);
                }
            }
            (StoreMode::Add, _, Some(_)) => {
                self.shard.keep_warm(key, now);
                return refuse(Reply::NotStored);
            }
            (StoreMode::LeaseSet, token, _) => {
                let token = Token(token.unwrap_or(0));
                if !self.shard.accepts(key, Holders::One, token, self.moment)
                    && !Safeguard::Leases.is_off()
                {
                    self.counters.count(Counter::LeaseFillsRefused);
                    return refuse(Reply::NotStored);
                }
            }
            (StoreMode::Append | StoreMode::Prepend, compare, Some(old)) => {
                if compare.is_some_and(|cas| cas != 0 && !self.has_cas(&old, cas)) {
                    return refuse(Reply::Exists);
                }
                let end = if store.mode == StoreMode::Append { End::Back } else { End::Front };
                let max_bytes = self.settings.item_limit.max_value_bytes(key.bytes, old.flags);
                let change = Change { expires: None, cas: attributes.cas };
                self.charge(old.value_bytes);
                return Ok(self.shard.extend(key, (end, value), max_bytes, change, now)?);
            }
            (StoreMode::Append | StoreMode::Prepend, _, None) if store.creates => {}
            (_, _, None) => return refuse(Reply::NotStored),
        }
        Ok(self.shard.set(key, value, attributes, now)?)
    }

    fn delete(&mut self, call: &Call, delete: &Delete, out: &mut Vec<u8>) -> Result<(), NotYet> {
        let (key, now) = (call.key, self.now());
        let old = self.shard.peek(key, now);
        let reply = match old {
            None => {
                self.reporter.curve.note_delete(key.hash);
                Reply::NotFound
            }
            Some(old) if delete.compare.is_some_and(|cas| !self.has_cas(&old, cas)) => {
                Reply::Exists
            }
            Some(old) => {
                match self.keep_in_place_of_deleting(call, delete, &old) {
                    Some(Ok(_)) => self.charge(old.value_bytes),
                    Some(Err(Refusal::NotYet)) => return Err(NotYet),
                    Some(Err(_)) | None => {
                        self.remove(call, Cause::Deleted, source_of(call.request))
                    }
                }
                Reply::Deleted
            }
        };
        if delete.hold_off_seconds > 0 {
            let length =
                Duration::from_secs(delete.hold_off_seconds.min(MAX_HOLD_OFF_SECONDS).into());
            self.shard.hold_off(key, self.moment + length, self.moment);
        }
        self.reporter.answer_delete(call, &reply, old.filter(|_| reply == Reply::Deleted), out);
        Ok(())
    }

    /// Deletes the key's item, and records why. A set that fails is on record even if it has found
    /// none, since its client takes the key for stored.
    fn remove(&mut self, call: &Call, cause: Cause, source: Source) {
        self.shard.delete(call.key, self.now());
        self.shard.note_removal(call.key, cause, source, self.now());
        self.reporter.curve.note_delete(call.key.hash);
    }

    /// The meta protocol's ways to delete a value and keep its item.
    fn keep_in_place_of_deleting(
        &mut self,
        call: &Call,
        delete: &Delete,
        old: &Summary,
    ) -> Option<Result<Summary, Refusal>> {
        let new_cas = delete.new_cas.map(u64::from);
        let Some(flags) = delete.empties else {
            let change =
                Change { expires: delete.exptime.map(|time| self.expires(time)), cas: new_cas };
            return delete.invalidates.then(|| self.shard.invalidate(call.key, change, self.now()));
        };
        let (kind, cas) = match delete.invalidates {
            true => (Kind::Outdated, new_cas),
            false => (Kind::Current, new_cas.or(Some(old.cas))),
        };
        let expires = self.expires(delete.exptime.unwrap_or(Exptime::NEVER));
        let attributes = Attributes { flags, expires, state: State { kind, won: false }, cas };
        Some(self.shard.set(call.key, &[], attributes, self.now()))
    }

    fn arithmetic(
        &mut self,
        call: &Call,
        arithmetic: &Arithmetic,
        out: &mut Vec<u8>,
    ) -> Result<(), NotYet> {
        let old = self.shard.peek(call.key, self.now());
        let outcome = self.try_arithmetic(call, arithmetic, old);
        let (hits, misses) = match arithmetic.direction {
            Direction::Increment => (ClassCounter::IncrementHits, Counter::IncrementMisses),
            Direction::Decrement => (ClassCounter::DecrementHits, Counter::DecrementMisses),
        };
        match (&outcome, old) {
            (Err(WriteFailure::NotYet), _) => return Err(NotYet),
            (Ok(_), Some(old)) => self.counters.count_in(old.class(), hits),
            (_, None) => self.counters.count(misses),
            _ => {}
        }
        match outcome {
            Ok((number, summary)) => {
                self.shard.end_hold_off(call.key, self.moment);
                let mut digits = itoa::Buffer::new();
                let hit = Hit {
                    earlier_ttl: old.and_then(|old| self.reporter.ttl(old.expires)),
                    is_new: old.is_none(),
                    ..self.reporter.hit(Item { value: digits.format(number).as_bytes(), summary })
                };
                encode(call.request, &Reply::Number(number, hit), out);
            }
            Err(WriteFailure::Reply(reply)) => encode(call.request, &reply, out),
            Err(WriteFailure::NotYet) => {}
        }
        Ok(())
    }

    fn try_arithmetic(
        &mut self,
        call: &Call,
        arithmetic: &Arithmetic,
        old: Option<Summary>,
    ) -> Result<(u64, Summary), WriteFailure> {
        let (key, now, cas) = (call.key, self.now(), arithmetic.new_cas.map(u64::from));
        let Some(old) = old else {
            let expires =
                self.expires(arithmetic.create.ok_or(WriteFailure::Reply(Reply::NotFound))?);
            let attributes = Attributes { expires, cas, ..Attributes::default() };
            let digits = arithmetic.initial.to_string();
            return Ok((
                arithmetic.initial,
                self.shard.set(key, digits.as_bytes(), attributes, now)?,
            ));
        };
        if old.value_bytes > 0
            && arithmetic.compare.is_some_and(|cas| !self.has_cas(&old, cas.get()))
        {
            return Err(WriteFailure::Reply(Reply::Exists));
        }
        if old.value_bytes > MAX_NUMBER_BYTES {
            return Err(Refusal::NotANumber.into());
        }
        let calculate = |number: u64| match arithmetic.direction {
            Direction::Increment => number.wrapping_add(arithmetic.delta),
            Direction::Decrement => number.saturating_sub(arithmetic.delta),
        };
        let change = Change { expires: arithmetic.touch.map(|exptime| self.expires(exptime)), cas };
        Ok(self.shard.adjust(key, calculate, change, now)?)
    }

    fn has_cas(&self, item: &Summary, cas: u64) -> bool {
        self.settings.uses_cas && item.cas == cas
    }
}

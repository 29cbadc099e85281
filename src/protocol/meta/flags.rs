//! The flags of a meta command, checked and collected. Any command accepts
//! every flag, and ignores those that mean nothing to it.

use std::num::NonZeroU64;

use crate::protocol::command::Exptime;
use crate::protocol::reply::Failure;
use crate::protocol::tokens::{exptime, number, words};

/// The limit on an opaque token, with its letter.
const MAX_OPAQUE_BYTES: usize = 32;

/// The flags of one meta command.
#[derive(Default)]
pub struct Flags {
    /// A bit for each ASCII letter.
    seen: u128,
    pub touch: Option<Exptime>,
    pub create: Option<Exptime>,
    pub recache: Option<Exptime>,
    pub recache_sees_touch: bool,
    pub client_flags: u32,
    pub compare: Option<u64>,
    pub new_cas: Option<NonZeroU64>,
    pub guard: Option<NonZeroU64>,
    pub mode: Option<u8>,
    pub initial: u64,
    pub delta: Option<u64>,
    pub has_long_opaque: bool,
    /// Flags apply in order, so a `T` after an `N` decides for a new item too.
    touch_follows_create: bool,
}

impl Flags {
    #[inline]
    pub fn parse(text: &[u8], max_count: usize) -> Result<Self, Failure> {
        let mut flags = Self::default();
        let outcome = words(text).try_for_each(|word| flags.add(word[0], &word[1..]));
        if (outcome.is_err() || text.len() > 2 * max_count) && words(text).count() > max_count {
            return Err(Failure::TooManyFlags);
        }
        outcome.map(|()| flags)
    }

    #[inline]
    pub fn has(&self, letter: u8) -> bool {
        self.seen >> letter & 1 != 0
    }

    /// When an item that the request creates is to expire.
    #[inline]
    pub fn created_until(&self) -> Option<Exptime> {
        if self.touch_follows_create { self.touch } else { self.create }
    }

    #[inline]
    fn add(&mut self, letter: u8, value: &[u8]) -> Result<(), Failure> {
        if !letter.is_ascii_alphabetic() {
            return Err(Failure::BadFormat);
        }
        if self.has(letter) {
            return Err(Failure::DuplicateFlag);
        }
        self.seen |= 1 << letter;
        let time = || exptime(value).ok_or(Failure::BadFlagValue);
        let unsigned = |failure| number::<u64>(value).ok_or(failure);
        match letter {
            b'T' => (self.touch, self.touch_follows_create) = (Some(time()?), self.has(b'N')),
            b'R' => (self.recache, self.recache_sees_touch) = (Some(time()?), self.has(b'T')),
            b'N' => self.create = Some(time()?),
            b'F' => self.client_flags = number(value).ok_or(Failure::BadFormat)?,
            b'C' => self.compare = Some(unsigned(Failure::BadFlagValue)?),
            b'E' => self.new_cas = NonZeroU64::new(unsigned(Failure::BadFlagValue)?),
            b'G' => {
                self.guard = Some(number(value).and_then(NonZeroU64::new).ok_or(Failure::BadFlag)?)
            }
            b'J' => self.initial = unsigned(Failure::BadInitialFlag)?,
            b'D' => self.delta = Some(unsigned(Failure::BadDeltaFlag)?),
            b'M' => self.mode = Some(value.first().copied().unwrap_or(b' ')),
            b'O' => self.has_long_opaque = value.len() >= MAX_OPAQUE_BYTES,
            b'b' | b'c' | b'f' | b'h' | b'k' | b'l' | b'q' | b's' | b't' | b'u' | b'v' | b'x'
            | b'I' | b'L' | b'P' => {}
            _ => return Err(Failure::BadFlag),
        }
        Ok(())
    }
}

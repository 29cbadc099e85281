//! A command with the bytes that it is about, and the form of its reply.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::command::Command;
use super::reply::Failure;

pub const MAX_KEY_BYTES: usize = 250;

/// A space or a control character, which no key that the client or the pipeline makes has.
pub fn is_separator(byte: u8) -> bool {
    byte == b' ' || byte.is_ascii_control()
}

/// One request, borrowed from the bytes that it came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    pub command: Command,
    pub form: Form,
    /// Empty unless the command is about one key.
    pub key: &'a [u8],
    pub value: &'a [u8],
    /// The flags of a meta request. They say what its reply shows, and in which order. A text
    /// delete has its [`Origin`](super::Origin) here.
    pub meta_flags: &'a [u8],
}

/// The protocol that a request came in, and whatever else only the encoding of its reply depends
/// on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A quiet request gets no reply, not even an error.
    Text {
        quiet: bool,
        with_cas: bool,
    },
    /// A quiet request gets no reply if the outcome is the usual one.
    Meta {
        quiet: bool,
        base64: bool,
    },
    Binary {
        opcode: u8,
        opaque: u32,
    },
}

impl Form {
    pub const TEXT: Self = Self::text(false);
    pub const UNANSWERED: Self = Self::text(true);

    #[inline]
    pub const fn text(quiet: bool) -> Self {
        Self::Text { quiet, with_cas: false }
    }
}

impl<'a> Request<'a> {
    #[inline]
    pub fn keyed(command: Command, key: &'a [u8]) -> Self {
        Self { command, form: Form::TEXT, key, value: &[], meta_flags: &[] }
    }

    #[inline]
    pub fn in_form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    /// Whether [`Self::decoded`] must be called before the key is used.
    #[inline]
    pub fn has_encoded_key(&self) -> bool {
        matches!(self.form, Form::Meta { base64: true, .. })
    }

    pub fn decoded(self, room: &'a mut [u8; MAX_KEY_BYTES]) -> Self {
        match BASE64.decode_slice(self.key, room) {
            Ok(bytes @ 1..) => Self { key: &room[..bytes], ..self },
            _ => Failure::BadKeyEncoding.into(),
        }
    }
}

impl From<Command> for Request<'_> {
    #[inline]
    fn from(command: Command) -> Self {
        Self::keyed(command, &[])
    }
}

impl From<Failure> for Request<'_> {
    fn from(failure: Failure) -> Self {
        Command::Fail(failure).into()
    }
}

/// The `-I` limit. It counts the key and memcached's own overhead, so that
/// exactly the same values fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ItemLimit {
    pub bytes: u32,
}

impl ItemLimit {
    const OVERHEAD_BYTES: u32 = 59;
    const FLAGS_BYTES: u32 = 4;

    #[inline]
    pub fn max_value_bytes(self, key: &[u8], flags: u32) -> u32 {
        let flags_bytes = if flags == 0 { 0 } else { Self::FLAGS_BYTES };
        self.bytes.saturating_sub(Self::OVERHEAD_BYTES + flags_bytes + key.len() as u32)
    }

    /// Turns a store whose value would be too large into its refusal.
    #[inline]
    pub(super) fn refuses(self, request: &mut Request, value_bytes: usize) -> bool {
        let Command::Store(store) = request.command else { return false };
        let refuses = value_bytes > self.max_value_bytes(request.key, store.flags) as usize;
        if refuses {
            request.command = Command::StoreTooLarge { outdates: store.outdates };
        }
        refuses
    }
}

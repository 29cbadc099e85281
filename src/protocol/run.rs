//! Encodes the replies to a run of gets. Short ones are first put together in a fixed buffer, where
//! no write has to make room, and then appended at once.

use super::encode;
use super::reply::{Hit, Reply};
use super::request::{Form, Request};
use super::text::short_hit::{self, ROOM_BYTES};

const END: &[u8; 5] = b"END\r\n";

/// The fixed buffer. Its contents mean nothing between runs.
pub struct Staging(Box<[u8; 16 * ROOM_BYTES]>);

/// Appends to `out` what [`encode`] would, by the time that [`Self::finish`] returns.
pub struct RunEncoder<'a> {
    staging: &'a mut [u8; 16 * ROOM_BYTES],
    staged_bytes: usize,
    out: &'a mut Vec<u8>,
    start: usize,
}

impl Default for Staging {
    fn default() -> Self {
        Self(Box::new([0; _]))
    }
}

impl<'a> RunEncoder<'a> {
    #[inline(always)]
    pub fn new(staging: &'a mut Staging, out: &'a mut Vec<u8>) -> Self {
        Self { staging: &mut staging.0, staged_bytes: 0, start: out.len(), out }
    }

    /// Of the replies so far.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.out.len() - self.start + self.staged_bytes
    }

    /// Each case makes the hit, so that a text reply computes only the parts that it shows.
    #[inline(always)]
    pub fn hit<'v>(&mut self, request: &Request, hit: impl Fn() -> Hit<'v>) {
        if request.form == Form::TEXT
            && let Some(bytes) =
                self.room().and_then(|room| short_hit::write(request.key, &hit(), room))
        {
            return self.staged_bytes += bytes;
        }
        self.flush();
        encode(request, &Reply::Hit(hit()), self.out);
    }

    /// Follows the last key of a get.
    #[inline(always)]
    pub fn end(&mut self, request: &Request) {
        if request.form == Form::TEXT
            && let Some(room) = self.room()
        {
            *room = *END;
            return self.staged_bytes += END.len();
        }
        self.flush();
        encode(request, &Reply::End, self.out);
    }

    /// Returns the length of all the replies.
    #[inline(always)]
    pub fn finish(mut self) -> usize {
        self.flush();
        self.bytes()
    }

    #[inline(always)]
    fn room<const BYTES: usize>(&mut self) -> Option<&mut [u8; BYTES]> {
        self.staging.get_mut(self.staged_bytes..)?.first_chunk_mut()
    }

    #[inline(always)]
    fn flush(&mut self) {
        if self.staged_bytes > 0 {
            self.out.extend_from_slice(&self.staging[..std::mem::take(&mut self.staged_bytes)]);
        }
    }
}

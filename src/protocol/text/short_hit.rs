//! Writes the reply to a short hit with copies of fixed lengths, which need no call and no loop.

use crate::protocol::reply::Hit;

const MAX_PART_BYTES: usize = 64;
pub const ROOM_BYTES: usize = 160;

/// Returns the length of the reply, unless the hit is too long. It shows no CAS value.
#[inline(always)]
pub fn write(key: &[u8], hit: &Hit, room: &mut [u8; ROOM_BYTES]) -> Option<usize> {
    let value = hit.value;
    if key.len().max(value.len()) > MAX_PART_BYTES || hit.flags >= 100 || hit.omitted_bytes > 0 {
        return None;
    }
    let mut cursor = Cursor { room, position: 0 };
    cursor.put(b"VALUE ");
    cursor.put_part(key);
    cursor.put_number(hit.flags as u8);
    cursor.put_number(value.len() as u8);
    cursor.put(b"\r\n");
    cursor.put_part(value);
    cursor.put(b"\r\n");
    Some(cursor.position)
}

struct Cursor<'a> {
    room: &'a mut [u8; ROOM_BYTES],
    position: usize,
}

impl Cursor<'_> {
    #[inline(always)]
    fn put<const BYTES: usize>(&mut self, bytes: &[u8; BYTES]) {
        self.room[self.position..][..BYTES].copy_from_slice(bytes);
        self.position += BYTES;
    }

    /// With a space before it. It must be under 100.
    #[inline(always)]
    fn put_number(&mut self, number: u8) {
        match number {
            ..10 => self.put(&[b' ', b'0' + number]),
            _ => self.put(&[b' ', b'0' + number / 10, b'0' + number % 10]),
        }
    }

    #[inline(always)]
    fn put_part(&mut self, part: &[u8]) {
        let is_done = self.put_ends::<32>(part)
            || self.put_ends::<16>(part)
            || self.put_ends::<8>(part)
            || self.put_ends::<4>(part);
        if !is_done {
            part.iter().for_each(|&byte| self.put(&[byte]));
        }
    }

    /// Copies a part of `BYTES` to twice as many as its two ends, which overlap.
    #[inline(always)]
    fn put_ends<const BYTES: usize>(&mut self, part: &[u8]) -> bool {
        let (Some(first), Some(last)) = (part.first_chunk::<BYTES>(), part.last_chunk::<BYTES>())
        else {
            return false;
        };
        self.put(first);
        self.position = self.position + part.len() - 2 * BYTES;
        self.put(last);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_short_hit_is_written_as_a_long_one_would_be() {
        let letters = String::from_iter(('A'..='z').cycle().take(2 * MAX_PART_BYTES));
        for (key_bytes, value_bytes) in (1..=64).flat_map(|key| (0..=64).map(move |it| (key, it))) {
            let (key, value) = (&letters[..key_bytes], &letters[7..][..value_bytes]);
            let (mut room, flags) = ([0; ROOM_BYTES], (key_bytes * value_bytes % 100) as u32);
            let hit = Hit { value: value.as_bytes(), flags, ..Hit::default() };
            let bytes = write(key.as_bytes(), &hit, &mut room).unwrap();
            assert_eq!(
                &room[..bytes],
                format!("VALUE {key} {flags} {value_bytes}\r\n{value}\r\n").as_bytes()
            );
        }
    }
}

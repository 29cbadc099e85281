//! Unpacks MariaDB's compressed events.

use std::io::Read;

use bytes::Buf;
use flate2::read::ZlibDecoder;

use super::connection::MAX_PACKET_BYTES;
use crate::invalidation::error::FollowError;

/// MariaDB's compression: a byte with the length of a length, that, and zlib.
pub fn inflate(mut bytes: &[u8]) -> Result<Vec<u8>, FollowError> {
    let length_bytes = bytes.try_get_u8()? & 7;
    let length = bytes.try_get_uint(length_bytes.into())?;
    if length > MAX_PACKET_BYTES.into() {
        return Err(FollowError::unreadable("an event is larger than 1 GB"));
    }
    let mut inflated = Vec::new();
    ZlibDecoder::new(bytes)
        .take(length + 1)
        .read_to_end(&mut inflated)
        .map_err(FollowError::unreadable)?;
    if inflated.len() as u64 != length {
        return Err(FollowError::unreadable("a compressed event has a wrong length"));
    }
    Ok(inflated)
}

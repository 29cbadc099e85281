//! The 32-bit hashes of twemproxy and libmemcached, with their departures from the published ones.

use md5::{Digest, Md5};

use crate::topology::hash::word;

const FNV_32_START: u32 = 0x811c_9dc5;
const FNV_32_PRIME: u32 = 0x0100_0193;
const FNV_64_START: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_64_PRIME: u64 = 0x0100_0000_01b3;
const CRC16_POLYNOMIAL: u16 = 0x1021;
const MURMUR_FACTOR: u32 = 0x5bd1_e995;
const JENKINS_SEED: u32 = 13;

/// The hash that puts a key on a ring, or in a slot of `modula`.
#[derive(Clone, Copy, Debug)]
pub enum KeyHash {
    Md5,
    /// twemproxy's `fnv1a_64`, which works in 32 bits.
    Fnv,
    OneAtATime,
    Crc16,
    /// 15 bits of `Crc32a`.
    Crc32,
    Crc32a,
    Fnv1_64,
    Fnv1_32,
    Fnv1a32,
    Hsieh,
    Murmur,
    Jenkins,
}

impl KeyHash {
    /// By the names that twemproxy's `hash` takes.
    pub const NAMED: [(&str, Self); 12] = [
        ("fnv1a_64", Self::Fnv),
        ("fnv1_64", Self::Fnv1_64),
        ("fnv1a_32", Self::Fnv1a32),
        ("fnv1_32", Self::Fnv1_32),
        ("md5", Self::Md5),
        ("one_at_a_time", Self::OneAtATime),
        ("crc16", Self::Crc16),
        ("crc32", Self::Crc32),
        ("crc32a", Self::Crc32a),
        ("hsieh", Self::Hsieh),
        ("murmur", Self::Murmur),
        ("jenkins", Self::Jenkins),
    ];

    #[inline]
    pub fn of(self, key: &[u8]) -> u32 {
        let fnv1a = |start: u32, prime: u32| {
            key.iter().fold(start, |hash, &byte| (hash ^ signed(byte)).wrapping_mul(prime))
        };
        match self {
            Self::Md5 => md5_words(key)[0],
            Self::Fnv => fnv1a(FNV_64_START as u32, FNV_64_PRIME as u32),
            Self::Fnv1a32 => fnv1a(FNV_32_START, FNV_32_PRIME),
            Self::Fnv1_64 => fnv1_64(key) as u32,
            Self::Fnv1_32 => key
                .iter()
                .fold(FNV_32_START, |hash, &byte| hash.wrapping_mul(FNV_32_PRIME) ^ signed(byte)),
            Self::OneAtATime => one_at_a_time(key),
            Self::Crc16 => crc16(key),
            Self::Crc32 => crc32fast::hash(key) >> 16 & 0x7fff,
            Self::Crc32a => crc32fast::hash(key),
            Self::Hsieh => hsieh(key),
            Self::Murmur => murmur(key),
            Self::Jenkins => jenkins(key),
        }
    }
}

/// What a key has between the two characters of a hash tag, which may be nothing.
#[inline]
pub fn tagged_part(key: &[u8], tag: Option<[u8; 2]>) -> Option<&[u8]> {
    let [open, close] = tag?;
    let rest = &key[memchr::memchr(open, key)? + 1..];
    Some(&rest[..memchr::memchr(close, rest)?])
}

pub fn md5_words(bytes: &[u8]) -> [u32; 4] {
    let digest = u128::from_le_bytes(Md5::digest(bytes).into());
    [0, 32, 64, 96].map(|shift| (digest >> shift) as u32)
}

/// FNV-1 over signed bytes, as twemproxy and mcrouter both have it.
pub fn fnv1_64(key: &[u8]) -> u64 {
    key.iter().fold(FNV_64_START, |hash, &byte| hash.wrapping_mul(FNV_64_PRIME) ^ byte as i8 as u64)
}

/// The programs read a key as C's `char`, which is signed on x86.
#[inline]
fn signed(byte: u8) -> u32 {
    byte as i8 as u32
}

fn one_at_a_time(key: &[u8]) -> u32 {
    let spread = |hash: u32, bits: u32| hash.wrapping_add(hash << bits);
    let hash = key.iter().fold(0_u32, |hash, &byte| {
        let hash = spread(hash.wrapping_add(signed(byte)), 10);
        hash ^ hash >> 6
    });
    let hash = spread(hash, 3);
    spread(hash ^ hash >> 11, 15)
}

/// XMODEM's CRC, in a register that is never cut to 16 bits.
fn crc16(key: &[u8]) -> u32 {
    let divide = |rest: u16, _| rest << 1 ^ ((rest >> 15) * CRC16_POLYNOMIAL);
    key.iter().fold(0, |crc: u32, &byte| {
        let top = u16::from((crc >> 8) as u8 ^ byte) << 8;
        crc << 8 ^ u32::from((0..8).fold(top, divide))
    })
}

/// Paul Hsieh's SuperFastHash, started from 0 and not from the length.
fn hsieh(key: &[u8]) -> u32 {
    let step = |hash: u32, left: u32, extra: u32, right: u32| {
        let hash = hash ^ hash << left ^ extra;
        hash.wrapping_add(hash >> right)
    };
    let plus = |hash: u32, bytes: &[u8]| hash.wrapping_add(word(bytes) as u32);
    let (blocks, tail) = key.as_chunks::<4>();
    let hash = blocks.iter().fold(0, |hash, block| {
        step(plus(hash, &block[..2]), 16, (word(&block[2..]) as u32) << 11, 11)
    });
    let hash = match *tail {
        [_, _, last] => step(plus(hash, &tail[..2]), 16, signed(last) << 18, 11),
        [_, _] => step(plus(hash, tail), 11, 0, 17),
        [_] => step(plus(hash, tail), 10, 0, 1),
        _ => hash,
    };
    [(3, 5), (4, 17), (25, 6)].iter().fold(hash, |hash, &(left, right)| step(hash, left, 0, right))
}

/// MurmurHash2, with a seed made from the length.
fn murmur(key: &[u8]) -> u32 {
    let length = key.len() as u32;
    let (blocks, tail) = key.as_chunks();
    let mut hash = 0xdead_beef_u32.wrapping_mul(length) ^ length;
    for &block in blocks {
        let block = u32::from_le_bytes(block).wrapping_mul(MURMUR_FACTOR);
        hash = hash.wrapping_mul(MURMUR_FACTOR) ^ (block ^ block >> 24).wrapping_mul(MURMUR_FACTOR);
    }
    if !tail.is_empty() {
        hash = (hash ^ word(tail) as u32).wrapping_mul(MURMUR_FACTOR);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(MURMUR_FACTOR);
    hash ^ hash >> 15
}

/// Bob Jenkins' lookup3, which is in the public domain.
fn jenkins(key: &[u8]) -> u32 {
    let mut state = [0xdead_beef_u32.wrapping_add(key.len() as u32 + JENKINS_SEED); 3];
    let mut blocks = key.chunks(12).peekable();
    while let Some(block) = blocks.next() {
        for (sum, bytes) in state.iter_mut().zip(block.chunks(4)) {
            *sum = sum.wrapping_add(word(bytes) as u32);
        }
        if blocks.peek().is_some() {
            for (step, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
                let [this, next, last] = [step, step + 1, step + 2].map(|index| index % 3);
                state[this] = state[this].wrapping_sub(state[last]) ^ state[last].rotate_left(bits);
                state[last] = state[last].wrapping_add(state[next]);
            }
        } else {
            for (step, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
                let (this, last) = ((step + 2) % 3, state[(step + 1) % 3]);
                state[this] = (state[this] ^ last).wrapping_sub(last.rotate_left(bits));
            }
        }
    }
    state[2]
}

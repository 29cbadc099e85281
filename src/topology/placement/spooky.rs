//! Bob Jenkins' SpookyHash V2, which is in the public domain.

use crate::topology::hash::word;

const FILLER: u64 = 0xdead_beef_dead_beef;
const LONG_BYTES: usize = 192;
const BLOCK_BYTES: usize = 96;

pub fn hash(bytes: &[u8], seed: u64) -> u32 {
    hash_64(bytes, seed) as u32
}

pub fn hash_64(bytes: &[u8], seed: u64) -> u64 {
    if bytes.len() < LONG_BYTES { short(bytes, seed) } else { long(bytes, seed) }
}

/// Words whose indices wrap around.
struct State<const WORDS: usize>([u64; WORDS]);

impl<const WORDS: usize> State<WORDS> {
    fn get(&self, index: usize) -> u64 {
        self.0[index % WORDS]
    }

    fn add(&mut self, index: usize, word: u64) {
        self.0[index % WORDS] = self.get(index).wrapping_add(word);
    }

    fn xor(&mut self, index: usize, word: u64) {
        self.0[index % WORDS] ^= word;
    }

    fn rotate(&mut self, index: usize, bits: u32) {
        self.0[index % WORDS] = self.get(index).rotate_left(bits);
    }

    fn absorb(&mut self, first: usize, bytes: &[u8]) {
        (first..).zip(bytes.chunks(8)).for_each(|(index, bytes)| self.add(index, word(bytes)));
    }
}

fn short(bytes: &[u8], seed: u64) -> u64 {
    let mut state = State([seed, seed, FILLER, FILLER]);
    let (halves, tail) = bytes.as_chunks::<16>();
    for (number, half) in halves.iter().enumerate() {
        if number % 2 == 1 {
            state.absorb(0, half);
            continue;
        }
        state.absorb(2, half);
        for (index, bits) in (2..).zip([50, 52, 30, 41, 54, 48, 38, 37, 62, 34, 5, 36]) {
            state.rotate(index, bits);
            state.add(index, state.get(index + 1));
            state.xor(index + 2, state.get(index));
        }
    }
    state.add(3, (bytes.len() as u64) << 56);
    state.absorb(2, tail);
    if tail.is_empty() {
        state.add(2, FILLER);
        state.add(3, FILLER);
    }
    for (index, bits) in (2..).zip([15, 52, 26, 51, 28, 9, 47, 54, 32, 25, 63]) {
        state.xor(index + 1, state.get(index));
        state.rotate(index, bits);
        state.add(index + 1, state.get(index));
    }
    state.get(0)
}

fn long(bytes: &[u8], seed: u64) -> u64 {
    let mut state =
        State::<12>(std::array::from_fn(|index| if index % 3 == 2 { FILLER } else { seed }));
    let (blocks, tail) = bytes.as_chunks::<BLOCK_BYTES>();
    for block in blocks {
        for (index, bits) in (0..).zip([11, 32, 43, 31, 17, 28, 39, 57, 55, 54, 22, 46]) {
            state.absorb(index, &block[8 * index..][..8]);
            state.xor(index + 2, state.get(index + 10));
            state.xor(index + 11, state.get(index));
            state.rotate(index, bits);
            state.add(index + 11, state.get(index + 1));
        }
    }
    state.absorb(0, tail);
    state.add(11, (tail.len() as u64) << 56);
    for _ in 0..3 {
        for (index, bits) in (0..).zip([44, 15, 34, 21, 38, 33, 10, 13, 38, 53, 42, 54]) {
            state.add(index + 11, state.get(index + 1));
            state.xor(index + 2, state.get(index + 11));
            state.rotate(index + 1, bits);
        }
    }
    state.get(0)
}

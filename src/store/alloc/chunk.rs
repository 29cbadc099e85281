//! How an item's words are laid into chunks.
//!
//! The lowest byte of a chunk says what it is. An item starts with its key's
//! length, 1 to 250, which leaves 0 for a free chunk and 255 for a piece of an
//! item that spans several. A piece starts with two words of links.

use std::iter;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrayvec::ArrayVec;

use super::class::{Class, PAGE_WORDS};
use crate::store::format::bits::Bits;
use crate::store::format::mapping::{Memory, Offset, Word, load_words, store_words};

const CHUNK_KIND: Bits = Bits::lowest(8);
const FREE: u64 = 0;
const PIECE: u64 = 255;
/// In a free chunk, the next free one. In a piece, the item's first piece.
const LINK: Bits = CHUNK_KIND.then(Offset::BITS);

const LINK_WORDS: usize = 2;
const NEXT_PIECE: Bits = Bits::lowest(Offset::BITS);
const PIECE_WORDS: Bits = NEXT_PIECE.then(16);

/// How much of an item a piece holds that is a whole page. A longer item starts with such pieces.
const PAGE_PIECE_WORDS: usize = PAGE_WORDS - LINK_WORDS;

/// Below this size, classes are close enough that splitting saves nothing.
const SPLIT_FROM_WORDS: usize = 128;
/// A chunk may waste this fraction of its item before it is split.
const WASTE_DIVISOR: usize = 16;
const MAX_RUNS: usize = 4;

/// The chunks that an item needs, largest first, with no class named twice.
pub struct ChunkPlan {
    runs: ArrayVec<(Class, usize), MAX_RUNS>,
}

impl ChunkPlan {
    #[inline]
    pub fn new(words: usize) -> Self {
        let mut plan = Self { runs: ArrayVec::new() };
        let (mut rest, mut links) = (words, 0);
        if words > PAGE_WORDS {
            plan.runs.push((Class::LARGEST, words / PAGE_PIECE_WORDS));
            (rest, links) = (words % PAGE_PIECE_WORDS, LINK_WORDS);
        }
        while rest > 0 {
            let whole = Class::holding(rest + links);
            let is_wasteful = rest >= SPLIT_FROM_WORDS
                && whole.chunk_words() - rest > words / WASTE_DIVISOR + 2 * LINK_WORDS
                && plan.runs.remaining_capacity() > 1;
            let class = whole.next_smaller().filter(|_| is_wasteful).unwrap_or(whole);
            links = if is_wasteful { LINK_WORDS } else { links };
            rest = rest.saturating_sub(class.chunk_words() - links);
            match plan.runs.last_mut() {
                Some((last, count)) if *last == class => *count += 1,
                _ => plan.runs.push((class, 1)),
            }
        }
        plan
    }

    #[inline]
    pub fn first_class(words: usize) -> Class {
        if words < SPLIT_FROM_WORDS { Class::holding(words) } else { Self::new(words).runs[0].0 }
    }

    #[inline]
    pub fn runs(&self) -> &[(Class, usize)] {
        &self.runs
    }

    /// The number of chunks. At worst, each needs a page.
    pub fn chunks(&self) -> usize {
        self.runs.iter().map(|&(_, count)| count).sum()
    }

    /// The size of all its chunks.
    pub fn bytes(&self) -> usize {
        self.runs.iter().map(|&(class, count)| class.chunk_bytes() * count).sum()
    }

    /// The class, if the item takes just one chunk.
    #[inline]
    pub fn single(&self) -> Option<Class> {
        match self.runs[..] {
            [(class, 1)] => Some(class),
            _ => None,
        }
    }

    /// Writes an item into chunks got from `allocate`, and returns the first. Only an item of several
    /// chunks may come in more than one part.
    pub fn write(
        &self,
        memory: Memory,
        mut parts: [&[Word]; 3],
        mut allocate: impl FnMut(Class) -> Offset,
    ) -> Offset {
        let first = allocate(self.runs[0].0);
        if self.single().is_some() {
            overwrite(memory, first, parts[0]);
            return first;
        }
        let runs = self.runs.iter();
        let mut classes = runs.flat_map(|&(class, count)| iter::repeat_n(class, count)).peekable();
        let mut chunk = Some(first);
        while let (Some(at), Some(class)) = (chunk, classes.next()) {
            let mut words = 0;
            for part in &mut parts {
                let run;
                (run, *part) =
                    part.split_at(part.len().min(class.chunk_words() - LINK_WORDS - words));
                overwrite(memory, at + LINK_WORDS + words, run);
                words += run.len();
            }
            chunk = classes.peek().map(|&next| allocate(next));
            memory.store(at, CHUNK_KIND.of(PIECE) | LINK.of(first.0 as u64));
            let links = NEXT_PIECE.of(Offset::stored(chunk)) | PIECE_WORDS.of(words as u64);
            memory.store(at + 1, links);
        }
        first
    }
}

#[inline]
pub fn overwrite(memory: Memory, at: Offset, words: &[Word]) {
    store_words(memory.words(at, words.len()), words);
}

/// Where the words of the item at `first` begin. Its header and key always
/// lie together there. Safe under races, as is [`read`].
#[inline]
pub fn item_start(memory: Memory, first: Offset) -> Option<Offset> {
    let kind = CHUNK_KIND.get(memory.try_words(first, 1)?[0].load(Relaxed));
    Some(if kind == PIECE { first + LINK_WORDS } else { first })
}

/// Fills `out` from the start of the item at `first`. A race gives `None` or
/// garbage, in time bounded by the length of `out`.
#[inline]
pub fn read(memory: Memory, first: Offset, out: &mut [Word]) -> Option<()> {
    if item_start(memory, first)? == first {
        load_words(memory.try_words(first, out.len())?, out);
        return Some(());
    }
    read_pieces(memory, Some(first), out)
}

/// The same from any piece of an item on.
pub fn read_pieces(memory: Memory, mut chunk: Option<Offset>, mut out: &mut [Word]) -> Option<()> {
    while !out.is_empty() {
        let at = chunk?;
        let links = memory.try_words(at, LINK_WORDS)?[1].load(Relaxed);
        let words = out.len().min(PIECE_WORDS.get(links).max(1) as usize);
        let piece;
        (piece, out) = out.split_at_mut(words);
        load_words(memory.try_words(at + LINK_WORDS, words)?, piece);
        chunk = Offset::from_stored(NEXT_PIECE.get(links));
    }
    Some(())
}

/// The room for the item's words in a piece that is a whole page, and the next piece.
pub fn page_piece(memory: Memory<'_>, at: Offset) -> Option<(&[AtomicU64], Option<Offset>)> {
    let (links, words) = memory.try_words(at, PAGE_WORDS)?.split_at(LINK_WORDS);
    Some((words, Offset::from_stored(NEXT_PIECE.get(links[1].load(Relaxed)))))
}

/// Copies one chunk of the item at `first`, and mends the links between its pieces. Call it inside
/// a write of the bucket's seqlock. Returns how many pieces it visited.
pub fn relocate(memory: Memory, first: Offset, from: Offset, to: Offset, words: usize) -> usize {
    for (target, source) in memory.words(to, words).iter().zip(memory.words(from, words)) {
        target.store(source.load(Relaxed), Relaxed);
    }
    let pieces = |first| iter::successors(Some(first), |&at| next_piece(memory, at));
    let mut visited = 0;
    if from == first {
        for at in pieces(to).filter(|&at| is_piece(memory, at)) {
            memory.store(at, LINK.replace(memory.load(at), to.0 as u64));
            visited += 1;
        }
    } else if let Some(before) =
        pieces(first).inspect(|_| visited += 1).find(|&at| next_piece(memory, at) == Some(from))
    {
        memory.store(before + 1, NEXT_PIECE.replace(memory.load(before + 1), to.0 as u64));
    }
    visited
}

/// The first chunk of the item that `chunk` is part of, or `None` if it is free.
#[inline]
pub fn first_of(memory: Memory, chunk: Offset) -> Option<Offset> {
    let word = memory.load(chunk);
    match CHUNK_KIND.get(word) {
        FREE => None,
        PIECE => Offset::from_stored(LINK.get(word)),
        _ => Some(chunk),
    }
}

#[inline]
pub fn is_piece(memory: Memory, chunk: Offset) -> bool {
    CHUNK_KIND.get(memory.load(chunk)) == PIECE
}

#[inline]
pub fn next_piece(memory: Memory, chunk: Offset) -> Option<Offset> {
    let links = is_piece(memory, chunk).then(|| memory.load(chunk + 1))?;
    Offset::from_stored(NEXT_PIECE.get(links))
}

#[inline]
pub fn mark_free(memory: Memory, chunk: Offset, next_free: u64) {
    memory.store(chunk, CHUNK_KIND.of(FREE) | LINK.of(next_free));
}

#[inline]
pub fn next_free(memory: Memory, chunk: Offset) -> u64 {
    LINK.get(memory.load(chunk))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_holds_its_item_and_wastes_under_a_tenth() {
        for words in 3..5 * PAGE_WORDS {
            let plan = ChunkPlan::new(words);
            let links = if plan.single().is_some() { 0 } else { LINK_WORDS };
            let sum = |each: &dyn Fn(Class) -> usize| -> usize {
                plan.runs().iter().map(|&(class, count)| each(class) * count).sum()
            };
            let spent = sum(&|class| class.chunk_words());
            assert!(sum(&|class| class.chunk_words() - links) >= words, "{words}");
            assert!((spent - words) * 10 <= spent, "{words} words take {spent}");
            assert!(plan.runs().is_sorted_by(|a, b| a.0.index() > b.0.index()), "{words}");
        }
    }
}

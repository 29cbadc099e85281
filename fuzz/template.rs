//! A template, and then the values of its fields.
#![no_main]

use lookaside::offline::read_template;
use lookaside_fuzz::{pieces, sow};

libfuzzer_sys::fuzz_target!(init: sow(seeds()), |input: &[u8]| drop(read(input)));

fn read(input: &[u8]) -> Option<Vec<String>> {
    let pieces = pieces(input);
    read_template(&String::from_utf8_lossy(pieces[0]), &pieces[1..])
}

fn seeds() -> impl Iterator<Item = &'static str> {
    let seeds = include_str!("seeds/template.txt").lines();
    seeds.inspect(|seed| assert!(!read(seed.as_bytes()).unwrap().is_empty(), "{seed}"))
}

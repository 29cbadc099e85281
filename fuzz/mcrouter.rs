#![no_main]

use lookaside::topology::Format;
use lookaside_fuzz::routes;

libfuzzer_sys::fuzz_target!(
    init: routes::sow(include_str!("seeds/mcrouter.txt"), Format::Mcrouter),
    |input: &[u8]| drop(routes::check(&String::from_utf8_lossy(input), Format::Mcrouter))
);

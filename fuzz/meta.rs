#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| lookaside_fuzz::check_stream(b"m", input));

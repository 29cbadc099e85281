//! A file with macros is refused, or expands to JSON that the compiler can read.
#![no_main]

use std::net::IpAddr;

use lookaside::topology::{Environment, Format, MacroHost, expand_macros, indented_json};
use lookaside_fuzz::{pieces, routes, sow};

/// The pieces of the input. Each can be imported by its number.
struct Files<'a>(Vec<&'a [u8]>);

impl MacroHost for Files<'_> {
    fn import(&mut self, path: &str) -> Result<String, String> {
        let file = path.parse().ok().and_then(|number: usize| self.0.get(number));
        file.map(|file| String::from_utf8_lossy(file).into()).ok_or("no such file".into())
    }

    fn is_local_ip(&mut self, ip: IpAddr) -> Result<bool, String> {
        Ok(ip.is_loopback())
    }
}

fn check(input: &[u8]) -> Result<(), String> {
    let mut files = Files(pieces(input));
    let text = files.import("0")?;
    let expanded = expand_macros(&text, &Environment::default(), &mut files);
    let expanded = expanded.map_err(|error| error.to_string())?;
    if expanded != text && expanded.len() < 10_000 {
        assert!(indented_json(&expanded, 4 << 20).is_some());
    }
    routes::check(&expanded, Format::Mcrouter)
}

fn seeds() -> impl Iterator<Item = &'static str> {
    let seeds = include_str!("seeds/macros.txt").split("\n---\n");
    seeds.inspect(|seed| check(seed.as_bytes()).unwrap())
}

libfuzzer_sys::fuzz_target!(init: sow(seeds()), |input: &[u8]| drop(check(input)));

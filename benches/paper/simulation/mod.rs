//! A fleet of 1,000 servers, which one machine cannot run.

pub mod footprint;
pub mod outage;
pub mod placement;
mod world;

use std::ops::Range;

const SERVERS: usize = 1000;
const KEYS: usize = 500_000;

fn hosts(numbers: Range<usize>) -> impl Iterator<Item = String> {
    numbers.map(|number| format!("127.2.{}.{}", number / 250, number % 250 + 1))
}

fn addresses(numbers: Range<usize>) -> Vec<String> {
    hosts(numbers).map(|host| format!("{host}:11211")).collect()
}

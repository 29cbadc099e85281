//! `@hash`, `@weightedHash` and `@shuffle`. Files choose servers with them, so each gives the
//! result that mcrouter gives.

use serde_json_lenient::Value;

use super::call::Call;
use super::error::{Error, Result};
use super::values::mismatch;
use crate::topology::placement::{fnv1_64, spooky_hash_64};

/// mcrouter takes a weight from here to 0 for a rounding error.
const LOWEST_WEIGHT: f64 = -0.01;

pub fn hash(call: &mut Call) -> Result<Value> {
    Ok((key_hash(call, 0, wang_mix)? as i64).into())
}

/// Rendezvous hashing over the keys of an object whose values are weights.
pub fn weighted_hash(call: &mut Call) -> Result<Value> {
    let mut choices = Vec::new();
    for (name, weight) in call.object(0)? {
        let Some(weight) = weight.as_f64().filter(|&weight| weight >= LOWEST_WEIGHT) else {
            let error = mismatch("a weight of 0 or more", &weight);
            return Err(error.in_field(&name).in_field("dictionary"));
        };
        choices.push((name, weight.max(0.0)));
    }
    let key = key_hash(call, 1, |integer| integer)?;
    let total: f64 = choices.iter().map(|(_, weight)| weight).sum();
    let score = |(name, weight): (String, f64)| {
        let draw = wang_mix(fnv1_64(name.as_bytes()).wrapping_add(key)) as f64 / u64::MAX as f64;
        let share = weight / total;
        (if share > f64::EPSILON { draw.powf(1.0 / share) } else { 0.0 }, name)
    };
    let best = choices.into_iter().map(score).max_by(|left, right| left.0.total_cmp(&right.0));
    let best = best.filter(|_| total >= f64::EPSILON);
    best.map(|(_, name)| name.into()).ok_or_else(|| Error::new("no choice has any weight"))
}

/// With no seed, the order differs from host to host but not from load to load, since a new order
/// of servers would move keys.
pub fn shuffle(call: &mut Call) -> Result<Value> {
    let mut items = call.list(0)?;
    let seed = match call.has(1) {
        true => call.integer(1)?.try_into().map_err(|_| Error::new("the seed is negative"))?,
        false => wang_mix(call.expander.host_id),
    };
    MinStd::new(seed as u32).shuffle(&mut items);
    Ok(items.into())
}

fn key_hash(call: &mut Call, index: usize, of_integer: fn(u64) -> u64) -> Result<u64> {
    let key = call.value(index)?;
    let hash = key.as_str().map(|text| spooky_hash_64(text.as_bytes(), 0));
    hash.or(key.as_i64().map(|integer| of_integer(integer as u64)))
        .ok_or_else(|| call.mismatch(index, "a string or an integer", &key))
}

/// Thomas Wang's 64-bit mix.
fn wang_mix(word: u64) -> u64 {
    let word = (!word).wrapping_add(word << 21);
    let word = (word ^ word >> 24).wrapping_mul(265);
    let word = (word ^ word >> 14).wrapping_mul(21);
    (word ^ word >> 28).wrapping_mul((1 << 31) + 1)
}

/// C++'s `minstd_rand`, drawn from as libstdc++ does.
struct MinStd(u64);

impl MinStd {
    const MODULUS: u64 = (1 << 31) - 1;
    /// The greatest output less the least.
    const SPAN: usize = Self::MODULUS as usize - 2;

    fn new(seed: u32) -> Self {
        Self((u64::from(seed) % Self::MODULUS).max(1))
    }

    /// `bound` is at most `SPAN`, as the budget allows no list that long.
    fn below(&mut self, bound: usize) -> usize {
        loop {
            self.0 = self.0 * 48_271 % Self::MODULUS;
            let draw = (self.0 as usize - 1) / (Self::SPAN / bound);
            if draw < bound {
                return draw;
            }
        }
    }

    fn shuffle(&mut self, items: &mut [Value]) {
        let count = items.len();
        // One draw serves two items, where it has enough bits.
        let pairs =
            if count.saturating_mul(count) <= Self::SPAN { count.saturating_sub(1) / 2 } else { 0 };
        let first_paired = count - 2 * pairs;
        for index in 1..first_paired {
            items.swap(index, self.below(index + 1));
        }
        for index in (first_paired..count).step_by(2) {
            let draw = self.below((index + 1) * (index + 2));
            items.swap(index, draw / (index + 2));
            items.swap(index + 1, draw % (index + 2));
        }
    }
}

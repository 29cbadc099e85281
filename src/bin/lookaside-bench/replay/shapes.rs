//! The sizes and lifetime of each key, which follow from its number alone.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::data::ID_BYTES;

const HOUR: u32 = 3600;
const DAY: u32 = 24 * HOUR;
const MAX_VALUE_BYTES: f64 = 1e6;
/// In a mixed load, the numbers of the popular keys start here.
pub const POPULAR: u32 = 1 << 30;

/// Facebook's ETC pool (Atikoglu et al. 2012): the shares of values of 0 to 14 bytes.
const ETC_SMALL_VALUES: [f64; 15] = [
    0.00536, 0.00047, 0.17820, 0.09239, 0.00018, 0.02740, 0.00065, 0.00606, 0.00023, 0.00837,
    0.00837, 0.08989, 0.00092, 0.00326, 0.01980,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub key_bytes: usize,
    pub value_bytes: usize,
    /// 0 is for ever.
    pub ttl_seconds: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Shapes {
    Etc,
    /// Twitter publishes mean sizes, and the shares of lifetimes (Yang, Yue and Rashmi 2020).
    Twitter52,
    Twitter29,
    Same(Shape),
    /// The sizes of the values below [`POPULAR`], and from there on.
    Mixed(usize, usize),
}

impl Shapes {
    pub const fn lasting(value_bytes: usize) -> Self {
        Self::Same(Shape { key_bytes: 20, value_bytes, ttl_seconds: 0 })
    }

    /// Keeps the keys of different workloads apart on one server.
    pub fn key_letter(self) -> u8 {
        match self {
            Self::Etc => b'e',
            Self::Twitter52 => b't',
            Self::Twitter29 => b'u',
            Self::Same(_) => b's',
            Self::Mixed(..) => b'm',
        }
    }

    pub fn of(self, number: u32) -> Shape {
        let mut random = SmallRng::seed_from_u64(number.into());
        let mut uniform = || random.random_range(f64::EPSILON..1.0);
        match self {
            Self::Same(shape) => shape,
            Self::Mixed(recent, popular) => {
                Self::lasting(if number < POPULAR { recent } else { popular }).of(number)
            }
            Self::Twitter52 => {
                let ttl_seconds = [DAY, 14 * DAY, 12 * HOUR][choose(&[0.65, 0.27], uniform())];
                Shape { key_bytes: 20, value_bytes: 273, ttl_seconds }
            }
            Self::Twitter29 => {
                let ttl_seconds = [HOUR, 2 * HOUR][choose(&[0.67], uniform())];
                Shape { key_bytes: 36, value_bytes: 799, ttl_seconds }
            }
            Self::Etc => {
                // A generalised extreme value distribution, and a generalised Pareto.
                let tail = |x: f64, scale: f64, shape: f64| scale * (x.powf(-shape) - 1.0) / shape;
                let key_bytes = 30.7984 + tail(-uniform().ln(), 8.20449, 0.078688);
                let value_bytes = match choose(&ETC_SMALL_VALUES, uniform()) {
                    bytes @ ..15 => bytes,
                    _ => (15.0 + tail(uniform(), 214.476, 0.348238)).min(MAX_VALUE_BYTES) as usize,
                };
                Shape {
                    key_bytes: (key_bytes as usize).clamp(ID_BYTES, 250),
                    value_bytes,
                    ttl_seconds: 0,
                }
            }
        }
    }
}

/// What the shares leave goes to one more choice.
fn choose(shares: &[f64], mut uniform: f64) -> usize {
    let is_past = |share: &&f64| {
        uniform -= **share;
        uniform >= 0.0
    };
    shares.iter().take_while(is_past).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn etc_sizes_have_the_published_means() {
        let mean = |size: fn(Shape) -> usize| {
            (0..200_000).map(|key| size(Shapes::Etc.of(key))).sum::<usize>() / 200_000
        };
        assert!((35..=36).contains(&mean(|shape| shape.key_bytes)));
        assert!((187..=201).contains(&mean(|shape| shape.value_bytes)));
    }
}

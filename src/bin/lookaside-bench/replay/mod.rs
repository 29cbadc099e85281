//! Counts the misses of a look-aside client, on a trace or a published profile.

mod look_aside;
mod recency;
mod shapes;

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use lzma_rust2::XzReader;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;

use crate::progress;
pub use look_aside::{Access, BATCH, LookAside, Misses};
pub use recency::{Generator, Pattern};
pub use shapes::{Shape, Shapes};

const MAX_TRACE_BYTES: u64 = 4 << 30;

#[derive(Args)]
pub struct Options {
    /// The server's TCP address
    #[arg(short, long, value_name = "HOST:PORT", default_value = "127.0.0.1:11211")]
    server: String,
    /// Keys to read, as big-endian 32-bit numbers, and compressed if it ends in .xz; sizes are ETC's
    #[arg(long, value_name = "FILE", conflicts_with_all = ["profile", "requests", "keys"])]
    trace: Option<PathBuf>,
    /// A workload to generate
    #[arg(long, default_value = "etc")]
    profile: Profile,
    /// How many requests to generate
    #[arg(long, default_value = "5000000")]
    requests: NonZeroU32,
    /// Distinct keys [default: the profile's]
    #[arg(long)]
    keys: Option<NonZeroU32>,
    /// Divide every lifetime by this, so that items expire within a short run
    #[arg(long, value_name = "FACTOR", default_value = "1")]
    speed_up: NonZeroU32,
    /// Print JSON instead of a line
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Profile {
    /// Facebook's ETC sizes, Zipf 0.99 over 1M keys, and a set for 30 gets
    Etc,
    /// Twitter's cluster 52: Zipf 1.21 over 43M keys, 2% updates, lifetimes of days
    Twitter52,
    /// Twitter's cluster 29: Zipf 1.23 over 1M keys, 13% sets, lifetimes of hours
    Twitter29,
}

impl Profile {
    /// The same for every server.
    pub fn accesses(
        self,
        keys: Option<NonZeroU32>,
    ) -> Result<(Shapes, impl Iterator<Item = Access>)> {
        let (shapes, usual_keys, exponent, write_share) = match self {
            Self::Etc => (Shapes::Etc, 1_000_000, 0.99, 1.0 / 31.0),
            Self::Twitter52 => (Shapes::Twitter52, 43_000_000, 1.21, 0.02),
            Self::Twitter29 => (Shapes::Twitter29, 1_070_000, 1.23, 0.13),
        };
        let ranks = Zipf::new(keys.map_or(usual_keys, NonZeroU32::get).into(), exponent)?;
        let mut random = SmallRng::seed_from_u64(1);
        let next = move || {
            let number = random.sample::<f64, _>(ranks) as u32;
            if random.random_bool(write_share) {
                Access::Write(number)
            } else {
                Access::Read(number)
            }
        };
        Ok((shapes, std::iter::repeat_with(next)))
    }
}

pub fn read_trace(path: &Path) -> Result<Vec<u32>> {
    let read = || {
        let file = BufReader::new(File::open(path)?);
        let is_compressed =
            path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("xz"));
        let source: Box<dyn Read> =
            if is_compressed { Box::new(XzReader::new(file, true)) } else { Box::new(file) };
        let mut bytes = Vec::new();
        source.take(MAX_TRACE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_TRACE_BYTES, "it holds more than 4 GiB");
        let (keys, rest) = bytes.as_chunks();
        ensure!(!keys.is_empty(), "it holds no key");
        ensure!(rest.is_empty(), "its {} bytes are not a whole number of 4-byte keys", bytes.len());
        Ok(keys.iter().copied().map(u32::from_be_bytes).collect())
    };
    read().with_context(|| format!("cannot read the trace {}", path.display()))
}

pub fn run(options: &Options) -> Result<()> {
    let (shapes, count, accesses): (_, _, Box<dyn Iterator<Item = Access>>) = match &options.trace {
        Some(path) => {
            let keys = read_trace(path)?;
            (Shapes::Etc, keys.len(), Box::new(keys.into_iter().map(Access::Read)))
        }
        None => {
            let (shapes, accesses) = options.profile.accesses(options.keys)?;
            (shapes, options.requests.get() as usize, Box::new(accesses))
        }
    };
    let mut client = LookAside::connect(&options.server, shapes)?;
    client.speed_up = options.speed_up.get();
    client.run(progress::bar("replaying", count as u64).wrap_iter(accesses.take(count)))?;
    let counts = client.counts;
    let text = match options.json {
        true => serde_json::to_string_pretty(&counts)?,
        false => format!(
            "{} of {} reads missed ({:.2}%); {} writes",
            counts.misses,
            counts.reads,
            counts.percent(),
            counts.writes
        ),
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

//! What load to generate. The flags and the shootout's file have the same names.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::data::{Data, ID_BYTES, Sizes};

const MAX_DATAGRAM_BYTES: usize = 65_000;
/// All but the key and the value of the longest request.
const REQUEST_FRAMING_BYTES: usize = 32;
/// The most that a meta get adds to its key.
const META_FRAMING_BYTES: usize = 11;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    /// get and set
    #[default]
    Text,
    /// mg and ms; a multiget is quiet mg commands and an mn
    Meta,
    /// get and set; a multiget is getkq commands and a noop
    Binary,
}

#[derive(Clone, Debug, Parser, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Workload {
    /// Connections, or UDP sockets; each has one round trip under way
    #[arg(short, long, default_value = "32")]
    pub connections: NonZeroUsize,
    /// Client threads to spread them over
    #[arg(short, long, default_value = "1")]
    pub threads: NonZeroUsize,
    /// Send requests by UDP
    #[arg(long)]
    pub udp: bool,
    /// The commands to send
    #[arg(long, default_value = "text")]
    pub protocol: Protocol,
    /// Connect by TLS
    #[arg(long)]
    pub tls: bool,
    /// Requests in each round trip
    #[arg(long, default_value = "1")]
    pub pipeline: NonZeroUsize,
    /// Keys in each get
    #[arg(long, default_value = "1")]
    pub multiget: NonZeroUsize,
    /// The share of requests that are sets, from 0 to 1
    #[arg(long, default_value = "0")]
    pub set_ratio: f64,
    /// Round trips to start each second, with latency measured from the planned
    /// time [default: each as soon as the last one ends]
    #[arg(long)]
    pub rate: Option<NonZeroU32>,
    /// Distinct keys
    #[arg(long, default_value = "1000000")]
    pub keys: NonZeroU32,
    /// Choose keys by Zipf's law with this exponent [default: uniformly]
    #[arg(long)]
    pub zipf: Option<f64>,
    /// Length of each key, from 8 to 250
    #[arg(long, default_value = "20")]
    pub key_bytes: usize,
    /// Length of each value
    #[arg(long, default_value = "32")]
    pub value_bytes: u32,
    /// Spread the lengths of values evenly from --value-bytes up to this
    #[arg(long)]
    pub max_value_bytes: Option<u32>,
    #[arg(skip)]
    #[serde(skip)]
    pub incompressible: bool,
}

impl Default for Workload {
    fn default() -> Self {
        Self::parse_from([""])
    }
}

impl Workload {
    pub fn check(&self) -> Result<()> {
        ensure!((ID_BYTES..=250).contains(&self.key_bytes), "key-bytes must be from 8 to 250");
        ensure!((0.0..=1.0).contains(&self.set_ratio), "set-ratio must be from 0 to 1");
        ensure!(
            self.zipf.is_none_or(|exponent| exponent.is_finite() && exponent >= 0.0),
            "zipf must be 0 or more"
        );
        ensure!(self.rate.is_none_or(|rate| rate.get() <= 100_000_000), "rate can be at most 100M");
        ensure!(self.threads <= self.connections, "each thread needs a connection");
        let sizes = self.sizes();
        ensure!(sizes.least <= sizes.most, "max-value-bytes is below value-bytes");
        ensure!(sizes.most <= 1 << 30, "a value can be at most 1 GiB");
        ensure!(!(self.udp && self.tls), "UDP cannot carry TLS");
        ensure!(!(self.udp && self.protocol == Protocol::Binary), "the binary protocol needs TCP");

        let framing_bytes = if self.protocol == Protocol::Meta { META_FRAMING_BYTES } else { 1 };
        let get_bytes = self.multiget.get().saturating_mul(self.key_bytes + framing_bytes);
        let set_bytes = if self.set_ratio > 0.0 { self.key_bytes + sizes.most as usize } else { 0 };
        let request_bytes = get_bytes.max(set_bytes).saturating_add(REQUEST_FRAMING_BYTES);
        let fits = request_bytes.saturating_mul(self.pipeline.get()) <= MAX_DATAGRAM_BYTES;
        ensure!(fits || !self.udp, "the requests of one round trip must fit in one datagram");
        Ok(())
    }

    /// Whether a null server can answer it.
    pub fn suits_null_server(&self) -> bool {
        let Sizes { least, most } = self.sizes();
        self.protocol == Protocol::Text && !self.tls && least == most
    }

    /// Whether a null server can answer it without parsing.
    pub fn suits_fixed_reply(&self) -> bool {
        self.suits_null_server() && self.set_ratio == 0.0
    }

    pub fn data(&self) -> Data {
        let new = if self.incompressible { Data::incompressible } else { Data::new };
        new(self.key_bytes, self.sizes())
    }

    pub fn sizes(&self) -> Sizes {
        Sizes { least: self.value_bytes, most: self.max_value_bytes.unwrap_or(self.value_bytes) }
    }
}

pub fn parse_seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(
        !duration.is_zero() && duration.as_secs() <= u32::MAX.into(),
        "it must be a positive number of seconds"
    );
    Ok(duration)
}

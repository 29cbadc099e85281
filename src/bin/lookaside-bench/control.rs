//! A blocking connection for what surrounds a measurement.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use rustls::StreamOwned;

use crate::data::Id;
use crate::replies::{Counts, Expected, Replies};
use crate::tls::Connector;
use crate::workload::{Protocol, Workload};

const TIMEOUT: Duration = Duration::from_secs(10);
const PRELOAD_BATCH_BYTES: usize = 64 << 10;

trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

/// It speaks the text protocol, whatever the load does.
pub struct Control(BufReader<Box<dyn Stream>>);

pub fn connect_tcp(server: &str) -> Result<TcpStream> {
    let stream =
        TcpStream::connect(server).with_context(|| format!("cannot connect to {server}"))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

impl Control {
    pub fn connect(server: &str) -> Result<Self> {
        Self::connect_with(server, None)
    }

    pub fn connect_with(server: &str, tls: Option<&Connector>) -> Result<Self> {
        let mut stream = connect_tcp(server)?;
        Ok(Self(BufReader::new(match tls {
            Some(tls) => Box::new(StreamOwned::new(tls.handshake(&mut stream)?, stream)),
            None => Box::new(stream),
        })))
    }

    pub fn stats(&mut self) -> Result<HashMap<String, String>> {
        self.stats_of("")
    }

    pub fn stats_of(&mut self, group: &str) -> Result<HashMap<String, String>> {
        self.0
            .get_mut()
            .write_all(format!("{}\r\n", ["stats", group].join(" ").trim_end()).as_bytes())?;
        let mut stats = HashMap::new();
        for line in self.0.by_ref().lines() {
            let line = line.context("no reply to stats")?;
            match line.strip_prefix("STAT ").and_then(|stat| stat.split_once(' ')) {
                Some((name, value)) => stats.insert(name.to_owned(), value.to_owned()),
                None => break,
            };
        }
        Ok(stats)
    }

    pub fn stat(&mut self, name: &str) -> Result<f64> {
        Ok(self
            .stats()?
            .get(name)
            .with_context(|| format!("the server has no stat {name}"))?
            .parse()?)
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.get_mut().write_all(bytes).context("cannot send to the server")
    }

    pub fn line(&mut self) -> Result<String> {
        self.0
            .by_ref()
            .lines()
            .next()
            .context("the server closed the connection")?
            .context("no reply")
    }

    /// The next key and value in the reply to a get, or `None` at its end.
    pub fn hit(&mut self) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
        let line = self.line()?;
        let (key, bytes) = match line.split(' ').collect::<Vec<_>>()[..] {
            ["END"] => return Ok(None),
            ["VALUE", key, _, bytes] => (key, bytes.parse::<u32>()? as usize),
            _ => bail!("the server sent a wrong reply: {line:?}"),
        };
        let mut value = vec![0; bytes + 2];
        self.0.read_exact(&mut value).context("no value")?;
        value.truncate(bytes);
        Ok(Some((key.into(), value)))
    }

    /// The CPU time that the server has used, if it says.
    pub fn cpu_seconds(&mut self) -> Option<f64> {
        let stats = self.stats().ok()?;
        ["rusage_user", "rusage_system"]
            .iter()
            .map(|&name| stats.get(name)?.parse::<f64>().ok())
            .sum()
    }

    /// Stores every key of the workload.
    pub fn preload(&mut self, workload: &Workload, progress: &ProgressBar) -> Result<()> {
        let data = workload.data();
        let (mut replies, mut counts) = (Replies::new(Protocol::Text), Counts::default());
        let mut ids = (0..workload.keys.get()).map(Id::new).peekable();
        let mut batch = Vec::new();
        while ids.peek().is_some() {
            batch.clear();
            while let Some(id) = ids.next_if(|_| batch.len() < PRELOAD_BATCH_BYTES) {
                data.write_set(id, &mut batch);
                replies.expected.push_back(Expected::Stored);
            }
            self.0.get_mut().write_all(&batch).context("cannot send sets")?;
            while !replies.expected.is_empty() {
                let bytes = self.0.fill_buf().context("no reply to a set")?;
                ensure!(!bytes.is_empty(), "the server closed the connection");
                replies.receive(bytes, &data, &mut counts)?;
                let count = bytes.len();
                self.0.consume(count);
            }
            progress.set_position(counts.sets);
        }
        Ok(())
    }
}

//! One server with a file, and the look-aside client that fills it.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::file::FlashFile;
use super::{Case, MB, MEMORY_MB};
use crate::replay::{Access, BATCH, LookAside, Misses, Shapes};
use crate::shootout::servers::{self, Contender, Server, Sizing};
use crate::workload::Workload;

/// memcached drops items that arrive faster than it moves them to its file.
pub const PACE_MB: f64 = 100.0;
/// memcached reads values into `-m`, so a larger multiget would evict items.
const BATCH_BYTES: usize = 400 << 10;
const SETTLE_INTERVAL: Duration = Duration::from_millis(200);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Cache {
    pub client: LookAside,
    pub server: Server,
    /// After the server, so that it is removed once the server has gone.
    pub file: FlashFile,
    /// Single uniform gets of the keys that `client` stores.
    pub workload: Workload,
}

impl Cache {
    pub fn start(contender: Contender, case: Case, file_mb: usize) -> Result<Self> {
        let file = FlashFile::new(&case.options.flash_dir)?;
        let flags = ["-o".into(), format!("ext_path={}:{file_mb}M", file.path().display())];
        let sizing = Sizing { memory_mb: MEMORY_MB, threads: 1, connections: 1024, udp: false };
        let (server_cpus, client_cpus) = case.cpus.divide(true);
        servers::run_on(&server_cpus)?;
        let server = Server::cache(contender, sizing, &flags, case.options)?;
        servers::run_on(&client_cpus)?;

        let workload = Workload {
            keys: case.keys.try_into()?,
            value_bytes: case.value_bytes as u32,
            incompressible: true,
            ..Workload::default()
        };
        let mut client =
            LookAside::connect(&server.address.to_string(), Shapes::lasting(case.value_bytes))?;
        client.data = Some(workload.data());
        Ok(Self { client, server, file, workload })
    }

    pub fn stat(&mut self, name: &str) -> Result<f64> {
        self.client.control.stat(name)
    }

    /// Waits after each batch for as long as its sets take at the pace.
    pub fn paced(&mut self, accesses: impl Iterator<Item = Access>) -> Result<Misses> {
        let per_set = Duration::from_secs_f64(f64::from(self.workload.value_bytes) / MB / PACE_MB);
        let (mut accesses, batch) = (accesses.peekable(), self.batch());
        self.client.counts = Misses::default();
        while accesses.peek().is_some() {
            let (start, before) = (Instant::now(), self.client.counts);
            self.client.run(accesses.by_ref().take(batch))?;
            let after = self.client.counts;
            let sets = after.misses + after.writes - before.misses - before.writes;
            // Time that was lost is not made up, which would take a burst.
            thread::sleep((per_set * sets as u32).saturating_sub(start.elapsed()));
        }
        Ok(self.client.counts)
    }

    /// Reads every key, and returns the share that were there.
    pub fn readable_share(&mut self) -> Result<f64> {
        let (keys, batch) = (self.workload.keys.get(), self.batch());
        self.client.counts = Misses::default();
        for first in (0..keys).step_by(batch) {
            self.client.run((first..keys).take(batch).map(Access::ReadOnly))?;
        }
        Ok(1.0 - self.client.counts.misses as f64 / f64::from(keys))
    }

    /// Waits until the server has stopped moving items to its file, and that is on the device.
    pub fn settle(&mut self) -> Result<()> {
        let (start, mut written) = (Instant::now(), None);
        while start.elapsed() < SETTLE_TIMEOUT {
            let now = Some(self.stat("extstore_objects_written")?);
            if now == written {
                break;
            }
            written = now;
            thread::sleep(SETTLE_INTERVAL);
        }
        ensure!(written != Some(0.0), "the server wrote nothing to its file");
        self.file.sync()
    }

    fn batch(&self) -> usize {
        (BATCH_BYTES / self.workload.value_bytes as usize).clamp(1, BATCH)
    }
}

//! What is raced, and where.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::Options;
use super::host::Host;

#[derive(Clone, Serialize)]
pub struct Setting {
    pub lookaside: String,
    pub memcached: String,
    pub pogocache: Option<String>,
    /// The servers'.
    pub machine: String,
    pub link: &'static str,
}

impl Setting {
    pub fn new(options: &Options) -> Result<Self> {
        let host = &options.host;
        let (cpu_info, kernel) = (host.ask("cat", "/proc/cpuinfo")?, host.ask("uname", "-r")?);
        let model =
            cpu_info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let pogocache = options.pogocache.as_ref().map(|program| host.ask(program, "--version"));
        Ok(Self {
            lookaside: version_of(&options.lookaside, host)?,
            memcached: version_of(&options.memcached, host)?,
            pogocache: pogocache.transpose()?.map(|text| text.trim().into()),
            machine: format!(
                "{}, Linux {}",
                model.map_or("an unnamed CPU", |(_, name)| name),
                kernel.split(['-', '\n']).next().unwrap_or_default(),
            ),
            link: host.link(),
        })
    }
}

pub fn version_of(program: &Path, host: &Host) -> Result<String> {
    let text = host.ask(program, "-V")?;
    Ok(text.lines().next().unwrap_or_default().replace("This is nutcracker-", "twemproxy "))
}

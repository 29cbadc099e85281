//! What is raced, and where.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Serialize;

use super::Options;

#[derive(Clone, Serialize)]
pub struct Setting {
    pub lookaside: String,
    pub memcached: String,
    pub machine: String,
}

impl Setting {
    pub fn new(options: &Options) -> Result<Self> {
        let cpu_info = fs::read_to_string("/proc/cpuinfo")?;
        let model =
            cpu_info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let kernel = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
        Ok(Self {
            lookaside: version_of(&options.lookaside)?,
            memcached: version_of(&options.memcached)?,
            machine: format!(
                "{}, Linux {}",
                model.map_or(std::env::consts::ARCH, |(_, name)| name),
                kernel.split('-').next().unwrap_or_default(),
            ),
        })
    }
}

pub fn version_of(program: &Path) -> Result<String> {
    let output = Command::new(program)
        .arg("-V")
        .output()
        .with_context(|| format!("cannot run {}", program.display()))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    Ok(text.lines().next().unwrap_or_default().replace("This is nutcracker-", "twemproxy "))
}

//! What an experiment has found, and its places in the page.

use std::fs;

use anyhow::{Context, Result};

use crate::chart::{self, Panel};

const PAGE: &str = "docs/paper.md";
const CHARTS: &str = "perf/paper";
const END: &str = "<!-- end -->";

pub struct Report {
    /// For the table at the top: off, on, and the verdict.
    pub summary: Option<[String; 3]>,
    pub panels: Vec<Panel>,
    /// In these two, ` | ` parts the cells.
    pub heading: &'static str,
    pub rows: Vec<String>,
}

pub fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

impl Report {
    pub fn table(&self) -> String {
        let rule = "--:|".repeat(self.heading.matches(" | ").count());
        let rows: String = self.rows.iter().map(|row| format!("| {row} |\n")).collect();
        format!("| {} |\n|---|{rule}\n{rows}", self.heading)
    }

    pub fn publish(&self, name: &str) -> Result<()> {
        fs::create_dir_all(CHARTS)?;
        fs::write(format!("{CHARTS}/{name}.svg"), chart::draw(&self.panels)?)?;
        let mut page = fs::read_to_string(PAGE)?;
        if let Some(cells) = &self.summary {
            replace(&mut page, &format!("{name} summary"), &cells.join(" | "))?;
        }
        let block = format!(
            "\n![{}](../{CHARTS}/{name}.svg)\n\n{}\n<sub>`scripts/paper {name}` on {}</sub>\n",
            self.panels[0].title,
            self.table(),
            machine()?
        );
        replace(&mut page, name, &block)?;
        Ok(fs::write(PAGE, page)?)
    }
}

fn replace(page: &mut String, label: &str, text: &str) -> Result<()> {
    let mark = format!("<!-- {label} -->");
    let start = page.find(&mark).with_context(|| format!("{PAGE} has no {mark}"))? + mark.len();
    let length = page[start..].find(END).with_context(|| format!("{mark} has no {END}"))?;
    page.replace_range(start..start + length, text);
    Ok(())
}

fn machine() -> Result<String> {
    let cpu_info = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpu_info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let kernel = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    Ok(format!(
        "{} CPUs of {}, Linux {}{}",
        std::thread::available_parallelism()?,
        model.map_or(std::env::consts::ARCH, |(_, name)| name),
        kernel.split('-').next().unwrap_or_default(),
        if cfg!(debug_assertions) { ", in a debug build" } else { "" },
    ))
}

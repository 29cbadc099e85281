//! The tables of a report.

use std::fmt::Write;

/// A figure for lookaside, and one for its peer.
pub type Pair = [f64; 2];

pub struct Section {
    pub text: String,
    pub chart: Option<String>,
}

impl Section {
    pub fn new(title: &str, method: &str, columns: &[&str]) -> Self {
        let rule = "|--:".repeat(columns.len() - 1);
        let text =
            format!("\n## {title}\n\n{method}\n\n| {} |\n|---{rule}|\n", columns.join(" | "));
        Self { text, chart: None }
    }

    pub fn row(&mut self, cells: &[String]) {
        let _ = writeln!(self.text, "| {} |", cells.join(" | "));
    }
}

pub fn pair([ours, theirs]: Pair, decimals: usize) -> String {
    format!("{ours:.decimals$} / {theirs:.decimals$}")
}

pub fn verdict(target: &str, is_met: bool) -> String {
    format!("{target}: {}", if is_met { "met" } else { "**missed**" })
}

/// To hundredths, so that a near miss does not look like its target.
pub fn round_down(ratio: f64) -> f64 {
    (ratio * 100.0).floor() / 100.0
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

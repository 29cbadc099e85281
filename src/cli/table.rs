//! One frame of `lookaside top`.

use std::collections::HashMap;

use super::poller::{Figures, View};

const HOT_KEYS: usize = 10;
const FAMILIES: usize = 8;
const CELL_WIDTH: usize = 6;

type Column = (&'static str, fn(&Figures) -> String);

const COLUMNS: [Column; 9] = [
    ("GET/S", |it| short(it.rate("cmd_get"))),
    ("HITS", |it| share(it.rate("get_hits"), it.rate("cmd_get"))),
    ("SET/S", |it| short(it.rate("cmd_set"))),
    ("DEL/S", |it| short(it.rate("delete_hits") + it.rate("delete_misses"))),
    ("EVIC/S", |it| short(it.rate("evictions"))),
    ("ITEMS", |it| short(it.level("curr_items"))),
    ("MEMORY", |it| share(it.level("bytes") + it.level("hash_bytes"), it.level("limit_maxbytes"))),
    ("CONNS", |it| short(it.level("curr_connections"))),
    ("CPU", |it| share(it.rate("rusage_user") + it.rate("rusage_system"), it.level("threads"))),
];

const FAMILY_COLUMNS: [Column; 5] = [
    ("BYTES", |it| short(it.level("bytes"))),
    ("ITEMS", |it| short(it.level("items"))),
    ("GET/S", |it| short(it.rate("hits") + it.rate("misses"))),
    ("HITS", |it| share(it.rate("hits"), it.rate("hits") + it.rate("misses"))),
    ("EVIC/S", |it| short(it.rate("evictions"))),
];

/// For a router or a pipeline, which have these stats.
const REMARKS: [(&str, &str); 3] = [
    ("num_servers_down", "down"),
    ("router_spool_depth", "spooled"),
    ("pipeline_lag_ms", "ms behind"),
];

/// If the servers do not all fit, those in trouble and the busiest are shown.
pub fn lines(views: &[View], max_lines: usize) -> Vec<String> {
    let width = views.iter().map(|(name, _)| name.len()).max().unwrap_or(0).max("SERVER".len());
    let row = |name: &str, cells: [String; COLUMNS.len()]| {
        let cells = cells.map(|cell| format!(" {cell:>CELL_WIDTH$}"));
        format!("{name:width$}{}", cells.concat())
    };
    let mut total = Figures::default();
    views.iter().flat_map(|(_, figures)| figures).for_each(|figures| total.add(figures));
    let mut below = Vec::new();
    if views.len() > 1 {
        below.push(row("total", COLUMNS.map(|(_, cell)| cell(&total))));
    }
    below.extend(curve_lines(&total));
    below.extend(family_lines(&total.families, FAMILIES.min(max_lines / 6)));
    below.extend(hot_key_lines(total.hot_keys, HOT_KEYS.min(max_lines / 6)));

    let (mut views, room) = (Vec::from_iter(views), max_lines.saturating_sub(below.len() + 1));
    if views.len() > room {
        let load = |(_, it): &View| it.as_ref().map_or(f64::MAX, |it| it.rate("cmd_get"));
        views.sort_by(|first, second| load(second).total_cmp(&load(first)));
        views.truncate(room);
    }
    let servers = views.into_iter().map(|(name, figures)| match figures {
        Ok(figures) => row(name, COLUMNS.map(|(_, cell)| cell(figures))) + &figures.remarks(),
        Err(cause) => format!("{name:width$}  {cause}"),
    });
    let heading = row("SERVER", COLUMNS.map(|(name, _)| name.into()));
    [heading].into_iter().chain(servers).chain(below).collect()
}

fn curve_lines(total: &Figures) -> Vec<String> {
    let factor = |size: &str| size.trim_end_matches('x').parse().unwrap_or(f64::MAX);
    let mut points = Vec::from_iter(&total.curve_misses);
    points.sort_by(|first, second| factor(first.0).total_cmp(&factor(second.0)));
    let point = |(size, misses): &(&String, &f64)| {
        format!("  {size} {}", share(**misses, total.curve_reads))
    };
    let line = format!("MISSES BY MEMORY{}", String::from_iter(points.iter().map(point)));
    [String::new(), line].into_iter().filter(|_| !points.is_empty()).collect()
}

/// Those that take the most memory.
fn family_lines(families: &HashMap<String, Figures>, count: usize) -> Vec<String> {
    let row = |name: &str, cells: [String; FAMILY_COLUMNS.len()]| {
        cells.map(|cell| format!("{cell:>CELL_WIDTH$} ")).concat() + name
    };
    let mut families = Vec::from_iter(families);
    families.sort_by(|(first_name, first), (second_name, second)| {
        second.level("bytes").total_cmp(&first.level("bytes")).then(first_name.cmp(second_name))
    });
    let rows =
        families.iter().map(|(name, it)| row(name, FAMILY_COLUMNS.map(|(_, cell)| cell(it))));
    let heading = [String::new(), row("FAMILY", FAMILY_COLUMNS.map(|(name, _)| name.into()))];
    heading.into_iter().filter(|_| !families.is_empty()).chain(rows.take(count)).collect()
}

fn hot_key_lines(rates: HashMap<String, f64>, count: usize) -> Vec<String> {
    let mut rates = Vec::from_iter(rates);
    rates.sort_by(|first, second| second.1.total_cmp(&first.1).then(first.0.cmp(&second.0)));
    let keys = rates.iter().map(|(key, rate)| format!("{:>CELL_WIDTH$} {key}", short(*rate)));
    let heading = [String::new(), format!("{:>CELL_WIDTH$} HOT KEY", "REQ/S")];
    heading.into_iter().filter(|_| !rates.is_empty()).chain(keys.take(count)).collect()
}

impl Figures {
    fn level(&self, stat: &str) -> f64 {
        self.levels.get(stat).copied().unwrap_or(0.0)
    }

    fn rate(&self, stat: &str) -> f64 {
        self.rates.get(stat).copied().unwrap_or(0.0)
    }

    fn remarks(&self) -> String {
        let remark = |(stat, words)| Some(format!("  {} {words}", short(*self.levels.get(stat)?)));
        REMARKS.into_iter().filter_map(remark).collect()
    }

    fn add(&mut self, other: &Self) {
        let sums = [&mut self.levels, &mut self.rates, &mut self.hot_keys, &mut self.curve_misses];
        let parts = [&other.levels, &other.rates, &other.hot_keys, &other.curve_misses];
        for (sum, part) in sums.into_iter().zip(parts) {
            part.iter().for_each(|(name, number)| *sum.entry(name.clone()).or_default() += number);
        }
        for (name, family) in &other.families {
            self.families.entry(name.clone()).or_default().add(family);
        }
        self.curve_reads += other.curve_reads;
    }
}

fn short(number: f64) -> String {
    match [(1e9, 'G'), (1e6, 'M'), (1e3, 'k')].into_iter().find(|(unit, _)| number >= *unit) {
        Some((unit, letter)) => format!("{:.1}{letter}", number / unit),
        None => format!("{number:.0}"),
    }
}

fn share(part: f64, whole: f64) -> String {
    if whole > 0.0 { format!("{:.1}%", 100.0 * part / whole) } else { "-".into() }
}

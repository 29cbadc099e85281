//! Latency against offered load.

use std::num::NonZeroU32;

use anyhow::Result;
use indicatif::ProgressBar;
use plotters::prelude::*;

use super::chart::{BLUE, FONT, ORANGE};
use super::section::{Pair, Section, median, pair};
use super::servers::{self, Contender, Cpus, Server, Sizing};
use super::setting::Setting;
use super::{Options, generators, take_turns};
use crate::report::Report;
use crate::workload::Workload;

const SIZING: Sizing = Sizing { memory_mb: 512, threads: 1, connections: 1024, udp: false };
/// Of the most that lookaside serves.
const SHARES: [f64; 8] = [0.05, 0.1, 0.15, 0.25, 0.4, 0.55, 0.7, 0.85];
/// Keys in a get, and connections.
const SHAPES: [(usize, usize); 2] = [(1, 128), (24, 32)];

/// Thousands of keys a second, and the p99 in microseconds.
type Curve = (String, Vec<(f64, Pair)>);

pub fn run(options: &Options, setting: &Setting, cpus: Cpus) -> Result<String> {
    let (server_cpus, client_cpus) = cpus.divide(true);
    servers::run_on(&server_cpus)?;
    let start = |contender| Server::cache(contender, SIZING, &[], options);
    let servers = [start(Contender::Lookaside)?, start(Contender::Memcached)?];
    servers::run_on(&client_cpus)?;

    let Setting { lookaside, memcached, machine, link, .. } = setting;
    let mut text = format!(
        "# {lookaside} and {memcached} at a given load\n\n\
         Written by `scripts/shootout --part load` on {machine}, {link}. Each server has one core.\n\
         Each figure is the median of {} alternating rounds. Pairs are lookaside / memcached.\n\n\
         ![The 99th percentile of latency against offered load](load.svg)\n",
        options.rounds
    );
    let mut curves = Vec::new();
    for shape in SHAPES {
        let (section, curve) = sweep(&servers, shape, options)?;
        text += &section.text;
        curves.push(curve);
    }
    text += &generators::memcaslap(&servers, options)?.text;
    if let Some(program) = &options.memtier {
        text += &generators::memtier(program, &servers, options)?.text;
    }
    options.write("load.svg", &draw(&curves)?)?;
    Ok(text)
}

fn sweep(
    servers: &[Server],
    (keys, connections): (usize, usize),
    options: &Options,
) -> Result<(Section, Curve)> {
    let title = format!("{connections} connections, {keys}-key gets");
    let mut section = Section::new(
        &title,
        "Latency counts from the planned time of each get, so a server that falls behind builds a queue.",
        &["Thousands of keys a second offered", "Served", "p50 (µs)", "p99 (µs)"],
    );
    let unpaced = Workload {
        multiget: keys.try_into()?,
        connections: connections.try_into()?,
        ..Workload::default()
    };
    let measure = |workload: &Workload| {
        let reports = take_turns(servers, workload, options, &ProgressBar::hidden())?;
        anyhow::Ok(move |figure: fn(&Report) -> f64| {
            [0, 1].map(|side| median(reports[side].iter().map(figure)))
        })
    };
    let ([most, _], mut points) = (measure(&unpaced)?(|it| it.keys_per_second), Vec::new());
    for offered in SHARES.map(|share| share * most) {
        let rate = NonZeroU32::new((offered / keys as f64) as u32);
        let medians = measure(&Workload { rate, ..unpaced.clone() })?;
        let p99 = medians(|it| it.latency_us.p99);
        section.row(&[
            format!("{:.0}", offered / 1e3),
            pair(medians(|it| it.keys_per_second / 1e3), 0),
            pair(medians(|it| it.latency_us.p50), 0),
            pair(p99, 0),
        ]);
        points.push((offered / 1e3, p99));
    }
    Ok((section, (title, points)))
}

fn draw(curves: &[Curve]) -> Result<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (900, 340)).into_drawing_area();
    area.fill(&WHITE)?;
    let title =
        "p99 (µs) against thousands of keys a second: lookaside in blue, memcached in orange";
    let panels = area.titled(title, (FONT, 19))?.split_evenly((1, curves.len()));
    for (panel, (name, points)) in panels.iter().zip(curves) {
        let widest = points.iter().map(|point| point.0).fold(0.0, f64::max);
        let highest = points.iter().flat_map(|point| point.1).fold(0.0, f64::max);
        let mut chart = ChartBuilder::on(panel)
            .caption(name, (FONT, 17))
            .margin(12)
            .x_label_area_size(22)
            .y_label_area_size(56)
            .build_cartesian_2d(0.0..widest * 1.05, (10.0..highest * 2.0).log_scale())?;
        let whole = |number: &f64| format!("{number:.0}");
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).x_labels(6).x_label_formatter(&whole).y_label_formatter(&whole);
        mesh.label_style((FONT, 14)).draw()?;
        for (side, colour) in [BLUE, ORANGE].into_iter().enumerate() {
            let points = points.iter().map(|&(offered, p99)| (offered, p99[side]));
            chart.draw_series(
                LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3),
            )?;
        }
    }
    area.present()?;
    drop((panels, area));
    Ok(svg)
}

//! Misses against memory, with a panel for each workload.

use anyhow::Result;
use plotters::prelude::*;

use super::Pair;
use crate::shootout::chart::{BLUE, FONT, ORANGE};

const COLUMNS: usize = 3;
const PANEL: (u32, u32) = (300, 240);

pub struct Curve {
    pub name: String,
    pub first_reads_percent: f64,
    /// Megabytes, and the percentages of reads that missed.
    pub points: Vec<(usize, Pair)>,
}

pub fn draw(curves: &[Curve]) -> Result<String> {
    let mut svg = String::new();
    let rows = curves.len().div_ceil(COLUMNS).max(1);
    let size = (PANEL.0 * COLUMNS as u32, PANEL.1 * rows as u32 + 30);
    let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    area.fill(&WHITE)?;
    let title = "Reads that miss (%) against -m (MB): lookaside in blue, memcached in orange";
    for (panel, curve) in
        area.titled(title, (FONT, 19))?.split_evenly((rows, COLUMNS)).iter().zip(curves)
    {
        let widest = curve.points.iter().map(|point| point.0).max().unwrap_or(0) as f64;
        let highest = curve.points.iter().flat_map(|point| point.1).fold(0.0, f64::max);
        let mut chart = ChartBuilder::on(panel)
            .caption(&curve.name, (FONT, 17))
            .margin(10)
            .x_label_area_size(22)
            .y_label_area_size(36)
            .build_cartesian_2d(16.0..widest + 8.0, 0.0..highest * 1.1)?;
        let whole = |megabytes: &f64| format!("{megabytes:.0}");
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(6)
            .y_labels(6)
            .x_label_formatter(&whole)
            .label_style((FONT, 14))
            .draw()?;
        for (side, colour) in [BLUE, ORANGE].into_iter().enumerate() {
            let points = curve
                .points
                .iter()
                .map(|&(megabytes, percents)| (megabytes as f64, percents[side]));
            chart.draw_series(
                LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3),
            )?;
        }
    }
    area.present()?;
    drop(area);
    Ok(svg)
}

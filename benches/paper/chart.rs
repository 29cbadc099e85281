//! Line charts, side by side, each with its legend below.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

const WIDTH: u32 = 900;
const PLOT_HEIGHT: u32 = 290;
const LEGEND_ROW_HEIGHT: u32 = 20;
const FONT: &str = "sans-serif";
pub const OFF: RGBColor = RGBColor(0xdd, 0x8a, 0x2e);
pub const ON: RGBColor = RGBColor(0x2b, 0x6c, 0xb0);
pub const OTHER: RGBColor = RGBColor(0x2f, 0x85, 0x5a);
pub const FOURTH: RGBColor = RGBColor(0x80, 0x5a, 0xd5);
pub const FIFTH: RGBColor = RGBColor(0x71, 0x80, 0x96);
/// A line with more points than this does not mark them.
const MARKED_POINTS: usize = 20;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scale {
    /// From zero.
    Linear,
    /// It leaves out zero.
    Log,
}

pub struct Panel {
    pub title: &'static str,
    x_name: &'static str,
    scales: [Scale; 2],
    lines: Vec<Line>,
}

struct Line {
    name: String,
    colour: RGBColor,
    /// As placed by the scales.
    points: Vec<(f64, f64)>,
}

impl Scale {
    fn place(self, value: f64) -> f64 {
        if self == Self::Log { value.log10() } else { value }
    }

    fn range(self, places: impl Iterator<Item = f64> + Clone) -> Range<f64> {
        let least = places.clone().fold(f64::MAX, f64::min);
        let greatest = places.fold(f64::MIN, f64::max);
        match self {
            Self::Linear => 0.0..if greatest > 0.0 { greatest * 1.05 } else { 1.0 },
            Self::Log => least.floor()..greatest.ceil().max(least.floor() + 1.0),
        }
    }

    fn tick_count(self, range: &Range<f64>) -> usize {
        if self == Self::Log { (range.end - range.start) as usize + 1 } else { 7 }
    }

    fn label(self, place: f64) -> String {
        let value = if self == Self::Log { 10f64.powf(place) } else { place };
        let (value, unit) = if value >= 1e4 { (value / 1e3, "k") } else { (value, "") };
        format!("{}{unit}", (value * 1e4).round() / 1e4)
    }
}

impl Panel {
    /// The title names the vertical axis. The scales are those of x and y.
    pub fn new(title: &'static str, x_name: &'static str, scales: [Scale; 2]) -> Self {
        Self { title, x_name, scales, lines: Vec::new() }
    }

    pub fn add(
        &mut self,
        name: &str,
        colour: RGBColor,
        points: impl IntoIterator<Item = (f64, f64)>,
    ) {
        let placed =
            points.into_iter().map(|(x, y)| (self.scales[0].place(x), self.scales[1].place(y)));
        let points = placed.filter(|(x, y)| x.is_finite() && y.is_finite()).collect();
        self.lines.push(Line { name: name.into(), colour, points });
    }

    fn draw_plot(&self, area: &Area) -> Result<()> {
        let points = self.lines.iter().flat_map(|line| &line.points);
        let [x_scale, y_scale] = self.scales;
        let x_range = x_scale.range(points.clone().map(|point| point.0));
        let y_range = y_scale.range(points.map(|point| point.1));
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, (FONT, 19))
            .margin(10)
            .margin_right(24)
            .x_label_area_size(42)
            .y_label_area_size(48)
            .build_cartesian_2d(x_range.clone(), y_range.clone())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(x_scale.tick_count(&x_range))
            .y_labels(y_scale.tick_count(&y_range))
            .x_label_formatter(&|&place| x_scale.label(place))
            .y_label_formatter(&|&place| y_scale.label(place))
            .label_style((FONT, 15))
            .x_desc(self.x_name)
            .draw()?;
        for (index, Line { colour, points, .. }) in self.lines.iter().enumerate() {
            // Each is thinner than the last, so that lines which coincide all show.
            let width = (self.lines.len() - index) as u32 + 1;
            let mark_size = if points.len() <= MARKED_POINTS { width + 1 } else { 0 };
            let series = LineSeries::new(points.clone(), colour.filled().stroke_width(width));
            chart.draw_series(series.point_size(mark_size))?;
        }
        Ok(())
    }

    fn draw_legend(&self, area: &Area) -> Result<()> {
        for (row, line) in (0..).zip(&self.lines) {
            let y = row * LEGEND_ROW_HEIGHT as i32;
            area.draw(&Rectangle::new([(58, y + 4), (78, y + 8)], line.colour.filled()))?;
            area.draw_text(&line.name, &(FONT, 16).into(), (86, y))?;
        }
        Ok(())
    }
}

pub fn draw(panels: &[Panel]) -> Result<String> {
    let mut svg = String::new();
    let legend_rows = panels.iter().map(|panel| panel.lines.len()).max().unwrap_or(0) as u32;
    let size = (WIDTH, PLOT_HEIGHT + LEGEND_ROW_HEIGHT * legend_rows + 6);
    let whole = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    whole.fill(&WHITE)?;
    for (area, panel) in whole.split_evenly((1, panels.len())).iter().zip(panels) {
        let (plot, legend) = area.split_vertically(PLOT_HEIGHT);
        panel.draw_plot(&plot)?;
        panel.draw_legend(&legend)?;
    }
    whole.present()?;
    drop(whole);
    Ok(svg)
}

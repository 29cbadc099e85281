//! The ratios as a bar chart.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::Placement;
use super::results::Results;

const WIDTH: u32 = 960;
const ROW_HEIGHT: u32 = 26;
const NAMES_WIDTH: u32 = 400;
pub const FONT: &str = "sans-serif";
pub const BLUE: RGBColor = RGBColor(0x2b, 0x6c, 0xb0);
pub const ORANGE: RGBColor = RGBColor(0xdd, 0x8a, 0x2e);

pub fn draw(results: &Results) -> Result<String> {
    let mut svg = String::new();
    draw_into(&mut svg, results)?;
    Ok(svg)
}

fn draw_into(svg: &mut String, results: &Results) -> Result<()> {
    let rows = results.outcomes.len() as u32;
    let area = SVGBackend::with_string(svg, (WIDTH, 110 + ROW_HEIGHT * rows)).into_drawing_area();
    area.fill(&WHITE)?;
    let widest =
        results.outcomes.iter().map(|outcome| outcome.ratios()[2]).fold(1.0, f64::max) * 1.12;
    let mut chart = ChartBuilder::on(&area)
        .caption(
            format!("{} against {}", results.setting.lookaside, results.setting.memcached),
            (FONT, 22),
        )
        .margin(12)
        .margin_left(NAMES_WIDTH)
        .x_label_area_size(44)
        .build_cartesian_2d(0.0..widest, f64::from(rows)..0.0)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(0)
        .label_style((FONT, 15))
        .x_desc(
            "times better: CPU a key on one core (blue), throughput on two shared cores (orange)",
        )
        .draw()?;

    let text = |side| TextStyle::from((FONT, 16)).pos(Pos::new(side, VPos::Center));
    for (row, outcome) in results.outcomes.iter().enumerate() {
        let (middle, [least, ratio, greatest]) = (row as f64 + 0.5, outcome.ratios());
        let colour = if outcome.load.placement == Placement::Apart { BLUE } else { ORANGE };
        let plot = chart.plotting_area();
        plot.draw(&Rectangle::new(
            [(0.0, middle - 0.35), (ratio, middle + 0.35)],
            colour.filled(),
        ))?;
        plot.draw(&PathElement::new([(least, middle), (greatest, middle)], BLACK))?;
        let (x, y) = chart.backend_coord(&(greatest, middle));
        area.draw_text(&format!("{ratio:.2}×"), &text(HPos::Left), (x + 6, y))?;
        area.draw_text(&outcome.load.name, &text(HPos::Right), (NAMES_WIDTH as i32 - 8, y))?;
    }
    chart.plotting_area().draw(&PathElement::new([(1.0, 0.0), (1.0, f64::from(rows))], BLACK))?;
    Ok(area.present()?)
}

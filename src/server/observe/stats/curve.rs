//! `stats mrc`: the miss-ratio curve.

use super::lines::Lines;
use crate::store::Curve;

pub fn report(curve: &Curve, lines: &mut Lines) {
    lines.stat("seconds", curve.seconds);
    lines.stat("reads", curve.totals.reads);
    lines.stat("misses", curve.totals.misses);
    for point in &curve.points {
        let name = |field: &str| format!("{field}_{}x", point.factor);
        lines.stat(name("bytes"), point.memory_bytes);
        if let Some(ratio) = point.miss_ratio {
            lines.stat(name("miss_ratio"), format_args!("{ratio:.4}"));
        }
        lines.stat(name("sample_rate"), format_args!("{:.6}", point.sample_rate));
    }
}

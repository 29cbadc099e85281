//! What the pipeline adds to `stats`, and `stats pipeline`.

use super::lines::Lines;
use super::table::StatTable;
use crate::base::counts::StatName;
use crate::invalidation::{DEADLINES, Pipeline, PipelineCounter};
use crate::protocol::{escaped, printable};

pub fn add_rows(pipeline: &Pipeline, table: &mut StatTable) {
    let status = &pipeline.status;
    table.gauge(
        StatName::new("pipeline_connected")
            .metric("pipeline_connected", "1 while the database is followed"),
        status.is_connected(),
    );
    table.gauge("pipeline_lag_ms", status.lag().unwrap_or_else(|| status.age()).as_millis());
    table.gauge(
        StatName::new("pipeline_suspended_rules").metric(
            "pipeline_suspended_rules",
            "Templates whose keys miss because the log may leave their changes out",
        ),
        status.suspended_rules(),
    );
    PipelineCounter::ALL
        .iter()
        .for_each(|&(counter, name)| table.counter(name, status.get(counter)));
}

pub fn report(pipeline: &Pipeline, lines: &mut Lines) {
    let (position, lanes) = pipeline.report().unwrap_or_else(|| ("none".into(), Vec::new()));
    lines.stat("database", printable(pipeline.plan().source.database.to_string().as_bytes()));
    lines.stat("position", position);
    let ratio =
        |part, whole| pipeline.status.get(part) as f64 / pipeline.status.get(whole).max(1) as f64;
    lines.stat(
        "deletes_per_packet",
        format_args!("{:.1}", ratio(PipelineCounter::Deletes, PipelineCounter::Packets)),
    );
    lines.stat(
        "hit_share",
        format_args!("{:.3}", ratio(PipelineCounter::Hits, PipelineCounter::Deletes)),
    );
    // With nothing to go by, no share is shown.
    let mut share = |name: &str, part: u64, rest: u64| {
        if part + rest > 0 {
            lines.stat(name, format_args!("{:.6}", part as f64 / (part + rest) as f64));
        }
    };
    let count = |count| pipeline.status.get(count);
    let unanswered = count(PipelineCounter::Unanswered);
    share("answered_share", count(PipelineCounter::Looks).saturating_sub(unanswered), unanswered);
    for (seconds, gone, left) in DEADLINES {
        share(&format!("gone_within_{seconds}s"), count(gone), count(left));
    }
    for lane in lanes {
        lines.stat(format_args!("{}:backlog_bytes", lane.name), lane.backlog_bytes);
        lines.stat(format_args!("{}:lag_ms", lane.name), lane.lag.as_millis());
    }
    for template in &pipeline.plan().source.templates {
        let (counts, name) = (pipeline.status.template_counts(template), template.to_string());
        lines.stat(format_args!("{}:deletes", escaped(name.as_bytes())), counts.deletes);
        lines.stat(format_args!("{}:hits", escaped(name.as_bytes())), counts.hits);
    }
}

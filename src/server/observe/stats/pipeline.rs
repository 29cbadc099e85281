//! What the pipelines add to `stats`, and `stats pipeline`.

use std::fmt::Display;

use super::lines::Lines;
use super::table::StatTable;
use crate::base::counts::StatName;
use crate::invalidation::{DEADLINES, Pipeline, PipelineCounter, Pipelines};
use crate::protocol::{escaped, printable};

pub fn add_rows(pipelines: &Pipelines, table: &mut StatTable) {
    table.gauge(
        StatName::new("pipeline_connected")
            .metric("pipeline_connected", "1 while every database is followed"),
        !pipelines.any(|status| !status.is_connected()),
    );
    table.gauge("pipeline_lag_ms", pipelines.lag().as_millis());
    table.gauge(
        StatName::new("pipeline_suspended_rules").metric(
            "pipeline_suspended_rules",
            "Templates whose keys miss because the log may leave their changes out",
        ),
        pipelines.suspended_rules(),
    );
    PipelineCounter::ALL
        .iter()
        .for_each(|&(counter, name)| table.counter(name, pipelines.totals.get(counter)));
}

pub fn report(pipelines: &Pipelines, lines: &mut Lines) {
    let (all, count) = (pipelines.all(), |count| pipelines.totals.get(count));
    for pipeline in all.iter() {
        report_database(pipeline, all.len() > 1, lines);
    }
    let ratio = |part, whole| count(part) as f64 / count(whole).max(1) as f64;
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
    let unanswered = count(PipelineCounter::Unanswered);
    share("answered_share", count(PipelineCounter::Looks).saturating_sub(unanswered), unanswered);
    for (seconds, gone, left) in DEADLINES {
        share(&format!("gone_within_{seconds}s"), count(gone), count(left));
    }
    for lane in pipelines.lanes() {
        lines.stat(format_args!("{}:backlog_bytes", lane.name), lane.backlog_bytes);
        lines.stat(format_args!("{}:lag_ms", lane.name), lane.lag.as_millis());
    }
    for (pipeline, plan) in all.iter().map(|pipeline| (pipeline, pipeline.plan())) {
        for template in &plan.source.templates {
            let (counts, name) =
                (pipeline.status.template_counts(template), plan.source.name.qualify(template));
            lines.stat(format_args!("{}:deletes", escaped(name.as_bytes())), counts.deletes);
            lines.stat(format_args!("{}:hits", escaped(name.as_bytes())), counts.hits);
        }
    }
}

fn report_database(pipeline: &Pipeline, is_one_of_several: bool, lines: &mut Lines) {
    let (plan, status) = (pipeline.plan(), &pipeline.status);
    let (name, url) = (&plan.source.name, plan.source.database.to_string());
    let (url, position) = (printable(url.as_bytes()), pipeline.position().unwrap_or("none".into()));
    if name.given().is_none() {
        lines.stat("database", &url);
        lines.stat("position", &position);
    }
    if name.given().is_some() || is_one_of_several {
        let mut stat =
            |field, value: &dyn Display| lines.stat(format_args!("database:{name}:{field}"), value);
        stat("url", &url);
        stat("position", &position);
        stat("connected", &u8::from(status.is_connected()));
        stat("lag_ms", &status.lag_or_age().as_millis());
        stat("gaps", &status.get(PipelineCounter::Gaps));
        stat("suspended_rules", &status.suspended_rules());
    }
}

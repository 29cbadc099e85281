//! Every metric, in Prometheus's text format.

use std::fmt::{Display, Write};

use crate::base::histogram::{Histogram, Summary};
use crate::invalidation::{
    DEADLINES, LaneReport, PipelineCounter, PipelineStatus, Pipelines, TemplateCounts,
};
use crate::router::ServerReport;
use crate::server::mailbox::{Mailbox, Mailboxes};
use crate::server::observe::counters::Counter;
use crate::server::observe::families::{Census, Figure};
use crate::server::observe::stats::{StatSources, StatValue};
use crate::server::observe::telemetry::CoreTelemetry;
use crate::server::roles::RouterRole;

/// The text so far. A metric whose name ends in `_total` is a counter.
#[derive(Default)]
struct Families(String);

pub fn text(sources: &StatSources) -> String {
    let mut families = Families::default();
    let version = [(env!("CARGO_PKG_VERSION"), 1.0)];
    families.add_by("version", "build_info", "The version of the program", version);
    for (name, value) in sources.table(sources.clock.now().seconds()).0 {
        if let (Some((name, help)), StatValue::Counter(number) | StatValue::Gauge(number)) =
            (name.metric, value)
        {
            families.add(name, help, number);
        }
    }
    of_cores(&sources.telemetry.cores, sources.mailboxes, &mut families);
    if sources.has_all_items() {
        if !sources.store.has_flash() {
            of_curve(sources, &mut families);
        }
        if sources.settings.has_family_metrics {
            of_key_families(sources, &mut families);
        }
    }
    sources.role.router().inspect(|role| of_router(role, &mut families));
    sources.pipeline.inspect(|host| of_pipelines(&host.pipelines, &mut families));
    families.0
}

fn of_cores(cores: &[CoreTelemetry], mailboxes: &Mailboxes, families: &mut Families) {
    let cpu_seconds = cores.iter().map(|core| core.heartbeat.cpu_time().as_secs_f64());
    families.add_by(
        "core",
        "core_cpu_seconds_total",
        "CPU time of the core's thread",
        cpu_seconds.enumerate(),
    );
    let connections = mailboxes.all().iter().map(Mailbox::open_connections);
    families.add_by(
        "core",
        "core_connections",
        "Open connections of the core",
        connections.enumerate(),
    );
    let bytes = cores.iter().map(|core| core.counters.get(Counter::BytesRead));
    families.add_by(
        "core",
        "core_received_bytes_total",
        "Input that the core has read",
        bytes.enumerate(),
    );
    families.add_histogram(
        "service_duration_seconds",
        "From a core's waking with a client's input until it has acted on it",
        Histogram::sum(cores.iter().map(|core| &*core.turns)),
    );
}

fn of_curve(sources: &StatSources, families: &mut Families) {
    let curve = sources.store.curve().report(sources.telemetry.read_totals(), sources.clock.now());
    families.add_by(
        "size",
        "estimated_miss_ratio",
        "The part of the recent reads that would miss at this multiple of -m",
        curve.points.iter().filter_map(|it| Some((format!("{}x", it.factor), it.miss_ratio?))),
    );
}

fn of_key_families(sources: &StatSources, families: &mut Families) {
    let (store, now) = (sources.store, sources.clock.now().seconds());
    let mut census = Census::new(sources.telemetry.families.lock().clone());
    // The index keeps its pages for as long as there is a reader.
    let reader = store.reader();
    while census.step(store, now) {}
    drop(reader);
    let rows = census.finish(store);
    for (figure, name, help) in [
        (Figure::Items, "family_items", "Items of the key family, estimated"),
        (Figure::Bytes, "family_bytes", "The size of those items"),
        (Figure::Hits, "family_hits_total", "Its reads that found an item, estimated"),
        (Figure::Misses, "family_misses_total", "Its reads that found none, estimated"),
        (Figure::Evictions, "family_evictions_total", "Its items that were evicted, estimated"),
    ] {
        let numbers = rows.iter().map(|(family, figures)| (family, figures[figure as usize]));
        families.add_by("family", name, help, numbers);
    }
}

fn of_router(role: &RouterRole, families: &mut Families) {
    let snapshot = role.shared_router.snapshot();
    let servers: Vec<_> = snapshot.statuses().into_iter().map(|it| (it.name, it.report)).collect();
    let mut add = |name, help, figure: fn(&ServerReport) -> f64| {
        let figures = servers.iter().map(|(address, report)| (address, figure(report)));
        families.add_by("server", name, help, figures);
    };
    add("router_server_up", "1 while the server is used", |it| u8::from(it.is_up).into());
    add("router_server_spool_depth", "Deletes that wait to be delivered to it", |it| {
        it.spool_depth as f64
    });
    add("router_server_replies_total", "Its replies", |it| it.replies as f64);
    add("router_server_timeouts_total", "Its timeouts", |it| it.timeouts as f64);
    add("router_server_outages_total", "Times that it was marked down", |it| it.outages.into());
    families.add_histogram(
        "router_reply_duration_seconds",
        "From a request to a server until its reply",
        Histogram::sum(role.stats.iter().map(|stats| &stats.latency)),
    );
}

fn of_pipelines(pipelines: &Pipelines, families: &mut Families) {
    let (totals, lanes, lag) =
        (&pipelines.totals, pipelines.lanes(), pipelines.lag().as_secs_f64());
    families.add("pipeline_lag_seconds", "How far the slowest lane is behind the database", lag);
    let mut add = |name, help, figure: fn(&LaneReport) -> f64| {
        families.add_by("lane", name, help, lanes.iter().map(|lane| (&lane.name, figure(lane))));
    };
    add("pipeline_lane_lag_seconds", "How far the lane is behind", |it| it.lag.as_secs_f64());
    add("pipeline_lane_backlog_bytes", "Its part of the journal", |it| it.backlog_bytes as f64);
    let all = pipelines.all();
    let all = Vec::from_iter(all.iter().map(|pipeline| (pipeline.plan(), &*pipeline.status)));
    let mut add = |name, help, figure: fn(&PipelineStatus) -> f64| {
        let databases = all.iter().map(|(plan, status)| (&plan.source.name, figure(status)));
        families.add_by("database", name, help, databases);
    };
    add("pipeline_database_connected", "1 while the database is followed", |it| {
        u8::from(it.is_connected()).into()
    });
    add("pipeline_database_lag_seconds", "How far its slowest lane is behind it", |it| {
        it.lag_or_age().as_secs_f64()
    });
    add("pipeline_database_gaps_total", "Parts of its log that were lost", |it| {
        it.get(PipelineCounter::Gaps) as f64
    });
    let mut add = |name, help, figure: fn(TemplateCounts) -> u64| {
        let templates = all.iter().flat_map(|(plan, status)| {
            let of_template =
                move |it| (plan.source.name.qualify(it), figure(status.template_counts(it)) as f64);
            plan.source.templates.iter().map(of_template)
        });
        families.add_by("template", name, help, templates);
    };
    add("pipeline_template_deletes_total", "Deletes of the template's keys", |it| it.deletes);
    add("pipeline_template_hits_total", "Those that found an item", |it| it.hits);
    families.add_histogram(
        "pipeline_delivery_duration_seconds",
        "From sending a delete until its batch is acknowledged",
        Histogram::sum([&*totals.deliveries].into_iter()),
    );
    let after = |seconds, count| (format!("{seconds}s"), totals.get(count) as f64);
    families.add_by(
        "after",
        "monitor_gone_copies_total",
        "Copies that were gone this long after their delete",
        DEADLINES.map(|(seconds, gone, _)| after(seconds, gone)),
    );
    families.add_by(
        "after",
        "monitor_left_copies_total",
        "Copies that were still there this long after their delete",
        DEADLINES.map(|(seconds, _, left)| after(seconds, left)),
    );
}

impl Families {
    fn add(&mut self, name: &str, help: &str, number: impl Display) {
        self.begin(name, help, kind_of(name));
        self.sample(name, number);
    }

    fn add_by(
        &mut self,
        label: &str,
        name: &str,
        help: &str,
        numbers: impl IntoIterator<Item = (impl ToString, impl Display)>,
    ) {
        for (index, (value, number)) in numbers.into_iter().enumerate() {
            if index == 0 {
                self.begin(name, help, kind_of(name));
            }
            let value =
                value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            self.sample(format_args!("{name}{{{label}=\"{value}\"}}"), number);
        }
    }

    fn add_histogram(&mut self, name: &str, help: &str, summary: Summary) {
        self.begin(name, help, "histogram");
        for (bound, count) in summary.buckets {
            self.sample(format_args!("{name}_bucket{{le=\"{}\"}}", bound.as_secs_f64()), count);
        }
        self.sample(format_args!("{name}_bucket{{le=\"+Inf\"}}"), summary.count);
        self.sample(format_args!("{name}_sum"), summary.total.as_secs_f64());
        self.sample(format_args!("{name}_count"), summary.count);
    }

    fn begin(&mut self, name: &str, help: &str, kind: &str) {
        let _ = writeln!(self.0, "# HELP lookaside_{name} {help}\n# TYPE lookaside_{name} {kind}");
    }

    fn sample(&mut self, name: impl Display, number: impl Display) {
        let _ = writeln!(self.0, "lookaside_{name} {number}");
    }
}

fn kind_of(name: &str) -> &'static str {
    if name.ends_with("_total") { "counter" } else { "gauge" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_text() {
        let mut families = Families::default();
        families.add_by("lane", "x", "Help", [("a\\\"}\n", 1)]);
        assert_eq!(families.0.lines().nth(2), Some(r#"lookaside_x{lane="a\\\"}\n"} 1"#));
    }
}

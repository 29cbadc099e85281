//! Every metric, in Prometheus's text format.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use super::catalogue::STATS;
use crate::base::histogram::{Histogram, Summary};
use crate::invalidation::{DEADLINES, LaneReport, Pipeline, TemplateCounts};
use crate::router::ServerReport;
use crate::server::counters::Counter;
use crate::server::routing::Routing;
use crate::server::shared::{PerCore, Shared};
use crate::server::stats;

#[derive(Default)]
struct Families(Vec<MetricFamily>);

pub fn text(shared: &Shared) -> String {
    let (mut families, numbers) =
        (Families::default(), stats::numbers(shared, shared.clock.now().seconds()));
    let version = [(env!("CARGO_PKG_VERSION"), 1.0)];
    families.add_by("version", "build_info", "The version of the program", version);
    for [stat, name, help] in STATS {
        numbers.get(*stat).into_iter().for_each(|&number| families.add(name, help, number));
    }
    of_cores(&shared.cores, &mut families);
    shared.routing.iter().for_each(|routing| of_router(routing, &mut families));
    shared.following.iter().for_each(|following| of_pipeline(&following.pipeline, &mut families));
    TextEncoder::new().encode_to_string(&families.0).unwrap_or_default()
}

fn of_cores(cores: &[PerCore], families: &mut Families) {
    let mut add = |name, help, figure: fn(&PerCore) -> f64| {
        families.add_by("core", name, help, cores.iter().map(figure).enumerate());
    };
    add("core_cpu_seconds_total", "CPU time of the core's thread", |core| {
        Duration::from_micros(core.vitals.cpu_microseconds.load(Relaxed)).as_secs_f64()
    });
    add("core_connections", "Open connections of the core", |core| {
        core.open_connections.load(Relaxed) as f64
    });
    add("core_received_bytes_total", "Input that the core has read", |core| {
        core.counters.get(Counter::BytesRead) as f64
    });
    families.add_histogram(
        "service_duration_seconds",
        "From a core's waking with a client's input until it has acted on it",
        Histogram::sum(cores.iter().map(|core| &core.vitals.turns)),
    );
}

fn of_router(routing: &Routing, families: &mut Families) {
    let snapshot = routing.shared_router.snapshot();
    let servers: Vec<_> = snapshot.statuses().into_iter().map(|it| (it.name, it.report)).collect();
    let mut add = |name, help, figure: fn(&ServerReport) -> f64| {
        let figures = servers.iter().map(|(address, report)| (address, figure(report)));
        families.add_by("server", name, help, figures);
    };
    add("router_server_up", "1 while the server is used", |it| u8::from(it.is_up).into());
    add("router_server_spool_depth", "Deletes that it is owed", |it| it.spool_depth as f64);
    add("router_server_replies_total", "Its replies", |it| it.replies as f64);
    add("router_server_timeouts_total", "Its timeouts", |it| it.timeouts as f64);
    add("router_server_outages_total", "Times that it was marked down", |it| it.outages.into());
    families.add_histogram(
        "router_reply_duration_seconds",
        "From a request to a server until its reply",
        Histogram::sum(routing.stats.iter().map(|stats| &stats.latency)),
    );
}

fn of_pipeline(pipeline: &Pipeline, families: &mut Families) {
    let (status, (_, lanes)) = (&pipeline.status, pipeline.report().unwrap_or_default());
    let lag = status.lag().unwrap_or_else(|| status.age()).as_secs_f64();
    families.add("pipeline_lag_seconds", "How far the slowest lane is behind the database", lag);
    let mut add = |name, help, figure: fn(&LaneReport) -> f64| {
        families.add_by("lane", name, help, lanes.iter().map(|lane| (&lane.name, figure(lane))));
    };
    add("pipeline_lane_lag_seconds", "How far the lane is behind", |it| it.lag.as_secs_f64());
    add("pipeline_lane_backlog_bytes", "Its part of the journal", |it| it.backlog_bytes as f64);
    let plan = pipeline.plan();
    let mut add = |name, help, figure: fn(TemplateCounts) -> u64| {
        let templates = plan.subject.templates.iter();
        families.add_by(
            "template",
            name,
            help,
            templates.map(|it| (it, figure(status.template_counts(it)) as f64)),
        );
    };
    add("pipeline_template_deletes_total", "Deletes of the template's keys", |it| it.deletes);
    add("pipeline_template_hits_total", "Those that found an item", |it| it.hits);
    families.add_histogram(
        "pipeline_delivery_duration_seconds",
        "From sending a delete until its batch is acknowledged",
        Histogram::sum([&status.deliveries].into_iter()),
    );
    let after = |seconds, count| (format!("{seconds}s"), status.get(count) as f64);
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
    fn add(&mut self, name: &str, help: &str, number: f64) {
        self.push(name, help, kind_of(name), vec![metric(name, number)]);
    }

    fn add_by(
        &mut self,
        label: &str,
        name: &str,
        help: &str,
        numbers: impl IntoIterator<Item = (impl ToString, f64)>,
    ) {
        let metrics = numbers.into_iter().map(|(value, number)| {
            let (mut metric, mut pair) = (metric(name, number), LabelPair::default());
            pair.set_name(label.into());
            pair.set_value(value.to_string());
            metric.set_label(vec![pair]);
            metric
        });
        self.push(name, help, kind_of(name), metrics.collect());
    }

    fn add_histogram(&mut self, name: &str, help: &str, summary: Summary) {
        let buckets = summary.buckets.into_iter().map(|(bound, count)| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound.as_secs_f64());
            bucket.set_cumulative_count(count);
            bucket
        });
        let (mut metric, mut histogram) = (Metric::default(), proto::Histogram::default());
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(summary.count);
        histogram.set_sample_sum(summary.total.as_secs_f64());
        metric.set_histogram(histogram);
        self.push(name, help, MetricType::HISTOGRAM, vec![metric]);
    }

    /// The encoder refuses a family with no metric.
    fn push(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        if !metrics.is_empty() {
            let mut family = MetricFamily::default();
            family.set_name(format!("lookaside_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family.set_metric(metrics);
            self.0.push(family);
        }
    }
}

fn kind_of(name: &str) -> MetricType {
    if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE }
}

fn metric(name: &str, number: f64) -> Metric {
    let mut metric = Metric::default();
    if kind_of(name) == MetricType::COUNTER {
        let mut counter = proto::Counter::default();
        counter.set_value(number);
        metric.set_counter(counter);
    } else {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(number);
        metric.set_gauge(gauge);
    }
    metric
}

//! The metrics, the alerts and the dashboard, in a real Prometheus.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{METRICS, curl, fetch};
use crate::harness::database::{Database, Engine};
use crate::harness::{Deployment, Launch, Server, private_address, run_tool, wait_until};

const ALERTS: &str = include_str!("../../../packaging/monitoring/alerts.yml");
const DASHBOARD: &str = include_str!("../../../packaging/monitoring/dashboard.json");

struct Prometheus {
    process: Child,
    address: SocketAddr,
    _directory: TempDir,
}

impl Prometheus {
    fn scraping(servers: &[&Server]) -> Self {
        let (directory, address) = (TempDir::new().unwrap(), private_address());
        let targets: Vec<_> = servers.iter().map(|it| it.addresses("metrics")[0]).collect();
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": ["alerts.yml"],
            "scrape_configs": [{"job_name": "lookaside", "static_configs": [{"targets": targets}]}],
        });
        fs::write(directory.path().join("config.yml"), config.to_string()).unwrap();
        fs::write(directory.path().join("alerts.yml"), ALERTS).unwrap();
        let process = Command::new("prometheus")
            .args(["--config.file=config.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address={address}"))
            .current_dir(&directory)
            .stderr(Stdio::null())
            .spawn()
            .expect("prometheus, which scripts/test installs");
        let prometheus = Self { process, address, _directory: directory };
        wait_until("Prometheus listens", || TcpStream::connect(address).is_ok());
        prometheus
    }

    /// Whether the query gives a number.
    fn answers(&self, query: &str) -> bool {
        let url = format!("http://{}/api/v1/query", self.address);
        let text = run_tool(curl().args(["--data-urlencode", &format!("query={query}"), &url]));
        let reply: Value = serde_json::from_str(&text).unwrap_or_default();
        assert_ne!(reply["status"], "error", "{query}: {text}");
        let mut results = reply["data"]["result"].as_array().into_iter().flatten();
        results.any(|result| result["value"][1] != "NaN")
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
fn each_alert_is_silent_until_its_trouble_comes() {
    run_tool(Command::new("promtool").args(["test", "rules", "tests/server/observing/alerts.yml"]));
    let expected = format!("value: {} ", ALERTS.matches("- alert:").count());
    assert!(include_str!("alerts.yml").contains(&expected), "an alert has no test");
}

#[test]
fn every_query_of_the_dashboard_and_the_alerts_finds_its_metrics() {
    let database = Database::new(Engine::Mariadb);
    let cache = Launch::new().flags(METRICS).flags("--metrics-families").start();
    database.sql(
        "CREATE TABLE users (id int PRIMARY KEY, visits int); INSERT INTO users VALUES (1, 0)",
    );
    let deployment = Deployment::of_one_pool(&[&cache]);
    let state = deployment.directory.path().join("state");
    let router = deployment
        .used_by(Launch::new().flags(METRICS))
        .flags(&format!("--follow {} --state-dir {}", database.url(), state.display()))
        .flags("--invalidate users=user:{id} --monitor-interval 1ms")
        .start();
    wait_until("the pipeline is ready", || fetch(&router, "/ready/pipeline").0 == 200);
    for server in [&cache, &router] {
        let page = deployment.directory.path().join("page");
        fs::write(&page, fetch(server, "/metrics").1).unwrap();
        let page = fs::File::open(page).unwrap();
        run_tool(Command::new("promtool").args(["check", "metrics"]).stdin(page));
    }

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let of_panels: Vec<_> = panels
        .flat_map(|panel| panel["targets"].as_array().into_iter().flatten())
        .map(|target| target["expr"].as_str().unwrap().replace("$instance", ".*"))
        .map(|query| query.replace("$__rate_interval", "1m"))
        .collect();
    assert_eq!(of_panels.len(), DASHBOARD.matches("\"expr\"").count());
    // Without their thresholds.
    let of_alerts = ALERTS.lines().filter_map(|line| {
        Some(line.trim().strip_prefix("expr: ")?.rsplitn(3, ' ').last()?.into())
    });
    let (prometheus, mut client) = (Prometheus::scraping(&[&cache, &router]), router.connect());
    for query in of_panels.into_iter().chain(of_alerts) {
        wait_until(&format!("{query} has a result"), || {
            // The first may be dropped as the late fill of the last round's miss.
            (0..2).for_each(|_| client.set("user:1", "v"));
            client.get("user:1");
            database.sql("UPDATE users SET visits = visits + 1");
            prometheus.answers(&query)
        });
    }

    drop((cache, database));
    client.ask("delete user:1|");
    let alert = r#"ALERTS{alertname="LookasideServerDown"}"#;
    wait_until("the alert is raised", || prometheus.answers(alert));
    wait_until("the pipeline is not ready", || fetch(&router, "/ready/pipeline").0 == 503);
}

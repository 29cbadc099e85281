//! Metrics, probes, hot keys, key families, the curve, `why`, `top` and logs.

mod families;
mod hot_keys;
pub mod keys;
mod logs;
mod metrics;
mod prometheus;

use std::process::Command;

use crate::harness::{Server, run_tool};

const METRICS: &str = "--metrics 127.0.0.1:0";

/// The status and the body.
pub fn fetch(server: &Server, path: &str) -> (u16, String) {
    let url = format!("http://{}{path}", server.addresses("metrics")[0]);
    let text = run_tool(curl().args(["--write-out", "%{http_code}", &url]));
    let (body, status) = text.split_at(text.len() - 3);
    (status.parse().unwrap(), body.into())
}

fn curl() -> Command {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--show-error", "--noproxy", "*"]);
    curl
}

//! The load generator, the null server and the shootout on AF_XDP.

use std::fs;
use std::process::Command;

use serde_json::Value;

use super::link::{IPV4, IPV6, Link};
use crate::harness::{Launch, built, run_tool};

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_the_generator_checks_replies_that_come_by_af_xdp() {
    let link = Link::with("numrxqueues 2 numtxqueues 2");
    let _server = link.serve(Launch::bare());
    let flags = "run --udp --xdp wire --udp-ports 2 -c 8 --keys 100 --seconds 0.3 --json --server";
    for address in [IPV4, IPV6] {
        let mut command = Command::new(built("lookaside-bench"));
        command.args(flags.split(' ')).arg(address);
        let report = link.clients.enter(|| run_tool(&mut command));
        let report: Value = serde_json::from_str(&report).unwrap();
        assert!(report["hits"].as_u64().unwrap() > 0 && report["misses"] == 0, "{report}");
    }
    assert_eq!(link.frames()[2], 0);
}

fn shootout(wrapper: &[&str]) -> (String, Option<String>) {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new("env");
    command.args(wrapper).arg(built("lookaside-bench"));
    command.args("shootout --part xdp --rounds 1 --seconds 0.1 --out".split(' '));
    command.arg(directory.path()).arg("--lookaside").arg(built("lookaside"));
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{log}");
    (log, fs::read_to_string(directory.path().join("xdp.md")).ok())
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_the_shootout_races_four_servers_and_judges_one() {
    let table = shootout(&[]).1.unwrap();
    assert_eq!(table.lines().filter(|line| line.starts_with("| ")).count(), 1 + 4, "{table}");
    assert_eq!(table.matches("| 0.75: ").count(), 1, "{table}");
}

#[test]
fn the_shootout_skips_the_part_without_root() {
    let (log, table) = shootout(&["unshare", "--map-user=1"]);
    assert!(log.contains("skipping the xdp part, which needs root") && table.is_none(), "{log}");
}

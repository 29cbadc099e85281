//! The load generator.

use std::process::Command;

use serde_json::Value;

use crate::harness::{Launch, Server, private_address, run_tool, wait_until};

fn bench(server: &Server, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lookaside-bench"));
    command.args(["run", "--json", "--seconds", "0.5", "--keys", "1000", "-c", "4"]);
    command.args(["--server", &server.address().to_string()]).args(flags.split_whitespace());
    command
}

fn report(server: &Server, flags: &str) -> Value {
    serde_json::from_str(&run_tool(&mut bench(server, flags))).unwrap()
}

#[test]
fn it_counts_no_more_than_any_server_did() {
    for server in [Launch::new().start(), Server::memcached()] {
        let flags = "--pipeline 4 --multiget 3 --set-ratio 0.2 --zipf 0.9 --max-value-bytes 9000";
        let report = report(&server, flags);
        let mut client = server.connect();
        assert_eq!(report["misses"], 0);
        for (counted, stat) in [("hits", "get_hits"), ("sets", "cmd_set")] {
            assert!((1..=client.stat(stat)).contains(&report[counted].as_u64().unwrap()));
        }
    }
}

#[test]
fn it_keeps_to_a_fixed_rate_over_udp() {
    let server = Launch::new().flags("-U -1").start();
    let port = server.addresses("udp")[0].port();
    let report = report(&server, &format!("--udp --udp-port {port} --rate 200 --value-bytes 3000"));
    assert!((1..=101).contains(&report["hits"].as_u64().unwrap()), "{report}");
}

#[test]
fn it_notices_a_wrong_value() {
    let server = Launch::new().start();
    report(&server, "--value-bytes 31");
    let output = bench(&server, "--no-preload").output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("wrong reply"), "{output:?}");
}

#[test]
fn the_shootout_writes_a_table_figures_and_a_chart() {
    let directory = tempfile::tempdir().unwrap();
    let loads = "[[load]]\nname = 'tiny'\nplacement = 'apart'\nworkload = { keys = 100 }";
    std::fs::write(directory.path().join("loads.toml"), loads).unwrap();
    run_tool(
        Command::new(env!("CARGO_BIN_EXE_lookaside-bench"))
            .args(
                "shootout --part speed --loads loads.toml --out . --rounds 1 --seconds 0.3"
                    .split(' '),
            )
            .args(["--lookaside", env!("CARGO_BIN_EXE_lookaside")])
            .current_dir(&directory),
    );
    for name in ["shootout.md", "shootout.json", "shootout.svg"] {
        assert!(std::fs::read_to_string(directory.path().join(name)).unwrap().contains("tiny"));
    }
}

#[test]
fn the_shootout_refuses_a_wrong_memtier_before_it_measures_anything() {
    for (program, cause) in [("absent", "cannot run absent"), ("true", "not memtier_benchmark")] {
        let directory = tempfile::tempdir().unwrap();
        let output = Command::new(env!("CARGO_BIN_EXE_lookaside-bench"))
            .args(["shootout", "--part", "load", "--out", ".", "--memtier", program])
            .current_dir(&directory)
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && log.contains(cause), "{log}");
    }
}

#[test]
fn the_shootout_runs_its_servers_through_a_remote_shell_and_leaves_none_behind() {
    let (directory, ip) = (tempfile::tempdir().unwrap(), private_address().ip().to_string());
    let loads = "[[load]]\nname = 'tiny'\nplacement = 'apart'\nworkload = { keys = 100 }";
    std::fs::write(directory.path().join("loads.toml"), loads).unwrap();
    let program = directory.path().join("it's $lookaside");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_lookaside"), &program).unwrap();
    let cpu = core_affinity::get_core_ids().unwrap()[0].id.to_string();
    let table = run_tool(
        Command::new(env!("CARGO_BIN_EXE_lookaside-bench"))
            .args("shootout --part speed --loads loads.toml --out . --rounds 1".split(' '))
            .args(["--seconds", "0.3", "--remote", &ip, "--remote-cpu", &cpu])
            .args(["--ssh", "setsid --fork --wait sh -c"])
            .args(["--bench", env!("CARGO_BIN_EXE_lookaside-bench"), "--lookaside"])
            .arg(program)
            .current_dir(&directory),
    );
    assert!(table.contains("over a network") && table.contains("| tiny |"), "{table}");
    let mut search = Command::new("pgrep");
    search.args(["--full", &format!(" {ip}[ :]")]);
    wait_until("the servers have ended", || !search.output().unwrap().status.success());
}

#[test]
fn a_replay_misses_each_key_once_in_a_roomy_cache_and_refuses_a_broken_trace() {
    let (server, directory) = (Launch::new().start(), tempfile::tempdir().unwrap());
    let path = directory.path().join("keys.trace");
    let replay = |flags: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lookaside-bench"));
        command
            .args(["replay", "--json", "-s", &server.address().to_string()])
            .args(flags.split(' '));
        command
    };
    let trace: Vec<u8> = (0..3000u32).flat_map(|step| (step / 3 % 700).to_be_bytes()).collect();
    std::fs::write(&path, &trace).unwrap();
    run_tool(Command::new("xz").arg(&path));
    let report: Value =
        serde_json::from_str(&run_tool(replay("--trace").arg(path.with_extension("trace.xz"))))
            .unwrap();
    assert_eq!([&report["reads"], &report["misses"]], [3000, 700]);

    std::fs::write(&path, &trace[1..]).unwrap();
    let output = replay("--trace").arg(&path).output().unwrap();
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("4-byte keys")
    );

    let mut client = server.connect();
    run_tool(&mut replay("--profile twitter29 --requests 2000 --speed-up 3600"));
    assert!(client.stat("cmd_set") > 1000);
    wait_until("the profile's items expire", || client.stat("curr_items") <= 700);
}

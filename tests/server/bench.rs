//! The load generator.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Output};

use serde_json::Value;

use crate::harness::{Launch, Server, free_address, private_address, run_tool, wait_until};

fn bench(server: &Server, flags: &str) -> Command {
    bench_at(server.address(), flags)
}

fn bench_at(address: SocketAddr, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lookaside-bench"));
    command.args(["run", "--json", "--seconds", "0.5", "--keys", "1000", "-c", "4"]);
    command.args(["--server", &address.to_string()]).args(flags.split_whitespace());
    command
}

fn report(server: &Server, flags: &str) -> Value {
    serde_json::from_str(&run_tool(&mut bench(server, flags))).unwrap()
}

#[track_caller]
fn assert_fails(output: &Output, cause: &str) {
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && log.contains(cause), "{log}");
}

/// Writes a self-signed certificate and its key into one file.
fn certificate(directory: &Path) -> String {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let path = directory.join("server.pem");
    std::fs::write(&path, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
    path.display().to_string()
}

fn shootout(directory: &Path, loads: &str) -> Command {
    std::fs::write(directory.join("loads.toml"), loads).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_lookaside-bench"));
    command.args("shootout --loads loads.toml --out . --rounds 1 --seconds 0.1".split(' '));
    command.args(["--lookaside", env!("CARGO_BIN_EXE_lookaside")]).current_dir(directory);
    command
}

struct KilledOnDrop(Child);

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn it_checks_hits_misses_and_sets_in_every_protocol() {
    for server in [Launch::new().start(), Server::memcached()] {
        for protocol in ["text", "meta", "binary"] {
            for multiget in [1, 3] {
                server.connect().check("flush_all|", "OK|");
                let flags = format!(
                    "--protocol {protocol} --multiget {multiget} --pipeline 4 --set-ratio 0.3 \
                     --max-value-bytes 20000 --no-preload"
                );
                let report = report(&server, &flags);
                for count in ["hits", "misses", "sets"] {
                    assert!(report[count].as_u64().unwrap() > 0, "{flags}: {report}");
                }
            }
        }
    }
}

#[test]
fn it_speaks_tls_only_to_a_server_that_it_trusts() {
    let directory = tempfile::tempdir().unwrap();
    let path = certificate(directory.path());
    let flags = ["-Z", "-o", &format!("ssl_chain_cert={path},ssl_key={path}")];
    let free = free_address([127, 0, 0, 1]);
    let _memcached = Server::memcached_at(free, &flags);
    let lookaside = Launch::new().arguments(flags).start();
    for address in [free, lookaside.addresses("tls")[0]] {
        let flags = format!("--tls --tls-ca {path} --set-ratio 0.2 --max-value-bytes 40000");
        let report: Value =
            serde_json::from_str(&run_tool(&mut bench_at(address, &flags))).unwrap();
        assert!(report["hits"] != 0 && report["misses"] == 0, "{report}");
        assert!(report["server_cpu_ns_per_key"].is_number(), "{report}");
        assert_fails(&bench_at(address, "--tls").output().unwrap(), "the TLS handshake failed");
    }
}

#[test]
fn a_null_server_with_a_fixed_reply_satisfies_only_a_run_that_expects_it() {
    let (address, shape) = (private_address(), "--key-bytes 30 --value-bytes 700 --multiget 3");
    let command = |flags: String| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lookaside-bench"));
        command.args(flags.split(' ')).args(shape.split(' '));
        command
    };
    let _null = KilledOnDrop(command(format!("null --fixed-reply -l {address}")).spawn().unwrap());
    wait_until("the null server listens", || TcpStream::connect(address).is_ok());
    let run = |flags| command(format!("run --json --seconds 0.3 -c 2 -s {address} {flags}"));
    for flags in ["--pipeline=5", "--udp", "--udp --pipeline=2"] {
        let report: Value =
            serde_json::from_str(&run_tool(run(flags).arg("--fixed-reply"))).unwrap();
        assert!(report["hits"] != 0 && report["misses"] == 0, "{report}");
        assert!(report["server_cpu_ns_per_key"].is_number(), "{report}");
    }
    assert_fails(&run("--no-preload").output().unwrap(), "wrong reply");
    assert_fails(&run("--fixed-reply --set-ratio 0.1").output().unwrap(), "only text gets");
}

#[test]
fn the_shootout_races_the_null_server_only_where_it_can_answer() {
    let load =
        |(name, fields)| format!("[[load]]\nname = '{name}'\n{fields}\nworkload.keys = 100\n");
    let loads = [
        ("gets", "placement = 'apart'\nworkload.multiget = 2"),
        ("sets", "placement = 'apart'\nworkload.set-ratio = 0.5"),
        ("binary", "placement = 'apart'\nworkload.protocol = 'binary'"),
        ("tls", "placement = 'apart'\nworkload.tls = true"),
        ("threads", "placement = 'shared'\nthreads = 8"),
    ];
    let directory = tempfile::tempdir().unwrap();
    run_tool(shootout(directory.path(), &loads.map(load).concat()).args(["--part", "speed"]));
    let figures = std::fs::read(directory.path().join("shootout.json")).unwrap();
    let figures: Value = serde_json::from_slice(&figures).unwrap();
    let rounds = |server: &str| {
        [0, 1, 2, 3, 4].map(|load| figures["outcomes"][load][server].as_array().unwrap().len())
    };
    assert_eq!([rounds("memcached"), rounds("null")], [[1; 5], [1, 1, 0, 0, 0]]);

    let wrong = load(("wrong", "placement = 'apart'\nthreads = 8"));
    assert_fails(&shootout(directory.path(), &wrong).output().unwrap(), "shared placement");
}

#[test]
fn the_shootout_can_run_one_load_of_the_routing_part() {
    let directory = tempfile::tempdir().unwrap();
    let flags = ["--part", "routing", "--only", "set of 100 KB"];
    let tables = run_tool(shootout(directory.path(), "").args(flags));
    assert!(tables.contains("| one set of 100 KB |") && !tables.contains("one get"), "{tables}");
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
    for protocol in ["text", "meta", "binary"] {
        let output = bench(&server, &format!("--no-preload --protocol {protocol}")).output();
        assert_fails(&output.unwrap(), "wrong reply");
    }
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
        assert_fails(&output, cause);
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

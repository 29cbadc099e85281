use std::{fs, thread};

use crate::harness::{Launch, run_tool};
use crate::{complaint, script};

#[test]
#[ignore = "only root may run perf on Debian"]
fn a_busy_servers_graph_names_its_functions() {
    let (server, directory) = (Launch::new().start(), tempfile::tempdir().unwrap());
    let path = directory.path().join("my graph.svg");
    let mut command = script("flame-graph");
    command.arg(server.pid().to_string()).arg("1").arg(&path);
    let drawing = thread::spawn(move || run_tool(&mut command));
    let mut client = server.connect();
    let request = format!("get{}|", " key".repeat(100));
    while !drawing.is_finished() {
        client.check(&request, "END|");
    }
    drawing.join().unwrap();
    let graph = fs::read_to_string(path).unwrap();
    assert!(graph.contains("<title>core-") && graph.contains("lookaside::server::"), "{graph}");
}

#[test]
fn bad_arguments_are_refused() {
    for arguments in [&[][..], &["lookaside"], &["999999999", "0"], &["999999999", "1000"]] {
        assert!(complaint(script("flame-graph").args(arguments)).starts_with("usage"));
    }
    assert!(complaint(script("flame-graph").arg("999999999")).contains("no process"));
}

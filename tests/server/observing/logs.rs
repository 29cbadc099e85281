use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::Launch;

#[test]
fn a_flood_of_one_kind_of_line_is_cut_short() {
    let server = Launch::new().flags("-v").start();
    for _ in 0..200 {
        let mut client = server.connect();
        client.send("GET / HTTP/1.1|");
        client.rest();
    }
    server.signal(Signal::SIGTERM);
    let log = server.exit().1;
    assert!((20..100).contains(&log.matches("speaks HTTP").count()), "{log}");
    assert!(log.contains("more like this are left out"));
}

#[test]
fn a_line_in_json_keeps_its_text_inside_the_message() {
    let (_, log) = Launch::new().flags("--log-format json -Y").arguments(["/absent\"\n}"]).fail();
    let line: Value = serde_json::from_str(&log).unwrap();
    assert_eq!(line["level"], "error");
    assert!(line["message"].as_str().unwrap().contains("No such file"));
    humantime::parse_rfc3339(line["time"].as_str().unwrap()).unwrap();
}

//! The image's variables and the examples' arguments, run with no container engine.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::harness::{CacheFile, Client, Launch, in_own_network};

const DOCKERFILE: &str = include_str!("../../packaging/container/Dockerfile");
const KUBERNETES: &str = include_str!("../../packaging/container/kubernetes.yaml");
const IPV6_ONLY: &str =
    "ip address del 127.0.0.1/8 dev lo; ip address add fd00::7/128 dev lo nodad";
const POD: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 7));

/// The image's entry point with its variables, and no arguments yet.
fn image() -> Launch {
    let variables = DOCKERFILE.lines().filter_map(|line| line.strip_prefix("ENV "));
    let variables: Vec<_> = variables.map(|variable| variable.replace('"', "")).collect();
    Launch::bare().wrapped(variables.iter().map(String::as_str)).flags("-u root")
}

#[track_caller]
fn assert_probe_passes(path: &str) {
    let reply = Client::tcp((POD, 9150).into()).ask(&format!("GET {path} HTTP/1.0||"));
    assert_eq!(reply, "HTTP/1.1 200 OK");
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_a_charts_arguments_listen_on_all_addresses_and_pin_nothing() {
    in_own_network("ip address add fd00::7/128 dev lo nodad", || {
        let chart = ["-m 64", "--extended=modern,track_sizes", "-I 1m", "-c 1024", "-v"];
        let server = image().arguments(chart).start();
        Client::tcp((Ipv4Addr::new(127, 0, 0, 7), 11211).into()).set("k", "v");
        assert_eq!(Client::tcp((POD, 11211).into()).get("k").unwrap(), "v");
        let unpinned = Launch::new().start().core_status("Cpus_allowed_list");
        assert!(server.core_status("Cpus_allowed_list").iter().all(|cpus| *cpus == unpinned[0]));
    });
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_the_images_own_command_serves_with_only_ipv6() {
    let command = DOCKERFILE.lines().find_map(|line| line.strip_prefix("CMD ")).unwrap();
    in_own_network(IPV6_ONLY, || {
        let _server = image().arguments(serde_json::from_str::<Vec<_>>(command).unwrap()).start();
        Client::tcp((POD, 11211).into()).set("k", "v");
        assert_probe_passes("/health");
    });
}

#[test]
#[ignore = "needs root; see scripts/test"]
fn as_root_the_pod_serves_with_only_ipv6_and_starts_cold_after_a_crash() {
    let arguments = KUBERNETES.lines().filter_map(|line| line.trim().strip_prefix("- "));
    let file = CacheFile::new();
    let pod = image().arguments(arguments.filter(|argument| argument.starts_with("--")));
    let pod = pod.flags("--log-format text -m 4 -e").arguments([file.path.to_str().unwrap()]);
    in_own_network(IPV6_ONLY, || {
        let first = pod.clone().start();
        Client::tcp((POD, 11211).into()).set("k", "v");
        ["/health", "/ready"].into_iter().for_each(assert_probe_passes);
        drop(first);
        let _second = pod.start();
        assert_eq!(Client::tcp((POD, 11211).into()).get("k"), None);
    });
}

//! Which driver runs, how it sleeps, and what happens when one fails.

use std::fs;
use std::time::{Duration, Instant};

use crate::harness::{CacheFile, Launch, wait_until};

/// Hides `IORING_ENTER_NO_IOWAIT`, as a kernel before 6.15 does.
const OLDER_KERNEL: &str = "LOOKASIDE_SABOTAGE=noiowait";
/// Also has the cores sleep in `ppoll`, even if this kernel is slow to wake them from it.
const SLEEP_IN_POLL: &str = "LOOKASIDE_SABOTAGE=noiowait,eventfdprobe";

const IO_URING: [i64; 3] =
    [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];

#[track_caller]
fn assert_falls_back(launch: Launch, cause: &str) {
    let server = launch.clone().start();
    let [warning, started] = &server.log[..] else { panic!("{:?}", server.log) };
    assert!(warning.contains("warning: using epoll") && warning.contains(cause), "{warning}");
    assert!(started.ends_with("driver: epoll"));
    server.connect().set("k", "v");

    launch.flags("--driver io_uring").assert_refused(71, cause);
}

#[test]
fn io_uring_is_the_default() {
    let server = Launch::new().start();
    assert!(matches!(&server.log[..], [line] if line.ends_with("driver: io_uring")));
}

#[test]
fn epoll_takes_over_where_seccomp_denies_io_uring() {
    assert_falls_back(Launch::new().deny(&IO_URING), "seccomp");
    IO_URING.iter().for_each(|&call| assert_falls_back(Launch::new().deny(&[call]), "seccomp"));
}

#[test]
fn epoll_takes_over_where_little_memory_may_be_locked() {
    for limit in ["--memlock=0", "--memlock=65536"] {
        assert_falls_back(Launch::new().limit(limit).unprivileged(), "memlock");
    }
}

#[test]
fn the_process_fails_when_a_core_dies() {
    let mut waits = vec![libc::SYS_epoll_pwait];
    #[cfg(target_arch = "x86_64")]
    waits.push(libc::SYS_epoll_wait);
    Launch::new().flags("--driver epoll").deny(&waits).assert_refused(70, "a core cannot go on");
}

/// The tasks that sleep in iowait. A CPU's idle time counts as iowait while it has one.
fn procs_blocked() -> usize {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    stat.lines().find_map(|line| line.strip_prefix("procs_blocked ")?.parse().ok()).unwrap()
}

#[test]
fn idle_cores_do_not_count_as_iowait() {
    // The count is the whole machine's, so the cores must outnumber all else that waits.
    const CORES: usize = 64;
    for launch in [Launch::new(), Launch::new().wrapped([SLEEP_IN_POLL])] {
        let server = launch.flags(&format!("--driver io_uring -t {CORES}")).start();
        let mut client = server.connect();
        client.set("k", "v");
        let are_asleep = || server.core_status("State").iter().all(|state| state.starts_with('S'));
        wait_until("the cores sleep, and not in iowait", || {
            (0..5).all(|_| are_asleep() && procs_blocked() < CORES / 2)
        });
    }
}

/// The time within which three quarters of the sets are answered. Half go to another core.
fn usual_set_time(variable: &str) -> Duration {
    let file = CacheFile::new();
    let launch = file.used_by(Launch::new().wrapped([variable]));
    let launch = launch.flags("--driver io_uring --takeover");
    let first = launch.clone().start();
    let mut client = first.connect();
    let _second = launch.start();
    let timed_set = |key| {
        let start = Instant::now();
        client.set(&format!("k{key}"), "v");
        start.elapsed()
    };
    let mut times: Vec<_> = (0..100).map(timed_set).collect();
    times.sort();
    times[75]
}

#[test]
fn a_request_or_another_core_ends_a_sleep_in_poll() {
    // A lost wake costs half a second, until the core's next maintenance.
    assert!(usual_set_time(SLEEP_IN_POLL) < Duration::from_millis(250));
}

#[test]
fn no_core_sleeps_in_poll_on_a_kernel_that_is_slow_to_wake_it() {
    // Such a kernel takes several ticks of its clock, however idle the machine is.
    wait_until("sets are fast", || usual_set_time(OLDER_KERNEL) < Duration::from_millis(1));
}

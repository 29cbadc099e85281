//! Which driver runs, and what happens when one fails.

use crate::harness::Launch;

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

//! Real clients.

use std::process::Command;

use crate::harness::{Deployment, Launch, Server, run_tool};

/// `scripts/test` makes it.
pub const PYTHON: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/python/bin/python");

fn run_script(server: &Server, interpreter: &str, script: &str) {
    let port = server.address().port().to_string();
    run_tool(Command::new(interpreter).args([&format!("tests/clients/{script}"), &port]));
}

on_both_drivers! {
    fn memccapable_passes(launch) {
        let server = launch.start();
        let port = server.address().port().to_string();
        let report = run_tool(Command::new("memccapable").args(["-h", "127.0.0.1", "-p", &port, "-t", "60"]));
        assert_eq!(report.matches("[pass]").count(), 54, "{report}");
    }

    fn pymemcache_works(launch) {
        run_script(&launch.start(), PYTHON, "with_pymemcache.py");
    }

    fn a_meta_protocol_client_works(launch) {
        run_script(&launch.start(), PYTHON, "with_meta_memcache.py");
    }

    fn they_all_work_through_a_router(launch) {
        let server = Launch::new().start();
        let deployment = Deployment::of_one_pool(&[&server]);
        let router = deployment.used_by(launch).flags("--enable-flush-cmd").start();
        let [port, behind] = [&router, &server].map(|server| server.address().port().to_string());
        run_tool(Command::new("php").args(["tests/clients/with_php.php", &port, &behind]));
        run_script(&router, PYTHON, "with_pymemcache.py");
        run_script(&router, PYTHON, "with_meta_memcache.py");
        let report = run_tool(Command::new("memccapable").args(["-h", "127.0.0.1", "-p", &port, "-t", "60"]));
        assert_eq!(report.matches("[pass]").count(), 54, "{report}");
    }

    fn php_sessions_work(launch) {
        run_script(&launch.start(), "php", "with_php.php");
    }
}

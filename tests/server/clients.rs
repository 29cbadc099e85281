//! Real clients.

use std::process::Command;

use crate::harness::run_tool;

on_both_drivers! {
    fn memccapable_passes(launch) {
        let server = launch.start();
        let port = server.address().port().to_string();
        let report = run_tool(Command::new("memccapable").args(["-a", "-h", "127.0.0.1", "-p", &port]));
        assert_eq!(report.matches("[pass]").count(), 27, "{report}");
    }

    fn pymemcache_works(launch) {
        let server = launch.start();
        let port = server.address().port().to_string();
        // The system's Python is the one that has the system's packages.
        run_tool(Command::new("/usr/bin/python3").args(["tests/clients/with_pymemcache.py", &port]));
    }
}

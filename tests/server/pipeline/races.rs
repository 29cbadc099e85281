//! An unmodified client, whose fills race the database's deletes.

use std::process::Command;

use super::{Engine, Rig};
use crate::clients::PYTHON;
use crate::harness::{Deployment, Launch, Server, run_tool, wait_until};

const ROWS: usize = 12;
const NO_REPEATS: &str = "--delete-again off";

#[derive(Clone, Copy, Debug)]
enum Way {
    Direct,
    FollowingRouter,
    FollowingRouterOnMemcached,
    /// It has no flag and no template, and the cache behind it follows.
    PlainRouter,
}

struct Site {
    /// The application connects to the first.
    servers: Vec<Server>,
    _deployment: Deployment,
    rig: Rig,
}

impl Site {
    fn new(engine: Engine, way: Way, flags: &str, sabotage: &str) -> Self {
        let (rig, sabotage) = (Rig::new(engine), format!("LOOKASIDE_SABOTAGE={sabotage}"));
        let rows = Vec::from_iter((0..ROWS).map(|id| format!("({id}, 0)"))).join(",");
        rig.database.sql(&format!(
            "CREATE TABLE posts (id int PRIMARY KEY, version int); INSERT INTO posts VALUES {rows}; \
             GRANT SELECT, UPDATE ON posts TO cache"
        ));
        let follower = rig.launch_with_repeats(flags).flags("--invalidate posts=post:{id}");
        let follower = follower.wrapped([&sabotage[..]]);
        let (front, behind) = match way {
            Way::Direct => (follower, Vec::new()),
            Way::FollowingRouter => (follower, vec![Launch::new().start(), Launch::new().start()]),
            Way::FollowingRouterOnMemcached => (follower, vec![Server::memcached()]),
            Way::PlainRouter => (Launch::new(), vec![follower.start()]),
        };
        let deployment = Deployment::of_one_pool(&Vec::from_iter(&behind));
        let front = if behind.is_empty() { front } else { deployment.used_by(front) };
        let servers = [front.start()].into_iter().chain(behind).collect();
        Self { servers, _deployment: deployment, rig }
    }

    /// Returns once the log has been followed to its end.
    fn race(&self, style: &str) {
        let (url, port) = (self.rig.database.url(), self.servers[0].address().port().to_string());
        let script = "tests/clients/racing_application.py";
        run_tool(Command::new(PYTHON).args([script, &url, &port, style, &ROWS.to_string()]));
        self.rig.settle(&mut self.servers[0].connect());
    }

    /// How many rows are cached as they are, and how many otherwise.
    fn audit(&self) -> (usize, usize) {
        let versions = self.rig.database.sql("SELECT version FROM posts ORDER BY id");
        let mut client = self.servers[0].connect();
        let verdicts = versions.lines().enumerate();
        let verdicts =
            verdicts.filter_map(|(id, it)| Some(client.get(&format!("post:{id}"))? == it));
        let (current, stale): (Vec<_>, Vec<_>) = verdicts.partition(|&is_current| is_current);
        (current.len(), stale.len())
    }

    fn race_until_stale(&self, style: &str) {
        wait_until("a value is stale", || {
            self.race(style);
            self.audit().1 > 0
        });
    }

    fn stat(&self, name: &str) -> u64 {
        let of_server = |server: &Server| server.connect().stats("").get(name)?.parse::<u64>().ok();
        self.servers.iter().filter_map(of_server).sum()
    }
}

fn the_guard_alone_leaves_no_stale_value(engine: Engine, way: Way) {
    let site = Site::new(engine, way, NO_REPEATS, "");
    wait_until("fills have been dropped, and others kept", || {
        site.race("own-connections");
        let (current, stale) = site.audit();
        assert_eq!(stale, 0, "{way:?}");
        current > 0 && site.stat("guarded_fills_dropped") > 0
    });
}

fn the_defaults_leave_no_stale_value(engine: Engine, way: Way, style: &str) {
    let site = Site::new(engine, way, "", "");
    site.race(style);
    wait_until("no value is stale", || site.audit().1 == 0);
    assert!(site.stat("pipeline_repeats") > 0);
}

on! { [mariadb, postgres]
    fn late_fills_are_dropped_by_a_cache(engine) {
        the_guard_alone_leaves_no_stale_value(engine, Way::Direct);
    }

    fn late_fills_are_dropped_through_a_router(engine) {
        for way in [Way::FollowingRouter, Way::FollowingRouterOnMemcached, Way::PlainRouter] {
            the_guard_alone_leaves_no_stale_value(engine, way);
        }
    }

    #[cfg_attr(not(feature = "testing"), ignore = "it needs --features testing")]
    fn without_the_guard_they_stay(engine) {
        for way in [Way::Direct, Way::FollowingRouter] {
            Site::new(engine, way, NO_REPEATS, "guard").race_until_stale("own-connections");
        }
    }

    fn fills_from_a_shared_pool_or_an_old_snapshot_are_deleted_again(engine) {
        the_defaults_leave_no_stale_value(engine, Way::Direct, "shared-pool");
        the_defaults_leave_no_stale_value(engine, Way::Direct, "transactions");
        the_defaults_leave_no_stale_value(engine, Way::FollowingRouterOnMemcached, "transactions");
    }

    fn without_the_repeat_they_stay(engine) {
        for style in ["shared-pool", "transactions"] {
            Site::new(engine, Way::Direct, NO_REPEATS, "").race_until_stale(style);
        }
    }
}

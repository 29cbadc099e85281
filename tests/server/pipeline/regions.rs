use std::process::Command;
use std::time::Duration;

use lookaside::{Builder, Client, Error, Source};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::{Database, Engine, Rig};
use crate::harness::{
    Deployment, Launch, PATIENCE, Server, built, private_address, run_tool, wait_until,
};

const FILE: &str = "
    master = 'east'
    invalidate.users = ['user:{id}']
    [region.east]
    database = 'MASTER'
    cluster.a = { routers = ['EAST'], pool.default.servers = ['$0'] }
    [region.west]
    database = 'REPLICA'
    markers = 'markers'
    pool.markers.servers = ['$2']
    cluster.a = { routers = ['WEST'], pool.default.servers = ['$1'] }";

/// Each has a database, a cache, and a router that runs its pipeline.
struct Regions {
    rig: Rig,
    replica: Database,
    markers: Server,
    /// East and west.
    routers: [Server; 2],
    deployments: [Deployment; 2],
    _caches: [Server; 2],
    _state: TempDir,
    runtime: Runtime,
}

impl Regions {
    fn new() -> Self {
        let rig = Rig::new(Engine::Mariadb);
        let (replica, state, addresses) = (
            rig.database.replica(),
            TempDir::new().unwrap(),
            [private_address(), private_address()],
        );
        let [east, west, markers] =
            ["-U -1", "-U -1", "-U -1 -M"].map(|flags| Launch::new().flags(flags).start());
        let text = FILE.replace("MASTER", &rig.database.url()).replace("REPLICA", &replica.url());
        let text = text
            .replace("EAST", &addresses[0].to_string())
            .replace("WEST", &addresses[1].to_string());
        let deployments = [(); 2].map(|()| Deployment::new(&text, &[&east, &west, &markers]));
        let routers = [(0, "east"), (1, "west")].map(|(index, region)| {
            let flags =
                format!("--cluster {region}/a --state-dir {}/{region}", state.path().display());
            deployments[index].used_by(Launch::new().at(addresses[index])).flags(&flags).start()
        });
        Self {
            rig,
            replica,
            markers,
            routers,
            deployments,
            _caches: [east, west],
            _state: state,
            runtime: Runtime::new().unwrap(),
        }
    }

    fn builder(&self, cluster: &str) -> Builder {
        Builder::deployment(&self.deployments[0].file, cluster).timeout(PATIENCE)
    }

    fn client(&self, cluster: &str) -> Client {
        self.runtime.block_on(self.builder(cluster).build()).unwrap()
    }

    fn read(&self, client: &Client) -> String {
        let load = async |source| {
            let database =
                if source == Source::Master { &self.rig.database } else { &self.replica };
            Ok::<_, Error>(database.sql("SELECT email FROM users WHERE id = 1").into())
        };
        String::from_utf8(
            self.runtime.block_on(client.get_or_load("user:1", Duration::MAX, load)).unwrap(),
        )
        .unwrap()
    }

    fn write(&self, client: &Client, email: &str) {
        let write = self.runtime.block_on(client.begin_write(&["user:1"])).unwrap();
        self.rig
            .database
            .sql(&format!("{} UPDATE users SET email = '{email}' WHERE id = 1", write.comment()));
        assert!(write.is_marked());
        self.runtime.block_on(write.committed()).unwrap();
    }

    fn await_no_markers(&self) {
        wait_until("the markers are gone", || self.markers.connect().stat("curr_items") == 0);
    }
}

#[test]
fn a_writer_beside_a_paused_replica_reads_its_own_writes_and_then_both_regions_agree() {
    let regions = Regions::new();
    let (east, west) = (regions.client("east/a"), regions.client("west/a"));
    assert_eq!([regions.read(&east), regions.read(&west)], ["a"; 2]);
    regions.replica.sql("STOP REPLICA SQL_THREAD");
    for email in (0..10).map(|number| format!("e{number}")) {
        regions.write(&west, &email);
        assert_eq!(regions.read(&west), email);
    }
    assert_eq!((west.stats().loads, west.stats().marked_loads), (11, 10));
    regions.replica.sql("START REPLICA SQL_THREAD");
    regions.await_no_markers();
    wait_until("both have the last", || [regions.read(&east), regions.read(&west)] == ["e9"; 2]);

    regions.write(&east, "from east");
    wait_until("the west has it", || regions.read(&west) == "from east");
    assert_eq!(west.stats().marked_loads, 10);
}

#[test]
#[cfg_attr(not(feature = "testing"), ignore = "it needs --features testing")]
fn without_markers_it_does_not() {
    let mut test = Command::new(std::env::current_exe().unwrap());
    test.arg("a_writer_beside_a_paused_replica").env("LOOKASIDE_SABOTAGE", "markers");
    let report = String::from_utf8(test.output().unwrap().stdout).unwrap();
    assert!(report.contains("left: \"a\"\n right: \"e0\""), "{report}");
}

#[test]
fn a_marker_stands_until_its_last_write_and_one_that_cannot_be_read_counts() {
    let regions = Regions::new();
    // A datagram to a server that is dying would wait for the whole timeout.
    let west = regions.runtime.block_on(regions.builder("west/a").udp(false).build()).unwrap();
    let mut markers = regions.markers.connect();
    let marker = "__marker__:bdb1dd105679979ca82b28edd1c8ccd2";
    let [slow, failed] =
        [(); 2].map(|()| regions.runtime.block_on(west.begin_write(&["user:1"])).unwrap());
    regions.runtime.block_on(failed.rolled_back()).unwrap();
    regions.write(&west, "first");
    wait_until("only the slow one is left", || {
        markers.get(marker).unwrap().split_whitespace().count() == 1
    });

    regions.replica.sql("STOP REPLICA SQL_THREAD");
    regions
        .rig
        .database
        .sql(&format!("{} UPDATE users SET email = 'second' WHERE id = 1", slow.comment()));
    regions.runtime.block_on(slow.committed()).unwrap();
    assert_eq!(regions.read(&west), "second");

    regions.markers.signal(nix::sys::signal::Signal::SIGKILL);
    wait_until("a router shows it too", || {
        regions.routers[1].connect().get(marker).as_deref() == Some("+unknown ")
    });
    assert!(!regions.runtime.block_on(west.begin_write(&["user:1"])).unwrap().is_marked());
    regions.runtime.block_on(west.delete("user:1")).unwrap();
    assert_eq!(regions.read(&west), "second");
}

#[test]
fn postgres_gets_its_keys_as_a_message() {
    let rig = Rig::new(Engine::Postgres);
    let (server, runtime) = (rig.launch("").start(), Runtime::new().unwrap());
    let client = runtime.block_on(Client::connect([server.address().to_string()])).unwrap();
    let write = runtime.block_on(client.begin_write(&["it's", "a\\b;"])).unwrap();
    rig.check(&server, &write.postgres_statement(), "it's a\\b;", "other");
}

#[test]
fn the_examples_read_their_own_writes_beside_a_paused_replica() {
    let regions = Regions::new();
    let (master, replica) = (regions.rig.database.url(), regions.replica.url());
    regions.rig.database.sql("GRANT ALL ON app.* TO cache");
    let feed = |words: &[&str]| {
        let mut command = Command::new(built("examples/feed"));
        command.arg("--config").arg(&regions.deployments[1].file).args([
            "--cluster",
            "west/a",
            "--master",
            &master,
            "--replica",
            &replica,
        ]);
        run_tool(command.args(words))
    };
    feed(&["set-up", "3"]);
    wait_until("the replica has it", || {
        regions.replica.client("app", "SELECT 1 FROM follows LIMIT 1").output().unwrap().stdout
            == b"1\n"
    });
    regions.replica.sql("STOP REPLICA SQL_THREAD");
    assert_eq!(feed(&["show", "1"]), "");
    feed(&["post", "1", "hello */ 'world'"]);
    assert_eq!(feed(&["show", "1"]), "member 1: hello */ 'world'\n");
    assert!(feed(&["load", "0.3"]).contains(" 0 stale"));

    let mut python = Command::new(crate::clients::PYTHON);
    python.args([
        "examples/look_aside.py",
        &regions.routers[1].address().to_string(),
        &master,
        &replica,
    ]);
    assert_eq!(
        run_tool(&mut python),
        "a from the replica\na from the cache\nada@example.com from the master\n"
    );
    regions.replica.sql("START REPLICA SQL_THREAD");
    regions.await_no_markers();
}

//! The whole of `examples/demo/deployment.toml` on loopback: a process for each host that it names.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::{fs, process};

use parking_lot::{Mutex, MutexGuard};
use tempfile::TempDir;

use super::database::{Database, Engine, PASSWORD};
use super::{Client, Launch, Server, private_address};

pub const FILE: &str = include_str!("../../examples/demo/deployment.toml");
pub const PIPELINES: [&str; 2] = ["router-1.a.east", "router-1.a.west"];
pub const DATABASES: [&str; 2] = ["db.east", "db.west"];
const DOMAIN: &str = ".internal:";

/// From the name of one host, and the name and address of another, to where the first reaches it.
pub type Detour = Box<dyn Fn(&str, &str, SocketAddr) -> SocketAddr + Send + Sync>;

pub struct Site {
    hosts: BTreeMap<&'static str, Host>,
    /// The master and the replica.
    pub databases: [Mutex<Database>; 2],
    pub addresses: BTreeMap<&'static str, SocketAddr>,
    /// The file as it stands, and those who have a copy of it.
    published: Mutex<(String, Vec<String>)>,
    router_flags: String,
    detour: Detour,
    disk: TempDir,
    memory: TempDir,
}

type Host = Mutex<Option<Server>>;

impl Site {
    /// Only the databases run at first.
    pub fn new(text: &str, router_flags: &str, detour: Detour) -> Self {
        let master = Database::new(Engine::Mariadb);
        master.sql("GRANT ALL ON app.* TO cache");
        let replica = master.replica();
        let databases = [master, replica];
        let mut addresses: BTreeMap<_, _> =
            hosts_in(FILE).map(|(name, _)| (name, private_address())).collect();
        addresses.extend(DATABASES.into_iter().zip(databases.iter().map(|each| each.address)));
        let names = addresses.keys().filter(|name| !DATABASES.contains(name));
        Self {
            hosts: names.map(|&name| (name, Host::default())).collect(),
            databases: databases.map(Mutex::new),
            addresses,
            published: Mutex::new((text.into(), Vec::new())),
            router_flags: router_flags.into(),
            detour,
            disk: TempDir::new().unwrap(),
            memory: TempDir::with_prefix_in(format!("site-{}.", process::id()), "/dev/shm")
                .unwrap(),
        }
    }

    /// Of the caches and routers.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.hosts.keys().copied()
    }

    /// `None` while it is down.
    pub fn process(&self, name: &str) -> MutexGuard<'_, Option<Server>> {
        self.hosts[name].lock()
    }

    pub fn connect(&self, name: &str) -> Client {
        Client::tcp(self.addresses[name])
    }

    /// Starts the hosts in the file that are down. Routers come last in the order of names.
    pub fn start_all(&self) {
        let text = self.published.lock().0.clone();
        for name in self.names().filter(|name| text.contains(name)) {
            self.process(name).get_or_insert_with(|| self.launch(name).start());
        }
    }

    pub fn await_replica(&self) {
        let [master, replica] = self.databases.each_ref().map(Mutex::lock);
        let position = master.sql("SELECT @@gtid_binlog_pos");
        let outcome = replica.sql(&format!("SELECT master_gtid_wait('{position}', 60)"));
        assert_eq!(outcome, "0", "{}", replica.sql("SHOW REPLICA STATUS"));
    }

    pub fn take_over(&self, name: &str) {
        let mut process = self.process(name);
        let successor = self.launch(name).flags("--takeover").start();
        let (code, log) = process.replace(successor).unwrap().exit();
        assert_eq!(code, 0, "{log}");
    }

    pub fn launch(&self, name: &str) -> Launch {
        let (address, memory) = (self.addresses[name], self.memory_file(name));
        let launch = Launch::new().at(address).flags("-m 4 --max-downtime 1h -e");
        let launch = launch.arguments(memory.to_str());
        match name.split('.').collect::<Vec<_>>()[..] {
            ["markers", _] => launch.flags("-M"),
            [_, cluster, region] if is_router(name) => self.route(launch, name, region, cluster),
            _ => launch.flags(&format!("-U {}", address.port())),
        }
    }

    pub fn memory_file(&self, name: &str) -> PathBuf {
        self.memory.path().join(name)
    }

    /// The copy of the file that this host or application reads.
    pub fn file_for(&self, reader: &str) -> PathBuf {
        let (text, readers) = &mut *self.published.lock();
        if !readers.iter().any(|known| known == reader) {
            readers.push(reader.into());
            self.write_copy(reader, text);
        }
        self.disk.path().join(format!("{reader}.toml"))
    }

    pub fn edit_file(&self, edit: impl FnOnce(&str) -> String) {
        let (text, readers) = &mut *self.published.lock();
        *text = edit(text);
        readers.iter().for_each(|reader| self.write_copy(reader, text));
    }

    pub fn address_for(&self, reader: &str, name: &str) -> SocketAddr {
        (self.detour)(reader, name, self.addresses[name])
    }

    fn route(&self, launch: Launch, name: &str, region: &str, cluster: &str) -> Launch {
        let (file, directory) = (self.file_for(name), self.disk.path().join(name));
        let launch = launch
            .flags(&format!("{} --cluster {region}/{cluster} --config", self.router_flags))
            .arguments([file.to_str().unwrap(), "--async-dir", directory.to_str().unwrap()]);
        if !PIPELINES.contains(&name) {
            return launch;
        }
        launch
            .arguments(["--state-dir", directory.join("pipeline").to_str().unwrap()])
            .wrapped([&format!("LOOKASIDE_DATABASE_PASSWORD={PASSWORD}")[..]])
    }

    fn write_copy(&self, reader: &str, text: &str) {
        let place = |text: String, (name, whole): (&str, &str)| {
            text.replace(whole, &self.address_for(reader, name).to_string())
        };
        let draft = self.disk.path().join("draft");
        fs::write(&draft, hosts_in(text).fold(text.into(), place)).unwrap();
        fs::rename(draft, self.disk.path().join(format!("{reader}.toml"))).unwrap();
    }
}

pub fn is_router(name: &str) -> bool {
    name.starts_with("router")
}

/// Each name, and the same with its domain and port.
fn hosts_in(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split(['"', '@', '/']).filter_map(|word| Some((word.split_once(DOMAIN)?.0, word)))
}

//! Throw-away database servers. Each has a database `app`, and a user `cache` who may follow it.

use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Once;
use std::time::Duration;
use std::{env, fs};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{self, Pid, User};
use tempfile::TempDir;

use super::{built, private_address, run_tool, wait_until};

pub const PASSWORD: &str = "s3cret";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Mariadb,
    Mysql,
    Postgres,
    /// 16 or later, whose standbys can be followed.
    NewPostgres,
}

impl Engine {
    pub fn is_postgres(self) -> bool {
        matches!(self, Self::Postgres | Self::NewPostgres)
    }

    /// The type of a column that is compared byte by byte.
    pub fn exact_text(self) -> &'static str {
        if self.is_postgres() { "varchar(300)" } else { "varchar(300) COLLATE utf8mb4_bin" }
    }

    fn program(self, name: &str) -> Command {
        let directory = match self {
            Self::Mariadb => {
                PathBuf::from(if name == "mariadbd" { "/usr/sbin" } else { "/usr/bin" })
            }
            Self::Postgres => {
                let versions = fs::read_dir("/usr/lib/postgresql")
                    .expect("postgresql, which scripts/test installs");
                versions.map(|entry| entry.unwrap().path()).max().unwrap().join("bin")
            }
            Self::Mysql | Self::NewPostgres => {
                env::var_os("DATABASES").expect("DATABASES, which scripts/test sets").into()
            }
        };
        let mut command = Command::new(directory.join(name));
        command.current_dir("/").stdin(Stdio::null());
        match owner().filter(|_| self.is_postgres()) {
            Some(user) => drop(command.uid(user.uid.as_raw()).gid(user.gid.as_raw())),
            None if !self.is_postgres() => drop(command.arg("--no-defaults")),
            None => {}
        }
        command
    }

    fn small(self) -> [&'static str; 3] {
        let log = if self == Self::Mysql {
            "--innodb-redo-log-capacity=32M"
        } else {
            "--innodb-log-file-size=32M"
        };
        ["--innodb-buffer-pool-size=64M", log, "--user=root"]
    }

    /// Copying one is much faster than making one. All processes of a build share it.
    fn blank(self) -> PathBuf {
        let server = self.server();
        let version = run_tool(self.program(server).arg("--version"));
        let recipe = crc32fast::hash((version + &self.small().concat()).as_bytes());
        let kept = built(&format!("blank-{server}-{recipe:08x}"));
        let lock = fs::File::create(kept.with_extension("lock")).unwrap();
        lock.lock().unwrap();
        if !kept.exists() {
            let (draft, partial) = (self.initialize(), kept.with_extension("partial"));
            let _ = fs::remove_dir_all(&partial);
            copy(&draft.path().join("data"), &partial);
            let _ = fs::remove_file(partial.join("auto.cnf"));
            fs::rename(partial, &kept).unwrap();
        }
        kept
    }

    fn initialize(self) -> TempDir {
        let draft = directory();
        let option = if self.is_postgres() { "pgdata" } else { "datadir" };
        let (program, flags) = match self {
            Self::Mariadb => {
                ("mariadb-install-db", "--auth-root-authentication-method=normal --skip-test-db")
            }
            Self::Mysql => ("mysqld", "--initialize-insecure"),
            Self::Postgres | Self::NewPostgres => (
                "initdb",
                "-U root --auth-local=trust --auth-host=scram-sha-256 -E UTF8 --no-locale --no-sync",
            ),
        };
        let mut command = self.program(program);
        if !self.is_postgres() {
            command.args(self.small()).arg(own_tmpdir(&draft));
        }
        command.arg(format!("--{option}={}/data", draft.path().display()));
        run_tool(command.args(flags.split(' ')));
        draft
    }

    fn server(self) -> &'static str {
        match self {
            Self::Mariadb => "mariadbd",
            Self::Mysql => "mysqld",
            Self::Postgres | Self::NewPostgres => "postgres",
        }
    }
}

/// PostgreSQL does not run as root.
fn owner() -> Option<User> {
    User::from_name("nobody").unwrap().filter(|_| unistd::geteuid().is_root())
}

pub fn give_away(path: &Path) {
    owner().inspect(|user| unistd::chown(path, Some(user.uid), None).unwrap());
}

fn directory() -> TempDir {
    let directory = TempDir::new().unwrap();
    give_away(directory.path());
    directory
}

/// A server that starts deletes all temporary tables in its directory for them, even another's.
fn own_tmpdir(directory: &TempDir) -> String {
    format!("--tmpdir={}", directory.path().display())
}

pub fn copy(from: &Path, to: &Path) {
    run_tool(Command::new("cp").arg("-a").args([from, to]));
}

pub struct Database {
    pub engine: Engine,
    pub address: SocketAddr,
    pub directory: TempDir,
    /// For the next start.
    pub settings: Vec<String>,
    preload: Option<PathBuf>,
    server: Option<Child>,
}

impl Database {
    pub fn new(engine: Engine) -> Self {
        let database = Self::bare(engine, engine.fit_settings());
        database.sql(match engine.is_postgres() {
            true => "ALTER ROLE cache REPLICATION; CREATE PUBLICATION lookaside FOR ALL TABLES WITH (publish_via_partition_root)",
            false => "GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO cache; GRANT SELECT ON app.* TO cache",
        });
        database
    }

    /// With only these settings, and a user who may do nothing.
    pub fn bare(engine: Engine, settings: &str) -> Self {
        let mut database = Self::unstarted(engine, settings);
        copy(&engine.blank(), &database.data());
        database.start();
        let user = if engine.is_postgres() {
            "CREATE USER cache PASSWORD"
        } else {
            "CREATE USER cache IDENTIFIED BY"
        };
        run_tool(&mut database.client("", &format!("CREATE DATABASE app; {user} '{PASSWORD}'")));
        database
    }

    pub fn replica(&self) -> Self {
        let (mut replica, (host, port)) = (
            Self::unstarted(self.engine, self.engine.fit_settings()),
            (self.address.ip(), self.address.port()),
        );
        if self.engine.is_postgres() {
            let mut backup = self.engine.program("pg_basebackup");
            backup
                .args("-U root -R -c fast --no-sync -C -S standby -p".split(' '))
                .arg(port.to_string());
            run_tool(backup.arg("-h").arg(self.directory.path()).arg("-D").arg(replica.data()));
            replica.start();
            return replica;
        }
        copy(&self.engine.blank(), &replica.data());
        replica.start();
        let attach = match self.engine {
            Engine::Mariadb => format!(
                "CHANGE MASTER TO master_host='{host}', master_port={port}, master_user='cache', master_password='{PASSWORD}', master_use_gtid=slave_pos, master_connect_retry=1"
            ),
            _ => format!(
                "CHANGE REPLICATION SOURCE TO source_host='{host}', source_port={port}, source_user='cache', source_password='{PASSWORD}', source_auto_position=1, source_ssl=0, get_source_public_key=1"
            ),
        };
        run_tool(&mut replica.client("", &format!("{attach}; START REPLICA")));
        self.sql("CREATE TABLE copied (id int)");
        wait_until("the replica has caught up", || {
            replica.client("app", "SELECT * FROM copied").output().unwrap().status.success()
        });
        replica
    }

    fn unstarted(engine: Engine, settings: &str) -> Self {
        let settings = settings.split_whitespace().map(str::to_owned).collect();
        let (address, directory) = (private_address(), directory());
        Self { engine, address, directory, settings, preload: None, server: None }
    }

    pub fn data(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    pub fn start(&mut self) {
        let (engine, directory, ip, port) =
            (self.engine, self.directory.path().display(), self.address.ip(), self.address.port());
        let own = match engine {
            Engine::Mariadb => "",
            Engine::Mysql => "--mysqlx=OFF --performance-schema=OFF --sync-binlog=0",
            _ => "--shared_buffers=16MB --fsync=off",
        };
        let mut command = engine.program(engine.server());
        if engine.is_postgres() {
            command
                .args(format!("-D {directory}/data -k {directory} -h {ip} -p {port}").split(' '));
        } else {
            let id = u32::from_be_bytes([0, (port >> 8) as u8, port as u8, 0]) + 1;
            let place = format!(
                "--datadir={directory}/data --socket={directory}/socket --bind-address={ip} --port={port} --server-id={id}"
            );
            command.args(engine.small()).args(place.split(' ')).arg(own_tmpdir(&self.directory));
            command.args([
                "--skip-name-resolve",
                "--innodb-flush-log-at-trx-commit=2",
                "--max-allowed-packet=64M",
                "--relay-log=relay",
            ]);
        }
        let log = self.directory.path().join("log");
        command
            .envs(self.preload.iter().map(|library| ("LD_PRELOAD", library)))
            .args(own.split_whitespace())
            .args(self.settings.iter().map(|setting| format!("--{setting}")));
        let mut server = command
            .stderr(fs::File::create(&log).unwrap())
            .spawn()
            .expect("a database, which scripts/test installs");
        wait_until("the database serves", || {
            assert!(server.try_wait().unwrap().is_none(), "{}", fs::read_to_string(&log).unwrap());
            TcpStream::connect(self.address).is_ok()
                && self.client("", "SELECT 1").output().unwrap().status.success()
        });
        self.server = Some(server);
    }

    pub fn stop(&mut self) {
        self.end(if self.engine.is_postgres() { Signal::SIGINT } else { Signal::SIGTERM });
    }

    pub fn restart_with(&mut self, settings: &str) {
        self.stop();
        self.settings.extend(settings.split_whitespace().map(str::to_owned));
        self.start();
    }

    /// From now on the server cannot sync a file while a test has that locked.
    pub fn restart_on_slow_disk(&mut self, settings: &str) {
        let (source, library) = (self.directory.path().join("disk.c"), built("slow-disk.so"));
        let code = "#include <sys/file.h>\n#include <unistd.h>\n\
            int fdatasync(int fd) { flock(fd, LOCK_SH); flock(fd, LOCK_UN); return fsync(fd); }";
        // A server that starts while it is being written again would go without it.
        static BUILD: Once = Once::new();
        BUILD.call_once(|| {
            fs::write(&source, code).unwrap();
            run_tool(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]));
        });
        self.preload = Some(library);
        self.restart_with(settings);
    }

    pub fn url(&self) -> String {
        self.url_at(self.address)
    }

    pub fn url_at(&self, address: SocketAddr) -> String {
        format!(
            "{}://cache:{PASSWORD}@{address}/app",
            if self.engine.is_postgres() { "postgres" } else { "mysql" }
        )
    }

    #[track_caller]
    pub fn sql(&self, statements: &str) -> String {
        run_tool(&mut self.client("app", statements)).trim().into()
    }

    /// `;` and a space part the statements, each of which is its own transaction unless one says otherwise.
    /// With none, it reads them from its input.
    pub fn client(&self, database: &str, statements: &str) -> Command {
        let directory = self.directory.path();
        if self.engine.is_postgres() {
            let mut command = self.engine.program("psql");
            command
                .args("-XqAt -v ON_ERROR_STOP=1 -U root -p".split(' '))
                .arg(self.address.port().to_string());
            command.arg("-h").arg(directory).arg(if database.is_empty() {
                "postgres"
            } else {
                database
            });
            command.args(statements.split_terminator("; ").flat_map(|statement| ["-c", statement]));
            return command;
        }
        let mut command =
            self.engine.program(if self.engine == Engine::Mariadb { "mariadb" } else { "mysql" });
        command.args(["-uroot", "-NB", "--comments", "--default-character-set=utf8mb4", "-S"]);
        command.arg(directory.join("socket")).args(Some(database).filter(|name| !name.is_empty()));
        command.args(["-e", statements].iter().filter(|_| !statements.is_empty()));
        command
    }

    /// Of the threads and the child processes that the server has now.
    pub fn cpu_time(&self) -> Duration {
        let server = self.server.as_ref().unwrap().id().to_string();
        let children =
            run_tool(Command::new("ps").args(["-o", "pid=", "-p", &server, "--ppid", &server]));
        let tasks =
            children.split_whitespace().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")));
        let stats = tasks
            .flatten()
            .flatten()
            .flat_map(|task| fs::read_to_string(task.path().join("schedstat")));
        Duration::from_nanos(
            stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum(),
        )
    }

    pub fn end(&mut self, signal: Signal) {
        if let Some(mut server) = self.server.take() {
            let _ = kill(Pid::from_raw(server.id() as i32), signal);
            let _ = server.wait();
        }
    }
}

impl Engine {
    fn fit_settings(self) -> &'static str {
        match self {
            Self::Mariadb => {
                "log-bin=bin binlog-format=ROW binlog-row-metadata=FULL log-slave-updates"
            }
            Self::Mysql => {
                "log-bin=bin gtid-mode=ON enforce-gtid-consistency=ON binlog-row-metadata=FULL binlog-rows-query-log-events=ON"
            }
            _ => "wal_level=logical hot_standby_feedback=on",
        }
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.end(if self.engine.is_postgres() { Signal::SIGQUIT } else { Signal::SIGKILL });
    }
}

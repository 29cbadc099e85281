//! The cache server: joins protocol, store and drivers.
//!
//! A get goes from `core.rs` through `connections.rs` to `session/`, which
//! parses it, has `executor/read.rs` read the store, and queues the reply.

mod acceptor;
mod clock;
mod connections;
mod core;
mod counters;
mod daemon;
mod datagrams;
mod detail;
mod doorbell;
mod dump;
mod error;
mod executor;
mod extended;
mod guards;
mod inbox;
mod logging;
mod mail;
mod options;
mod peers;
mod prefault;
mod process;
mod replies;
mod session;
mod settings;
mod shared;
mod sockets;
mod stats;
mod watch;

use std::process::ExitCode;

use self::core::Core;
use crate::io::{self, CoreSpec, Launched};
use crate::store::Store;
use daemon::PidFile;
use error::StartError;
use options::Options;
use settings::Settings;
use shared::Shared;
use sockets::Sockets;

/// The whole program: serves until a signal ends it.
pub fn main() -> ExitCode {
    let options = match Options::from_command_line() {
        Ok(options) => options,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    logging::start(options.process.verbose.into());
    let outcome = if options.process.daemon && !daemon::is_daemon() {
        daemon::spawn().map_err(StartError::system("start the daemon"))
    } else {
        Settings::new(options).and_then(serve).map(|()| ExitCode::SUCCESS)
    };
    outcome.unwrap_or_else(|error| {
        tracing::error!("{error}");
        error.exit_code()
    })
}

fn serve(settings: Settings) -> Result<(), StartError> {
    let user = process::user_to_become(settings.process.user.as_deref())?;
    let signals = process::Signals::block()?;
    process::raise_limits(&settings);

    // Locking memory and low ports need root. Files should belong to the user.
    let seed = getrandom::u64().map_err(StartError::system("get a random seed"))?;
    let store = Store::create(settings.store_config(seed))?;
    if settings.process.lock_memory {
        store
            .lock_in_memory()
            .map_err(StartError::system("lock -m in memory for -k (see ulimit -l)"))?;
    }
    let mut sockets = Sockets::bind_network(&settings)?;
    if let Some(user) = user {
        process::become_user(&user)?;
    }
    sockets.bind_unix(&settings)?;
    let _release = sockets.release_at_exit()?;

    // The cores use it until the process ends.
    let shared: &'static Shared = Box::leak(Box::new(Shared::new(settings, store, &sockets)?));
    let launched = launch_cores(shared, &mut sockets)?;
    prefault::spawn(&shared.store).map_err(StartError::system("start a thread"))?;

    // As in memcached, serving matters more than these files.
    let options = &shared.settings.process;
    let _pid_file = options.pidfile.as_deref().map(|path| {
        PidFile::write(path).inspect_err(|error| tracing::warn!("cannot write {path:?}: {error}"))
    });
    if let Err(error) = daemon::write_port_file(&sockets.tcp_addresses, &sockets.udp_addresses) {
        tracing::warn!("cannot write the port file: {error}");
    }
    announce(&shared.settings, &sockets, launched);
    if options.daemon {
        daemon::detach(options.verbose > 0)
            .map_err(StartError::system("go into the background"))?;
    }
    signals.wait_for_stop()
}

fn launch_cores(shared: &'static Shared, sockets: &mut Sockets) -> Result<Launched, StartError> {
    let cores = shared.store.shard_ids().map(|id| {
        let own_sockets = sockets.take_for_core(id);
        CoreSpec {
            cpu: shared.settings.pinned_cpus.as_ref().map(|cpus| cpus[id.0]),
            waker: shared.mailbox(id).waker(),
            make_service: Box::new(move |driver, kind| {
                shared.driver.get_or_init(|| kind);
                Ok(Box::new(Core::new(shared, id, own_sockets, driver)?))
            }),
        }
    });
    Ok(io::launch(cores.collect(), shared.settings.driver)?)
}

fn announce(settings: &Settings, sockets: &Sockets, launched: Launched) {
    if let Some(cause) = launched.fallback_cause {
        tracing::warn!("using epoll, which is slower, because {cause}");
    }
    tracing::info!(
        "version {} on {sockets}; cores: {} {}; memory: {} MB; driver: {}",
        env!("CARGO_PKG_VERSION"),
        settings.cores,
        if settings.pinned_cpus.is_some() { "pinned" } else { "unpinned" },
        settings.memory_bytes >> 20,
        launched.driver,
    );
}

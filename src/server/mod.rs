//! The cache server: joins protocol, store and drivers.
//!
//! A get goes from `core.rs` through `connections.rs` to `session.rs`, which
//! parses it, has `executor.rs` read the store, and queues the reply.

mod acceptor;
mod clock;
mod connections;
mod core;
mod counters;
mod datagrams;
mod doorbell;
mod error;
mod executor;
mod logging;
mod mail;
mod options;
mod process;
mod replies;
mod session;
mod settings;
mod shared;
mod sockets;
mod stats;

use std::process::ExitCode;

use clap::Parser;

use self::core::Core;
use crate::io::{self, CoreSpec};
use error::StartError;
use options::Options;
use settings::Settings;
use shared::Shared;
use sockets::Sockets;

/// The whole program: serves until a signal ends it.
pub fn main() -> ExitCode {
    let options = match Options::try_parse() {
        Ok(options) => options,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    logging::start(options.verbose.into());
    match serve(options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            error.exit_code()
        }
    }
}

fn serve(options: Options) -> Result<(), StartError> {
    let settings = Settings::new(options)?;
    let user = process::user_to_become(settings.user.as_deref())?;
    let signals = process::Signals::block()?;
    process::raise_limits(&settings);

    // Low ports need root. A unix socket should belong to the user.
    let mut sockets = Sockets::bind_network(&settings)?;
    if let Some(user) = user {
        process::become_user(&user)?;
    }
    sockets.bind_unix(&settings)?;
    let _release = sockets.release_at_exit()?;

    // The cores use it until the process ends.
    let shared: &'static Shared = Box::leak(Box::new(Shared::new(settings, &sockets)?));
    let addresses = sockets.to_string();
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
    let launched = io::launch(cores.collect(), shared.settings.driver)?;

    if let Some(cause) = launched.fallback_cause {
        tracing::warn!("using epoll, which is slower, because {cause}");
    }
    let settings = &shared.settings;
    tracing::info!(
        "version {} on {addresses}; cores: {} {}; memory: {} MB; driver: {}",
        env!("CARGO_PKG_VERSION"),
        settings.cores,
        if settings.pinned_cpus.is_some() { "pinned" } else { "unpinned" },
        settings.memory_bytes >> 20,
        launched.driver,
    );
    signals.wait_for_stop()
}

//! The cache server: joins protocol, store and drivers.
//!
//! A get goes from `core/` through `connections.rs` to `session/`, which
//! parses it, has `executor/read.rs` read the store, and queues the reply.

mod acceptor;
mod connections;
mod core;
mod counters;
mod cpus;
mod crew;
mod daemon;
mod datagrams;
mod detail;
mod doorbell;
mod dump;
mod error;
mod executor;
mod extended;
mod following;
mod guards;
mod hot_keys;
mod inbox;
mod key_rules;
mod logging;
mod mail;
mod metrics;
mod options;
mod peers;
mod prefault;
mod process;
mod replies;
mod restart;
mod routing;
mod security;
mod session;
mod settings;
mod shared;
mod sockets;
mod stats;
mod tools;
mod vigil;
mod watch;

use std::process::ExitCode;

use crate::base::time::{Clock, system_time};
use crate::invalidation::{PipelinePlan, StartConditions};
use crate::io::{self, CoreSpec, Launched};
use crate::store::Store;
use crate::topology::{InvalidationConfig, Topology};
use core::Core;
use crew::{Crew, Link};
use daemon::PidFile;
use error::StartError;
use following::Following;
use following::options::FollowOptions;
use following::plan::Planner;
use options::Options;
use process::Signals;
use restart::Restart;
use routing::Routing;
use security::Security;
use settings::Settings;
use shared::Shared;
use sockets::Sockets;
use vigil::Charge;

/// The whole program: serves until a signal ends it.
pub fn main() -> ExitCode {
    let options = match Options::from_command_line() {
        Ok(options) => options,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    logging::start(options.process.verbose.into(), options.process.log_format);
    let outcome = if let Some(tool) = options.tool {
        tool.run().map(|()| ExitCode::SUCCESS)
    } else if options.routing.is_only_checking() {
        Settings::new(options).and_then(|settings| check_config(&settings))
    } else if options.following.dry_run {
        dry_run(&options)
    } else if options.process.daemon && !daemon::is_daemon() {
        daemon::spawn().map_err(StartError::system("start the daemon"))
    } else {
        Settings::new(options).and_then(serve).map(|()| ExitCode::SUCCESS)
    };
    let code = outcome.unwrap_or_else(|error| {
        tracing::error!("{error}");
        error.exit_code()
    });
    logging::flush();
    code
}

fn check_config(settings: &Settings) -> Result<ExitCode, StartError> {
    Security::read(&settings.security)?;
    if let Some((reloader, topology)) = routing::load(&settings.routing)? {
        settings.pass.read().map_err(StartError::Usage)?;
        let (file, pools) = (&reloader.origin().file, topology.pools.len());
        tracing::info!("{file} is valid; pools: {pools}");
    }
    Ok(ExitCode::SUCCESS)
}

fn dry_run(options: &Options) -> Result<ExitCode, StartError> {
    let (_, topology) = routing::load(&options.routing)?.unzip();
    following::dry_run(&plan_pipeline(&options.following, topology.as_ref())?.1)
        .map(|()| ExitCode::SUCCESS)
}

fn plan_pipeline(
    options: &FollowOptions,
    topology: Option<&Topology>,
) -> Result<(Planner, PipelinePlan), StartError> {
    let (planner, no_file) =
        (Planner::new(options, topology.is_some())?, InvalidationConfig::default());
    let plan = planner.plan(topology.map_or(&no_file, |topology| &topology.invalidation));
    Ok((planner, plan.map_err(StartError::Usage)?))
}

fn serve(settings: Settings) -> Result<(), StartError> {
    let user = process::user_to_become(settings.process.user.as_deref())?;
    let signals = Signals::block()?;
    let (reloader, topology) = routing::load(&settings.routing)?.unzip();
    let security = Security::read(&settings.security)?;
    let pass =
        reloader.is_some().then(|| settings.pass.read()).transpose().map_err(StartError::Usage)?;
    let planned = settings
        .following
        .is_wanted()
        .then(|| plan_pipeline(&settings.following, topology.as_ref()))
        .transpose()?;
    process::raise_limits(&settings);
    process::make_room_for_descriptors(&settings);

    // Locking memory and low ports need root. Files should belong to the user.
    let seed = getrandom::u64().map_err(StartError::system("get a random seed"))?;
    let config = settings.store_config(seed);
    config.check()?;
    let mut inherited = Vec::new();
    let (restart, store, clock) = match &settings.restart.memory_file {
        Some(path) => {
            let (restart, store) =
                Restart::prepare(path, &settings.restart, config, user.as_ref(), &mut inherited)?;
            let clock = restart.clock;
            (Some(restart), store, clock)
        }
        None => (None, Store::create(config)?, Clock::starting_at(system_time())),
    };
    if settings.process.lock_memory {
        store
            .lock_in_memory()
            .map_err(StartError::system("lock -m in memory for -k (see ulimit -l)"))?;
    }
    let mut sockets = Sockets::bind_network(&settings, &mut inherited)?;
    process::make_directories(&settings, user.as_ref())?;
    if let Some(user) = user {
        process::become_user(&user)?;
    }
    let cache_file = restart.as_ref().map(|restart| restart.cache_file.clone()).unwrap_or_default();
    let routing = reloader.as_ref().zip(topology).zip(pass);
    let routing = routing
        .map(|((reloader, topology), pass)| {
            Routing::new(&settings, reloader, topology, pass, &cache_file)
        })
        .transpose()?;
    let is_empty = routing.is_none() && restart.as_ref().is_none_or(|restart| restart.is_new);
    let cache = if routing.is_none() { store.identity() } else { 0 };
    let beginning = StartConditions { is_empty, cache, replay_from: None };
    let follow = |(planner, plan)| {
        signals.let_stop(|| Following::new(planner, plan, beginning, &cache_file))
    };
    let following = planned.map(follow).transpose()?;
    sockets.bind_unix(&settings, &mut inherited)?;
    drop(inherited);

    // Other threads use these until the process ends.
    let sockets: &'static Sockets = Box::leak(Box::new(sockets));
    let shared: &'static Shared = Box::leak(Box::new(Shared::new(
        settings, security, store, routing, following, clock, sockets,
    )?));
    if let Some(certificates) = &shared.security.certificates {
        let spawned = shared.security.refresher.spawn(certificates, || shared.nudge_all());
        spawned.map_err(StartError::system("start a thread"))?;
    }
    logging::write_in_background().map_err(StartError::system("start a thread"))?;
    let (crew, launched) = launch_cores(shared, sockets)?;
    let charge = match restart {
        Some(restart) => Charge::Lasting(restart.take_charge(crew, sockets)?),
        None => {
            crew.start(Vec::new());
            if shared.routing.as_ref().is_none_or(Routing::uses_own_store) {
                prefault::spawn(&shared.store).map_err(StartError::system("start a thread"))?;
            }
            Charge::Passing(crew)
        }
    };

    if let Some((listener, _)) = &sockets.metrics
        && let Err(error) = metrics::serve(listener, shared)
    {
        // The cores are serving, perhaps a predecessor's clients.
        tracing::error!("cannot serve --metrics: {error}");
    }
    shared.following.iter().for_each(Following::await_catching_up);
    let _pid_file = write_files(&shared.settings, sockets);
    announce(&shared.settings, sockets, launched);
    let options = &shared.settings.process;
    logging::flush();
    if options.daemon {
        daemon::detach(options.verbose > 0)
            .map_err(StartError::system("go into the background"))?;
    }
    daemon::report_ready();
    vigil::keep_until_stopped(&signals, reloader, shared, &charge)?;
    match charge {
        Charge::Lasting(tenure) => tenure.end(),
        Charge::Passing(crew) => {
            // A write in flight may yet need its delete spooled, and a pipeline its checkpoint.
            if shared.routing.is_some() || shared.following.is_some() {
                crew.stop();
            }
            sockets.release();
        }
    }
    Ok(())
}

fn launch_cores(
    shared: &'static Shared,
    sockets: &Sockets,
) -> Result<(Crew, Launched), StartError> {
    let (mut cores, mut links) = (Vec::new(), Vec::new());
    for id in shared.store.shard_ids() {
        let own_sockets = sockets.for_core(id).map_err(StartError::system("duplicate a socket"))?;
        let [crews_end, cores_end] = Link::pair();
        links.push(crews_end);
        cores.push(CoreSpec {
            cpu: shared.settings.pinned_cpus.as_ref().map(|cpus| cpus[id.0]),
            waker: shared.mailbox(id).waker(),
            may_use_tls: shared.security.certificates.is_some() || shared.routing.is_some(),
            make_service: Box::new(move |_, kind| {
                shared.driver.get_or_init(|| kind);
                Ok(Box::new(Core::new(shared, id, own_sockets, cores_end)?))
            }),
        });
    }
    Ok((Crew { shared, links }, io::launch(cores, shared.settings.driver)?))
}

/// As in memcached, serving matters more than these files.
fn write_files(settings: &Settings, sockets: &Sockets) -> Option<PidFile> {
    let pid_file = settings.process.pidfile.as_deref().and_then(|path| {
        let written = PidFile::write(path);
        written.inspect_err(|error| tracing::warn!("cannot write {path:?}: {error}")).ok()
    });
    let tcp: Vec<_> = sockets.tcp_addresses.iter().map(|&(address, _)| address).collect();
    if let Err(error) = daemon::write_port_file(&tcp, &sockets.udp_addresses) {
        tracing::warn!("cannot write the port file: {error}");
    }
    pid_file
}

fn announce(settings: &Settings, sockets: &Sockets, launched: Launched) {
    if let Some(cause) = launched.fallback_cause {
        tracing::warn!("using epoll, which is slower, because {cause}");
    }
    settings.security.warn_of_unused_roots(&sockets.tcp_addresses);
    tracing::info!(
        "version {} on {sockets}; cores: {} {}; memory: {} MB; driver: {}",
        env!("CARGO_PKG_VERSION"),
        settings.cores,
        if settings.pinned_cpus.is_some() { "pinned" } else { "unpinned" },
        settings.memory_bytes >> 20,
        launched.driver,
    );
}

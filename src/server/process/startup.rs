//! The order of the start. Each step takes the result of the one before it.
//!
//! All that can fail comes before the cores are started, because in a takeover that is the moment at
//! which the old process stops.

use std::sync::OnceLock;
use std::time::Instant;
use std::{iter, thread};

use nix::unistd::User;
use socket2::Socket;

use super::announce::announce;
use super::daemon::PidFile;
use super::hooks::{ProcessAdmin, ThisProcess};
use super::signals::Signals;
use super::sockets::Sockets;
use super::supervisor::{Lifetime, Supervisor};
use super::{limits, prefault, user};
use crate::base::latest::Latest;
use crate::base::time::{Clock, since_1970, system_time};
use crate::invalidation::{PipelinePlan, StartConditions};
use crate::io::xdp::{Xdp, XdpMode};
use crate::io::{self, CoreSpec, Nodes, Waker};
use crate::net::Reloader;
use crate::server::config::Settings;
use crate::server::engine::{Budget, Cache, EngineParts};
use crate::server::error::StartError;
use crate::server::handoff::{ControlChannel, FlashFile, Restart, Start, Workers};
use crate::server::mailbox::{CoreId, Mailboxes};
use crate::server::observe::{StatSources, Telemetry, Watchers, logging, metrics};
use crate::server::roles::{
    CatchUps, PipelineHost, Planner, ProgressSignal, Role, RouterFiles, RouterRole,
};
use crate::server::security::Security;
use crate::server::worker::{RouterCore, Worker, WorkerParts};
use crate::store::Store;

/// Serves until a signal ends the process, or a successor does.
pub fn serve(settings: Settings) -> Result<(), StartError> {
    let settings = leak(settings);
    let user = user::user_to_become(settings.process.user.as_deref())?;
    // This comes before any other thread exists.
    let signals = Signals::block()?;
    let files = Files::read(settings)?;
    let resources = Resources::acquire(settings, user.as_ref())?;
    let unprivileged = resources.drop_root(user)?;
    let assembled = unprivileged.assemble(settings, files, &signals)?;
    let (supervisor, _pid_file) = assembled.launch()?;
    supervisor.run(&signals)
}

/// The files that only root may be able to read.
struct Files {
    router: Option<RouterFiles>,
    security: Security,
    pipeline: Option<(Planner, Vec<PipelinePlan>)>,
}

/// What may need root to get: locked memory, low ports, AF_XDP, and files that are to be the user's.
struct Resources {
    store: Store,
    flash_files: Vec<FlashFile>,
    clock: Clock,
    restart: Option<Restart>,
    sockets: Sockets,
    /// A predecessor's sockets that no listener has claimed yet.
    inherited: Vec<Socket>,
}

/// The same, once the process is no longer root. Files that it makes from now on are the user's.
struct Unprivileged(Resources);

/// Every part that threads share, with no core running yet.
struct Assembled {
    sources: &'static StatSources,
    engine: EngineParts,
    flash_files: &'static [FlashFile],
    sockets: &'static Sockets,
    restart: Option<Restart>,
    reloader: Option<Reloader>,
}

impl Files {
    fn read(settings: &Settings) -> Result<Self, StartError> {
        let (router, security) =
            (RouterFiles::read(settings)?, Security::read(&settings.security)?);
        let topology = router.as_ref().map(|files| &files.topology);
        let plan = || Planner::with_first_plans(&settings.pipeline, topology);
        let pipeline = settings.pipeline.is_wanted_in(router.is_some()).then(plan).transpose()?;
        Ok(Self { router, security, pipeline })
    }
}

impl Resources {
    fn acquire(settings: &Settings, user: Option<&User>) -> Result<Self, StartError> {
        limits::raise_limits(settings);
        limits::make_room_for_descriptors(settings);
        let seed = getrandom::u64().map_err(StartError::system("get a random seed"))?;
        // No file is made for settings that cannot work.
        settings.store_config(seed, iter::empty()).check()?;
        let flash_files = FlashFile::open_all(&settings.flash.files, user)?;
        let config = settings.store_config(seed, flash_files.iter().map(|file| file.id));
        let mut inherited = Vec::new();
        let nodes = Nodes::to_spread_over(settings.cpus());
        let mut open = || match &settings.restart.memory_file {
            Some(path) => {
                let (restart, store) = Restart::prepare(
                    path,
                    &settings.restart,
                    (config, settings.cores),
                    user,
                    &mut inherited,
                )?;
                Ok::<_, StartError>((store, restart.clock(), Some(restart)))
            }
            None => Ok((Store::create(config)?, Clock::starting_at(system_time()), None)),
        };
        let (mut store, clock, restart) = match nodes {
            Some(nodes) => nodes.interleave_during(open),
            None => open(),
        }?;
        let cache_file = restart.as_ref().map(Restart::cache_file).unwrap_or_default();
        flash_files.iter().try_for_each(|file| file.claim(&cache_file, user))?;
        store.use_flash(settings.flash.geometry.clone(), settings.flash.tuning);
        if let Some(Err(error)) = nodes.map(|nodes| store.interleave(&nodes.0)) {
            tracing::warn!("cannot spread the cache over NUMA nodes: {error}");
        }
        if settings.process.lock_memory {
            let locked = store.lock_in_memory();
            locked.map_err(StartError::system("lock -m in memory for -k (see ulimit -l)"))?;
        }
        let sockets = Sockets::bind_network(settings, &mut inherited)?;
        user::make_directories(settings, user)?;
        Ok(Self { store, flash_files, clock, restart, sockets, inherited })
    }

    fn drop_root(self, user: Option<User>) -> Result<Unprivileged, StartError> {
        user.iter().try_for_each(user::become_user)?;
        Ok(Unprivileged(self))
    }
}

impl Unprivileged {
    fn assemble(
        self,
        settings: &'static Settings,
        files: Files,
        signals: &Signals,
    ) -> Result<Assembled, StartError> {
        let Resources { store, flash_files, clock, restart, mut sockets, mut inherited } = self.0;
        let wakers: Result<Vec<_>, _> = (0..settings.cores).map(|_| Waker::new()).collect();
        let wakers = wakers.map_err(StartError::system("make a core's waker"))?;
        let (store, mailboxes) = (leak(store), leak(Mailboxes::new(&wakers)));

        let cache_file = restart.as_ref().map(Restart::cache_file).unwrap_or_default();
        let router = files.router.map(|files| RouterRole::new(settings, files, &cache_file));
        let (router, reloader) = router.transpose()?.unzip();
        let role = router.map_or(Role::Cache, |router| Role::Router(leak(router)));
        let conditions = start_conditions(role, store, restart.as_ref());
        let progress = leak(ProgressSignal::new(mailboxes));
        let follow = |(planner, plans)| {
            signals.let_stop(|| {
                PipelineHost::new(
                    planner,
                    plans,
                    conditions,
                    &cache_file,
                    role,
                    mailboxes,
                    progress,
                )
            })
        };
        let pipeline = files.pipeline.map(follow).transpose()?.map(leak);
        let catch_ups = leak(CatchUps::new(role, pipeline, progress));
        catch_ups.spawn().map_err(StartError::system("start a thread"))?;
        sockets.bind_unix(settings, &mut inherited)?;

        let security =
            leak(Security { transports: sockets.tcp_addresses.clone(), ..files.security });
        let watchers = Watchers::new(mailboxes, since_1970);
        let telemetry = leak(Telemetry::new(settings.cores, watchers, settings.counts_detail));
        let coverage = match (pipeline, role) {
            (None, Role::Router(router)) => &router.followers.coverage,
            _ => leak(Latest::default()),
        };
        let sources = leak(StatSources {
            settings,
            store,
            telemetry,
            mailboxes,
            certificates: security.certificates.as_ref(),
            role,
            pipeline,
            coverage,
            clock,
            listening: sockets.listening(clock.started().seconds()),
            driver: OnceLock::new(),
            baseline: Default::default(),
        });
        let budget = leak(Budget::new(settings.buffer_sizes(), settings.cores));
        let (settings, admin) = (&settings.commands, leak(ProcessAdmin(sources, catch_ups)));
        let engine = EngineParts {
            store,
            settings,
            mailboxes,
            telemetry,
            security,
            coverage,
            pipeline,
            admin,
            budget,
        };
        let (flash_files, sockets) = (flash_files.leak(), leak(sockets));
        Ok(Assembled { sources, engine, flash_files, sockets, restart, reloader })
    }
}

impl Assembled {
    fn launch(mut self) -> Result<(Supervisor, Option<PidFile>), StartError> {
        let &StatSources { settings, role, pipeline, .. } = self.sources;
        self.spawn_helper_threads().map_err(StartError::system("start a thread"))?;
        let (workers, channels) = Workers::new(&self.engine, role);
        let cores = (0..).map(CoreId).zip(channels);
        let cores = cores.map(|(id, control)| self.core_spec(id, control));
        let launched = io::launch(cores.collect::<Result<_, _>>()?, settings.driver)?;
        self.sources.driver.get_or_init(|| launched.driver);
        let lifetime = self.start_cores(workers)?;

        // The cores are serving, perhaps a predecessor's clients, so this failure is not fatal.
        for (listener, _) in &self.sockets.metrics {
            if let Err(error) = metrics::serve(listener, self.sources) {
                tracing::error!("cannot serve --metrics: {error}");
            }
        }
        self.flash_files.iter().for_each(FlashFile::trim);
        pipeline.inspect(|host| host.await_catching_up());
        role.router().inspect(|router| router.followers.await_first_answers());
        let pid_file = announce(settings, self.sockets, launched)?;
        self.sockets.xdp.as_deref().into_iter().for_each(take_over_xdp);
        let (security, router) = (self.engine.security, role.router().zip(self.reloader));
        Ok((Supervisor { lifetime, settings, security, router, pipeline }, pid_file))
    }

    fn spawn_helper_threads(&self) -> std::io::Result<()> {
        let EngineParts { security, mailboxes, budget, .. } = self.engine;
        if let Some(certificates) = &security.certificates {
            security.refresher.spawn(certificates, || mailboxes.nudge_all())?;
        }
        io::limit_heap(budget.sizes.share_bytes, mailboxes.all().len())?;
        logging::write_in_background()
    }

    fn core_spec(&self, id: CoreId, control: ControlChannel) -> Result<CoreSpec, StartError> {
        let &StatSources { settings, role, clock, certificates, .. } = self.sources;
        let sockets =
            self.sockets.for_core(id).map_err(StartError::system("duplicate a socket"))?;
        let parts = WorkerParts {
            id,
            engine: self.engine,
            settings: settings.worker,
            clock,
            sockets,
            flash_files: self.flash_files,
            control,
        };
        let xdp_queues = self.sockets.xdp.as_ref().map(|xdp| xdp.take_queues(id.0, settings.cores));
        Ok(CoreSpec {
            cpu: settings.pinned_cpus.as_ref().map(|cpus| cpus[id.0]),
            waker: self.engine.mailboxes[id].waker(),
            may_use_tls: certificates.is_some() || matches!(role, Role::Router(_)),
            xdp_queues: xdp_queues.unwrap_or_default(),
            sizes: self.engine.budget.sizes.of_driver(),
            make_service: Box::new(move |_| {
                let now = Instant::now();
                Ok(match role {
                    Role::Cache => Box::new(Worker::new(parts, Cache, now)?),
                    Role::Router(role) => {
                        Box::new(Worker::new(parts, RouterCore::new(role, id), now)?)
                    }
                })
            }),
        })
    }

    fn start_cores(&mut self, workers: Workers) -> Result<Lifetime, StartError> {
        let (&StatSources { settings, store, role, .. }, sockets) = (self.sources, self.sockets);
        if let Some(restart) = self.restart.take() {
            let server = restart.start_serving(workers, leak(ThisProcess { sockets, settings }))?;
            // Serving a predecessor's clients matters more than this thread.
            let _ = prefault::spawn_for_file(store);
            return Ok(Lifetime::Persistent(server));
        }
        workers.start(Start::Cold, Vec::new());
        if role.router().is_none_or(RouterRole::uses_own_store) {
            prefault::spawn(store).map_err(StartError::system("start a thread"))?;
        }
        Ok(Lifetime::Ephemeral(workers, sockets))
    }
}

/// The kernel's sockets serve until a predecessor has left the queues, and for good if this fails.
fn take_over_xdp(xdp: &'static Xdp) {
    let succeed = move || match xdp.succeed() {
        Ok(()) => tracing::info!("xdp: {xdp}"),
        Err(error) => tracing::error!("serving UDP without --xdp: {error}"),
    };
    if xdp.mode() == XdpMode::Waiting
        && let Err(error) = thread::Builder::new().name("xdp".into()).spawn(succeed)
    {
        tracing::error!("serving UDP without --xdp: cannot start a thread: {error}");
    }
}

/// What a pipeline may assume of the cache that it deletes from. A router knows nothing of its servers' items.
fn start_conditions(role: Role, store: &Store, restart: Option<&Restart>) -> StartConditions {
    let (is_empty, cache) = match role {
        Role::Cache => (restart.is_none_or(|restart| restart.is_new), store.identity()),
        Role::Router(_) => (false, 0),
    };
    StartConditions { is_empty, cache, replay_from: None }
}

/// Other threads use such a part until the process ends.
fn leak<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}

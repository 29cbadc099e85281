//! Joins `crate::invalidation` to the server: its flags, its way in, and `--max-lag`.

pub mod options;
pub mod plan;

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{process, thread};

use crossbeam::queue::SegQueue;
use socket2::Socket;

use super::error::StartError;
use super::shared::Shared;
use super::sockets::patiently;
use crate::base::directory::{CacheFileId, DirectoryLock};
use crate::invalidation::{
    self, Access, FollowError, Pipeline, PipelinePlan, StartConditions, Storage,
};
use crate::net::blocking::BlockingConnection;
use crate::protocol::Invalidation;
use crate::store::ShardId;
use crate::topology::{Address, InvalidationConfig, Topology};
use options::MaxLag;
use plan::Planner;

/// It serves the pipeline's connections.
const HOST: ShardId = ShardId(0);
/// How long a start waits for the pipeline before it says that it serves.
const START_TIMEOUT: Duration = Duration::from_secs(2);
const START_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// `EX_IOERR`
const EXIT_CANNOT_START: i32 = 74;

pub struct Following {
    pub pipeline: Pipeline,
    planner: Planner,
    max_lag: Option<Duration>,
    /// Connections that a core has yet to take.
    knocks: SegQueue<Socket>,
    _lock: DirectoryLock,
}

impl Following {
    pub fn new(
        planner: Planner,
        plan: PipelinePlan,
        beginning: StartConditions,
        cache_file: &CacheFileId,
    ) -> Result<Self, StartError> {
        let options = &planner.options;
        let Some(directory) = options.state_dir.clone() else {
            return Err(StartError::Usage(
                "the pipeline needs --state-dir DIRECTORY, for its checkpoint".into(),
            ));
        };
        let lock = patiently(|| DirectoryLock::take(&directory, "pipeline", cache_file));
        let lock = lock.map_err(StartError::directory("--state-dir", &directory))?;
        let storage =
            Storage { directory, journal_bytes: options.journal_limit.saturating_mul(1 << 20) };
        let unfit = cannot_follow(&plan);
        let beginning = StartConditions { replay_from: options.replay_from, ..beginning };
        Ok(Self {
            pipeline: Pipeline::prepare(plan, storage, beginning).map_err(unfit)?,
            max_lag: options.lag_limit(),
            planner,
            knocks: SegQueue::new(),
            _lock: lock,
        })
    }

    pub fn start(&'static self, shared: &'static Shared) {
        let connect = Arc::new(|address: &Address| match &shared.routing {
            Some(routing) if *address != Address::Local => routing.connect(address),
            _ => {
                let (ours, cores) = UnixStream::pair()?;
                self.knocks.push(cores.into());
                shared.mailbox(HOST).nudge();
                BlockingConnection::new(ours.into())
            }
        });
        let with_topology = Arc::new(|visit: &mut dyn FnMut(&Topology)| {
            let snapshot = shared.routing.as_ref().map(|routing| routing.shared_router.snapshot());
            snapshot.iter().flat_map(|snapshot| snapshot.topologies()).for_each(visit);
        });
        let is_down = Arc::new(|address: &Address| {
            let snapshot = shared.routing.as_ref().map(|routing| routing.shared_router.snapshot());
            let mut servers = snapshot.iter().flat_map(|snapshot| snapshot.statuses());
            servers.any(|server| server.address == address && !server.report.is_up)
        });
        if let Err(error) = self.pipeline.start(Access { connect, with_topology, is_down }) {
            tracing::error!("stopping, because the pipeline cannot start: {error}");
            process::exit(EXIT_CANNOT_START);
        }
    }

    /// So that whoever waits for the start does not, as a rule, find that keys miss.
    pub fn await_catching_up(&self) {
        let (status, began) = (&self.pipeline.status, Instant::now());
        while status.own_lag().is_none() || status.coverage.snapshot().suspends_any() {
            if began.elapsed() > START_TIMEOUT {
                return;
            }
            thread::sleep(START_POLL_INTERVAL);
        }
    }

    /// The plan that a reloaded file gives, if that is another and the database suits it.
    pub fn replan(&self, file: &InvalidationConfig) -> Result<Option<PipelinePlan>, String> {
        let (old, plan) = (self.pipeline.plan(), self.planner.plan(file)?);
        let checked = if plan.subject.database == old.subject.database {
            // A template with a fault is taken, and its keys miss until that is fixed. With no
            // prefix, that would let a slip empty the cache.
            invalidation::check_templates(&plan.subject, |template| {
                template.extent() == Invalidation::Flush
                    && !old.subject.templates.contains(template)
            })
        } else {
            invalidation::check_database(&plan.subject)
        };
        checked.map_err(|trouble| cannot_follow(&plan)(trouble).to_string())?;
        Ok(Some(plan).filter(|plan| *plan != *old))
    }

    pub fn knocks(&self, core: ShardId) -> impl Iterator<Item = Socket> {
        std::iter::from_fn(move || if core == HOST { self.knocks.pop() } else { None })
    }

    #[inline]
    pub fn is_behind(&self) -> bool {
        self.pipeline.status.is_behind(self.max_lag)
    }

    pub fn has_own_max_lag(&self) -> bool {
        matches!(self.planner.options.max_lag, Some(MaxLag::Of(_)))
    }
}

pub fn dry_run(plan: &PipelinePlan) -> Result<(), StartError> {
    invalidation::dry_run(&plan.subject).map_err(cannot_follow(plan))
}

fn cannot_follow(plan: &PipelinePlan) -> impl FnOnce(FollowError) -> StartError + use<> {
    let database = plan.subject.database.to_string();
    move |trouble| match trouble {
        FollowError::Unfit(_) => {
            StartError::Config(format!("cannot follow {database}:\n  {trouble}"))
        }
        _ => StartError::Unavailable(format!("cannot follow {database}: {trouble}")),
    }
}

//! What makes the server follow a database: `crate::invalidation` joined to its flags and to the cores.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{process, thread};

use super::catch_up::ProgressSignal;
use super::planner::Planner;
use super::router::Role;
use crate::base::directory::{CacheFileId, DirectoryLock};
use crate::base::retry::retry_while_in_use;
use crate::invalidation::{
    self, Access, FollowError, Pipeline, PipelinePlan, StartConditions, Storage,
};
use crate::io::Waker;
use crate::net::blocking::BlockingConnection;
use crate::protocol::Invalidation;
use crate::server::config::MaxLag;
use crate::server::error::StartError;
use crate::server::mailbox::{CoreId, Mailboxes};
use crate::topology::{Address, InvalidationConfig, Topology};

/// This core serves the pipeline's connections.
const HOST: CoreId = CoreId(0);
/// How long a start waits for the pipeline before it says that it serves.
const START_TIMEOUT: Duration = Duration::from_secs(2);
const START_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// `EX_IOERR`
const EXIT_CANNOT_START: i32 = 74;

/// The invalidation pipeline of this process.
pub struct PipelineHost {
    pub pipeline: Pipeline,
    planner: Planner,
    max_lag: Option<Duration>,
    role: Role,
    mailboxes: &'static Mailboxes,
    _lock: DirectoryLock,
}

impl PipelineHost {
    pub fn new(
        planner: Planner,
        plan: PipelinePlan,
        conditions: StartConditions,
        cache_file: &CacheFileId,
        role: Role,
        mailboxes: &'static Mailboxes,
        progress: &'static ProgressSignal,
    ) -> Result<Self, StartError> {
        let options = &planner.options;
        let Some(directory) = options.state_dir.clone() else {
            return Err(StartError::Usage(
                "the pipeline needs --state-dir DIRECTORY, for its checkpoint".into(),
            ));
        };
        let lock = retry_while_in_use(|| DirectoryLock::take(&directory, "pipeline", cache_file));
        let lock = lock.map_err(StartError::directory("--state-dir", &directory))?;
        let storage =
            Storage { directory, journal_bytes: options.journal_limit.saturating_mul(1 << 20) };
        let unfit = cannot_follow(&plan);
        let conditions = StartConditions { replay_from: options.replay_from, ..conditions };
        let pipeline = Pipeline::prepare(plan, storage, conditions).map_err(unfit)?;
        let waker = Waker::new().map_err(StartError::system("make the pipeline's waker"))?;
        pipeline.status.catch_ups.connect(waker, || progress.raise());
        Ok(Self { pipeline, max_lag: options.lag_limit(), planner, role, mailboxes, _lock: lock })
    }

    pub fn start(&self) {
        let (router, mailbox) = (self.role.router(), &self.mailboxes[HOST]);
        let connect = Arc::new(move |address: &Address| match router {
            Some(router) if *address != Address::Local => router.connect(address),
            _ => {
                let (ours, cores) = UnixStream::pair()?;
                mailbox.post_pipeline_connection(cores.into());
                BlockingConnection::new(ours.into())
            }
        });
        let with_topology = Arc::new(move |visit: &mut dyn FnMut(&Topology)| {
            let snapshot = router.map(|router| router.shared_router.snapshot());
            snapshot.iter().flat_map(|snapshot| snapshot.topologies()).for_each(visit);
        });
        let is_down = Arc::new(move |address: &Address| {
            let snapshot = router.map(|router| router.shared_router.snapshot());
            let mut servers = snapshot.iter().flat_map(|snapshot| snapshot.statuses());
            servers.any(|server| server.address == address && !server.report.is_up)
        });
        if let Err(error) = self.pipeline.start(Access { connect, with_topology, is_down }) {
            tracing::error!("stopping, because the pipeline cannot start: {error}");
            process::exit(EXIT_CANNOT_START);
        }
    }

    /// Waits a short while for the pipeline, so that the first clients seldom find that keys miss.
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
        let checked = if plan.source.database == old.source.database {
            // A template with a fault is taken, and its keys miss until that is fixed. With no
            // prefix, that would let a slip empty the cache.
            invalidation::check_templates(&plan.source, |template| {
                template.key_range() == Invalidation::Flush
                    && !old.source.templates.contains(template)
            })
        } else {
            invalidation::check_database(&plan.source)
        };
        checked.map_err(|error| cannot_follow(&plan)(error).to_string())?;
        Ok(Some(plan).filter(|plan| *plan != *old))
    }

    /// By more than `--max-lag`.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.pipeline.status.is_behind(self.max_lag)
    }

    pub fn has_own_max_lag(&self) -> bool {
        matches!(self.planner.options.max_lag, Some(MaxLag::Of(_)))
    }
}

pub fn dry_run(plan: &PipelinePlan) -> Result<(), StartError> {
    invalidation::dry_run(&plan.source).map_err(cannot_follow(plan))
}

fn cannot_follow(plan: &PipelinePlan) -> impl FnOnce(FollowError) -> StartError + use<> {
    let database = plan.source.database.to_string();
    move |error| match error {
        FollowError::Unfit(_) => {
            StartError::Config(format!("cannot follow {database}:\n  {error}"))
        }
        _ => StartError::Unavailable(format!("cannot follow {database}: {error}")),
    }
}

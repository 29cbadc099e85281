//! What makes the server follow databases: `crate::invalidation` joined to its flags and to the cores.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{process, thread};

use super::catch_up::ProgressSignal;
use super::planner::Planner;
use super::router::Role;
use crate::base::directory::{CacheFileId, DirectoryLock};
use crate::base::retry::retry_while_in_use;
use crate::invalidation::{
    self, Access, FollowError, Pipeline, PipelinePlan, Pipelines, StartConditions, Storage,
};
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

/// The pipelines that a reload comes to, each with its new plan if it has to start again.
pub struct Replan(Vec<(Arc<Pipeline>, Option<PipelinePlan>)>);

/// The invalidation pipelines of this process.
pub struct PipelineHost {
    pub pipelines: Pipelines,
    planner: Planner,
    pub max_lag: Option<Duration>,
    role: Role,
    mailboxes: &'static Mailboxes,
    _lock: DirectoryLock,
}

impl PipelineHost {
    pub fn new(
        planner: Planner,
        plans: Vec<PipelinePlan>,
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
        let conditions = StartConditions { replay_from: options.replay_from, ..conditions };
        let pipelines = Pipelines::new(storage, || progress.raise());
        let prepare = |plan| {
            let unfit = cannot_follow(&plan);
            let pipeline = pipelines.create(plan, Some(conditions));
            pipeline.and_then(|pipeline| pipeline.prepare().map(|()| pipeline)).map_err(unfit)
        };
        pipelines.set_list(plans.into_iter().map(prepare).collect::<Result<_, _>>()?);
        Ok(Self { pipelines, max_lag: options.lag_limit(), planner, role, mailboxes, _lock: lock })
    }

    /// Starts the pipelines that are not running.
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
        if let Err(error) = self.pipelines.start(&Access { connect, with_topology, is_down }) {
            tracing::error!("stopping, because the pipeline cannot start: {error}");
            process::exit(EXIT_CANNOT_START);
        }
    }

    /// Waits a short while for the pipeline, so that the first clients seldom find that keys miss.
    pub fn await_catching_up(&self) {
        let began = Instant::now();
        while self
            .pipelines
            .any(|it| it.own_lag().is_none() || it.coverage.snapshot().suspends_any())
        {
            if began.elapsed() > START_TIMEOUT {
                return;
            }
            thread::sleep(START_POLL_INTERVAL);
        }
    }

    /// What a reloaded file makes of the pipelines, if the databases suit it. It changes nothing.
    pub fn replan(&self, file: &InvalidationConfig) -> Result<Replan, String> {
        let running = self.pipelines.all();
        let replan = |plan: PipelinePlan| {
            let unfit = cannot_follow(&plan);
            let outcome = match running.iter().find(|it| it.name == plan.source.name) {
                Some(pipeline) => check_change(&pipeline.plan(), &plan).map(|()| {
                    (Arc::clone(pipeline), Some(plan).filter(|plan| *plan != *pipeline.plan()))
                }),
                None => invalidation::check_database(&plan.source)
                    .and_then(|()| Ok((self.pipelines.create(plan, None)?, None))),
            };
            outcome.map_err(|error| unfit(error).to_string())
        };
        self.planner.plans(file)?.into_iter().map(replan).collect::<Result<_, _>>().map(Replan)
    }

    /// Stops the pipelines that have gone or changed. Call [`Self::start`] next.
    pub fn adopt(&self, Replan(replanned): Replan) {
        let (list, plans): (Vec<_>, Vec<_>) = replanned.into_iter().unzip();
        for (pipeline, plan) in list.iter().zip(plans) {
            if let Some(plan) = plan {
                pipeline.stop();
                pipeline.set_plan(plan);
            }
        }
        self.pipelines.set_list(list);
    }

    /// Whether any pipeline is behind by more than `--max-lag`.
    pub fn is_behind(&self) -> bool {
        self.pipelines.any(|status| status.is_behind(self.max_lag))
    }

    pub fn has_own_max_lag(&self) -> bool {
        matches!(self.planner.options.max_lag, Some(MaxLag::Of(_)))
    }
}

/// Ends as soon as the dry run of any database does.
pub fn dry_run(plans: Vec<PipelinePlan>) -> Result<(), StartError> {
    let (sender, outcomes) = mpsc::channel();
    for plan in plans {
        let sender = sender.clone();
        let run = move || {
            drop(sender.send(invalidation::dry_run(&plan.source).map_err(cannot_follow(&plan))))
        };
        thread::Builder::new().spawn(run).map_err(StartError::system("start a thread"))?;
    }
    drop(sender);
    outcomes.recv().unwrap_or_else(|_| Err(StartError::Unavailable("the dry run has died".into())))
}

fn check_change(old: &PipelinePlan, new: &PipelinePlan) -> Result<(), FollowError> {
    if new.source.database != old.source.database {
        return invalidation::check_database(&new.source);
    }
    // A template with a fault is taken, and its keys miss until that is fixed. With no prefix, that
    // would let a slip empty the cache.
    invalidation::check_templates(&new.source, |template| {
        template.key_range() == Invalidation::Flush && !old.source.templates.contains(template)
    })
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

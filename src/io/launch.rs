//! Starts the cores' threads, all on one kind of driver.

use std::sync::mpsc::{self, Receiver, Sender};
use std::{fmt, io, process, thread};

use core_affinity::CoreId;
use glommio::LocalExecutor;
use nix::sys::resource::{Resource, getrlimit};

use super::driver::{Driver, DriverSizes};
use super::epoll::Epoll;
use super::ring::Ring;
use super::schedule::{self, Service};
use super::tls::TlsDriver;
use super::waker::Waker;
use super::xdp::{XdpDriver, XdpQueue};

/// `EX_SOFTWARE`
const EXIT_CORE_DIED: i32 = 70;

/// The values of `--driver`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DriverKind {
    #[value(name = "io_uring", alias = "io-uring")]
    IoUring,
    Epoll,
}

impl fmt::Display for DriverKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::IoUring => "io_uring",
            Self::Epoll => "epoll",
        })
    }
}

type MakeService = Box<dyn FnOnce(&mut dyn Driver) -> io::Result<Box<dyn Service>> + Send>;

/// What [`launch`] needs to start one core.
pub struct CoreSpec {
    pub cpu: Option<usize>,
    pub waker: Waker,
    pub may_use_tls: bool,
    pub xdp_queues: Vec<XdpQueue>,
    pub sizes: DriverSizes,
    /// Runs on the core's own thread.
    pub make_service: MakeService,
}

/// The driver on which the cores have started.
pub struct Launched {
    pub driver: DriverKind,
    /// Why epoll took over, if nobody asked for it.
    pub fallback_cause: Option<LaunchError>,
}

/// Why the cores, or their rings, did not start.
#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("io_uring cannot start: {0}{hint}", hint = hint(.0))]
    Ring(io::Error),
    #[error("glommio cannot start: {0}{hint}", hint = memlock_hint())]
    Glommio(io::Error),
    #[error("cannot start a core: {0}")]
    Core(#[from] io::Error),
}

fn hint(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => {
            "; seccomp or kernel.io_uring_disabled forbids it".into()
        }
        Some(libc::ENOSYS) => "; the kernel lacks it, or seccomp hides it".into(),
        Some(libc::EINVAL) => "; it needs Linux 6.1".into(),
        Some(libc::ENOMEM) => memlock_hint(),
        _ => String::new(),
    }
}

fn memlock_hint() -> String {
    let limit_kb = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft >> 10);
    format!("; the memlock limit (ulimit -l) is {limit_kb} KB, and each core needs up to 512")
}

/// A driver for the calling thread alone: io_uring if it works here.
pub fn open_driver() -> io::Result<Box<dyn Driver>> {
    let waker = Waker::new()?;
    Ok(match Ring::new(waker.clone(), DriverSizes::FULL) {
        Ok(ring) => Box::new(ring),
        Err(_) => Box::new(Epoll::new(waker, DriverSizes::FULL)?),
    })
}

/// Returns once every core is serving. If one stops later, the process exits.
pub fn launch(cores: Vec<CoreSpec>, forced: Option<DriverKind>) -> Result<Launched, LaunchError> {
    let mut links = Vec::new();
    for (number, spec) in cores.into_iter().enumerate() {
        let (report, reports) = mpsc::channel();
        let (decide, decision) = mpsc::channel();
        let name = format!("core-{number}");
        thread::Builder::new()
            .name(name)
            .spawn(move || run_core(spec, forced, &report, &decision))?;
        links.push((reports, decide));
    }
    let next_report = |reports: &Receiver<_>| match reports.recv() {
        Ok(report) => report,
        Err(_) => Err(io::Error::other("its thread died").into()),
    };

    let failures = links.iter().filter_map(|(reports, _)| next_report(reports).err());
    let fallback_cause = failures.reduce(|first, _| first);
    let (driver, fallback_cause) = match (forced, fallback_cause) {
        (Some(_), Some(cause)) => return Err(cause),
        (Some(driver), None) => (driver, None),
        (None, None) => (DriverKind::IoUring, None),
        (None, cause) => (DriverKind::Epoll, cause),
    };
    for (reports, decide) in &links {
        let _ = decide.send(driver);
        next_report(reports)?;
    }
    Ok(Launched { driver, fallback_cause })
}

/// Reports twice: whether io_uring works here, and then whether it is serving.
fn run_core(
    spec: CoreSpec,
    forced: Option<DriverKind>,
    report: &Sender<Result<(), LaunchError>>,
    decision: &Receiver<DriverKind>,
) {
    if let Some(id) = spec.cpu
        && !core_affinity::set_for_current(CoreId { id })
    {
        tracing::warn!("cannot pin a core to CPU {id}");
    }
    let attempt = (forced != Some(DriverKind::Epoll)).then(|| start_ring(&spec));
    let (ring, outcome) = match attempt.transpose() {
        Ok(ring) => (ring, Ok(())),
        Err(cause) => (None, Err(cause)),
    };
    let _ = report.send(outcome);
    let Ok(kind) = decision.recv() else { return };

    let (executor, ring) = ring.filter(|_| kind == DriverKind::IoUring).unzip();
    let started = start_service(spec, ring);
    let (mut driver, service) = match started {
        Ok(started) => started,
        Err(error) => return drop(report.send(Err(error.into()))),
    };
    let _exit = ExitWithCore;
    let _ = report.send(Ok(()));
    let error = match &executor {
        Some(executor) => schedule::run_as_tasks(executor, &mut *driver, service),
        None => schedule::run_in_loop(&mut *driver, service),
    };
    tracing::error!("a core cannot go on: {error}");
}

/// The ring goes first because it fails with an errno, where glommio may panic.
fn start_ring(spec: &CoreSpec) -> Result<(LocalExecutor, Ring), LaunchError> {
    let ring = Ring::new(spec.waker.clone(), spec.sizes).map_err(LaunchError::Ring)?;
    Ok((schedule::new_executor().map_err(LaunchError::Glommio)?, ring))
}

fn start_service(
    spec: CoreSpec,
    ring: Option<Ring>,
) -> io::Result<(Box<dyn Driver>, Box<dyn Service>)> {
    let mut driver: Box<dyn Driver> = match ring {
        Some(ring) => Box::new(ring),
        None => Box::new(Epoll::new(spec.waker, spec.sizes)?),
    };
    if !spec.xdp_queues.is_empty() {
        driver = Box::new(XdpDriver::over(driver, spec.xdp_queues)?);
    }
    if spec.may_use_tls {
        driver = Box::new(TlsDriver::over(driver, spec.sizes));
    }
    let service = (spec.make_service)(&mut *driver)?;
    Ok((driver, service))
}

/// Without its core, a shard would ignore deletes while the others served it.
struct ExitWithCore;

impl Drop for ExitWithCore {
    fn drop(&mut self) {
        process::exit(EXIT_CORE_DIED);
    }
}

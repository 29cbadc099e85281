//! How a core divides its time between serving and maintenance.

use std::cell::RefCell;
use std::rc::Rc;
use std::{io, panic};

use glommio::channels::local_channel;
use glommio::{Latency, LocalExecutor, LocalExecutorBuilder, Shares};

use super::driver::Driver;

/// Out of 1000 for serving: a busy core does maintenance about a tenth of the time.
const MAINTENANCE_SHARES: usize = 100;

/// What a core runs.
pub trait Service {
    /// Waits on the driver once, and handles what happened.
    fn turn(&mut self, driver: &mut dyn Driver) -> io::Result<Turn>;

    /// One bounded step of background work.
    fn maintain(&mut self) {}
}

/// What one turn of a [`Service`] has found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Turn {
    pub served: bool,
    pub needs_maintenance: bool,
}

/// glommio's own rings carry nothing but its preemption timer, so they get
/// the least of everything. All of it counts against the memlock limit.
pub fn new_executor() -> io::Result<LocalExecutor> {
    let make = || LocalExecutorBuilder::default().io_memory(0).ring_depth(16).make();
    // glommio panics where it cannot probe the kernel.
    match panic::catch_unwind(make) {
        Ok(result) => result.map_err(|error| io::Error::other(error.to_string())),
        Err(_) => Err(io::Error::other("it cannot probe the kernel")),
    }
}

/// Runs the service as two tasks until it fails. The serving task sleeps in
/// the driver, where glommio cannot wake it, so it also keeps the time for both.
pub fn run_as_tasks(
    executor: &LocalExecutor,
    driver: &mut dyn Driver,
    service: Box<dyn Service>,
) -> io::Error {
    executor.run(async {
        let service = Rc::new(RefCell::new(service));
        let (ask_to_maintain, asked) = local_channel::new_bounded(1);
        let shares = Shares::Static(MAINTENANCE_SHARES);
        let queue =
            glommio::executor().create_task_queue(shares, Latency::NotImportant, "maintenance");
        let maintained = Rc::clone(&service);
        let maintenance = async move {
            while asked.recv().await.is_some() {
                maintained.borrow_mut().maintain();
            }
        };
        let _task = match glommio::spawn_local_into(maintenance, queue) {
            Ok(task) => task,
            Err(error) => return io::Error::other(error.to_string()),
        };
        loop {
            let turn = match service.borrow_mut().turn(driver) {
                Ok(turn) => turn,
                Err(error) => return error,
            };
            match (turn.needs_maintenance, turn.served) {
                (false, _) => glommio::yield_if_needed().await,
                // With nobody to serve, shares would only make the core spin.
                (true, false) => service.borrow_mut().maintain(),
                (true, true) => {
                    // A full channel means that the task is already waiting its turn.
                    let _ = ask_to_maintain.try_send(());
                    glommio::executor().yield_task_queue_now().await;
                }
            }
        }
    })
}

/// Runs the service without glommio, which needs io_uring, until it fails.
pub fn run_in_loop(driver: &mut dyn Driver, mut service: Box<dyn Service>) -> io::Error {
    loop {
        match service.turn(driver) {
            Ok(turn) if turn.needs_maintenance => service.maintain(),
            Ok(_) => {}
            Err(error) => return error,
        }
    }
}

/// Has the calling thread run only when a CPU has nothing else to do, if the kernel allows that.
#[allow(unsafe_code)]
pub fn run_only_when_idle() {
    // SAFETY: the parameters are plain integers, which the kernel only reads.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
}

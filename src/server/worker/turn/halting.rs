//! A core's side of starting and halting, which `handoff/quiesce.rs` describes.

use std::{io, mem};

use super::{Phase, Worker};
use crate::io::Driver;
use crate::server::handoff::SavedConnections;
use crate::server::worker::connections::ConnectionOrigin;
use crate::server::worker::role::WorkerRole;

impl<R: WorkerRole> Worker<R> {
    /// A parked worker's next turn blocks until it is started.
    pub fn is_parked(&self) -> bool {
        self.phase == Phase::Parked
    }

    #[cold]
    pub(super) fn start(&mut self, driver: &mut dyn Driver) -> io::Result<()> {
        let connections = self.control.receive();
        let executor = &mut self.engine.executor;
        executor.advance_to(self.engine.store.alive_at());
        executor.advance_to(self.clock.moment(driver.now()));
        executor.note_alive();
        self.telemetry.heartbeat.beat(executor.moment());

        let sockets = mem::take(&mut self.sockets);
        sockets.listeners.into_iter().try_for_each(|listener| driver.listen(listener))?;
        sockets.ports.into_iter().try_for_each(|port| driver.attach_port(port).map(drop))?;
        driver.set_redirecting(true);
        driver.set_accepting(true);
        self.inherit(connections, driver);
        self.role.set_halting(false);
        (self.phase, self.datagrams.is_halting, self.busy) = (Phase::Serving, false, true);
        Ok(())
    }

    #[cold]
    pub(super) fn inherit(&mut self, connections: SavedConnections, driver: &mut dyn Driver) {
        for (socket, snapshot) in connections {
            match snapshot.map(Box::new).map(ConnectionOrigin::Inherited) {
                Some(origin) => self.connections.open(
                    socket,
                    origin,
                    driver,
                    self.role.dispatch(),
                    &mut self.engine,
                ),
                None => self.acceptor.on_accepted(socket),
            }
        }
    }

    #[cold]
    pub(super) fn begin_halt(&mut self, driver: &mut dyn Driver) {
        (self.phase, self.datagrams.is_halting) = (Phase::Halting, true);
        driver.set_redirecting(false);
        self.latecomers = self.acceptor.halt(driver);
        self.connections.halt(driver);
        self.role.set_halting(true);
    }

    /// The connections that the acceptor posted before it halted are admitted again later.
    #[cold]
    pub(super) fn turn_back_connections(&mut self) {
        self.latecomers.extend(self.mailbox.connections().map(|(socket, _permit)| socket));
    }

    #[cold]
    pub(super) fn go_on_halting(&mut self, driver: &mut dyn Driver) {
        if self.phase == Phase::Halting && self.awaits_nothing(driver) {
            self.phase = Phase::Settled;
            if self.control.settle() {
                self.mailboxes.nudge_all();
            }
        }
        if self.phase != Phase::Settled || !self.control.are_all_settled() {
            return;
        }
        self.turn_back_connections();
        let mut connections =
            self.connections.give_up(driver, self.role.dispatch(), &mut self.engine);
        connections.extend(self.latecomers.drain(..).map(|socket| (socket, None)));
        self.engine.executor.note_alive();
        self.phase = Phase::Parked;
        self.control.send(connections);
    }

    fn awaits_nothing(&self, driver: &dyn Driver) -> bool {
        self.engine.outboxes.are_empty()
            && self.datagrams.are_done()
            && self.role.is_idle()
            && driver.is_still()
    }
}

//! A core's side of starting and halting, which `crew.rs` describes.

use std::io;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use super::{Core, Phase};
use crate::io::Driver;

impl Core {
    /// Blocks until the crew gives the word.
    #[cold]
    pub(super) fn start(&mut self, driver: &mut dyn Driver) -> io::Result<()> {
        let clients = self.link.take();
        let executor = &mut self.context.executor;
        executor.advance_to(self.shared.store.alive_at());
        executor.advance_to(self.shared.clock.now());
        executor.shard.note_alive(executor.moment());
        self.vitals().beat(self.context.executor.moment());

        let sockets = mem::take(&mut self.sockets);
        sockets.listeners.into_iter().try_for_each(|listener| driver.listen(listener))?;
        sockets.ports.into_iter().try_for_each(|port| driver.attach_port(port).map(drop))?;
        driver.set_accepting(true);
        for (socket, conversation) in clients {
            match conversation {
                Some(conversation) => {
                    self.connections.inherit(socket, conversation, driver, &mut self.context);
                }
                None => self.acceptor.on_accepted(socket),
            }
        }
        self.context.router.iter_mut().for_each(|router| router.pause_moves(false));
        (self.phase, self.datagrams.is_halting, self.busy) = (Phase::Serving, false, true);
        Ok(())
    }

    #[cold]
    pub(super) fn begin_halt(&mut self, driver: &mut dyn Driver) {
        (self.phase, self.datagrams.is_halting) = (Phase::Halting, true);
        self.latecomers = self.acceptor.halt(driver);
        self.connections.halt(driver);
        self.context.router.iter_mut().for_each(|router| router.pause_moves(true));
    }

    /// Those that the acceptor posted before it halted are admitted again later.
    #[cold]
    pub(super) fn turn_back_connections(&mut self) {
        let own = &self.shared.cores[self.context.executor.id.0];
        for socket in self.mailbox.connections() {
            own.open_connections.fetch_sub(1, Relaxed);
            self.latecomers.push(socket);
        }
    }

    #[cold]
    pub(super) fn go_on_halting(&mut self, driver: &mut dyn Driver) -> io::Result<()> {
        if self.phase == Phase::Halting && self.is_owed_nothing(driver) {
            self.phase = Phase::Settled;
            if self.shared.halt.settle() {
                self.shared.nudge_all();
            }
        }
        if self.phase != Phase::Settled || !self.shared.halt.all_are_settled() {
            return Ok(());
        }
        self.turn_back_connections();
        let mut clients = self.connections.give_up(driver, &mut self.context);
        clients.extend(self.latecomers.drain(..).map(|socket| (socket, None)));
        self.context.executor.shard.note_alive(self.context.executor.moment());
        self.link.give(clients);
        // Returning first would let the core tidy.
        self.start(driver)
    }

    fn is_owed_nothing(&self, driver: &dyn Driver) -> bool {
        self.context.outboxes.are_empty()
            && self.datagrams.are_done()
            && self.context.router.as_ref().is_none_or(|router| router.is_idle())
            && driver.is_still()
    }
}

//! The steps of a turn that only a router takes.

use std::time::Duration;

use super::Core;
use crate::io::Driver;
use crate::server::mail::Client;

impl Core {
    pub(super) fn routers_patience(&self) -> Duration {
        let now = self.context.executor.moment().into();
        self.context
            .router
            .as_ref()
            .map_or(Duration::MAX, |router| router.deadline().saturating_sub(now))
    }

    /// Returns whether there were events.
    pub(super) fn drain_for_router(&mut self, driver: &mut dyn Driver) -> bool {
        let now = self.context.executor.moment().into();
        self.context.router.iter_mut().for_each(|router| router.begin_turn(now));
        let mut served = false;
        driver.drain(&mut |event| {
            served = true;
            let router = self.context.router.as_mut();
            if let Some(event) = router.and_then(|router| self.links.on_event(event, router)) {
                self.on_event(event);
            }
        });
        served
    }

    #[inline]
    pub(super) fn hand_out_routed_answers(&mut self) {
        let context = &mut self.context;
        let Some(router) = &mut context.router else { return };
        router.advance();
        router.take_answers(&mut self.routed_answers);
        self.routed_answers.drain(|answer| match answer.ticket.client {
            Client::Connection(stream) => {
                self.connections
                    .with_session(stream, |session| session.take_routed_answer(answer, context));
            }
            Client::Datagram(index) => {
                self.datagrams.session(index).take_routed_answer(answer, context)
            }
            Client::Local(_) => unreachable!("the own store routes nothing"),
        });
    }
}

//! The steps of a turn that differ between a cache's cores and a router's.

use std::time::Duration;

use super::connections::Connections;
use super::datagrams::Datagrams;
use super::links::Links;
use crate::base::time::Moment;
use crate::io::{Event, StreamDriver};
use crate::router::RoutedAnswers;
use crate::server::engine::{Cache, CoreKeyRules, Dispatch, Engine, Forwarder};
use crate::server::mailbox::{Answer, ClientId, CoreId, Ticket};
use crate::server::roles::RouterRole;

/// What a worker runs besides its clients' sessions. A cache has none of these steps.
pub trait WorkerRole {
    type Dispatch: Dispatch;

    fn dispatch(&mut self) -> &mut Self::Dispatch;

    /// How long the core may sleep.
    fn timeout(&self, _now: Moment) -> Duration {
        Duration::MAX
    }

    fn begin_turn(&mut self, _now: Moment) {}

    fn set_key_rules(&mut self, _rules: &CoreKeyRules) {}

    /// Takes an event of its own connections, and gives any other back.
    fn intercept<'a>(&mut self, event: Event<'a>) -> Option<Event<'a>> {
        Some(event)
    }

    /// Follows the turn's events.
    fn finish_input(&mut self, _driver: &mut dyn StreamDriver, _engine: &mut Engine) {}

    /// Another core has answered one of its local links.
    fn on_local_answer(&mut self, _link: usize, _answer: &Answer, _engine: &mut Engine) {}

    /// Gives the sessions the replies that it has for them.
    fn hand_out_answers(
        &mut self,
        _connections: &mut Connections<Self::Dispatch>,
        _datagrams: &mut Datagrams<Self::Dispatch>,
        _engine: &mut Engine,
    ) {
    }

    /// Returns whether the core has reason not to sleep.
    fn end_turn(&mut self, _driver: &mut dyn StreamDriver, _engine: &mut Engine) -> bool {
        false
    }

    /// While the core halts, the role starts no work of its own.
    fn set_halting(&mut self, _is_halting: bool) {}

    fn is_idle(&self) -> bool {
        true
    }

    fn shed_buffers(&mut self) {}
}

impl WorkerRole for Cache {
    type Dispatch = Self;

    fn dispatch(&mut self) -> &mut Self {
        self
    }
}

/// One core's part of a router.
pub struct RouterCore {
    role: &'static RouterRole,
    forwarder: Forwarder,
    links: Links,
    answers: RoutedAnswers<Ticket<ClientId>>,
}

impl RouterCore {
    pub fn new(role: &'static RouterRole, core: CoreId) -> Self {
        let host_id = role.shared_router.policy.host_id;
        let forwarder = Forwarder::new(role.router(core), host_id, &role.unread_bytes);
        Self { role, forwarder, links: Links::default(), answers: RoutedAnswers::default() }
    }
}

impl WorkerRole for RouterCore {
    type Dispatch = Forwarder;

    fn dispatch(&mut self) -> &mut Forwarder {
        &mut self.forwarder
    }

    fn timeout(&self, now: Moment) -> Duration {
        self.forwarder.router.deadline().saturating_sub(now.into())
    }

    fn begin_turn(&mut self, now: Moment) {
        self.forwarder.router.begin_turn(now.into());
    }

    fn set_key_rules(&mut self, rules: &CoreKeyRules) {
        rules.apply_to(&mut self.forwarder.router);
    }

    #[inline]
    fn intercept<'a>(&mut self, event: Event<'a>) -> Option<Event<'a>> {
        self.links.on_event(event, &mut self.forwarder.router)
    }

    fn finish_input(&mut self, driver: &mut dyn StreamDriver, engine: &mut Engine) {
        self.links.read_large_replies(&mut self.forwarder.router, driver, engine);
    }

    fn on_local_answer(&mut self, link: usize, answer: &Answer, engine: &mut Engine) {
        self.links.on_answer(link, answer, engine);
    }

    fn hand_out_answers(
        &mut self,
        connections: &mut Connections<Forwarder>,
        datagrams: &mut Datagrams<Forwarder>,
        engine: &mut Engine,
    ) {
        let forwarder = &mut self.forwarder;
        forwarder.router.advance();
        forwarder.router.take_answers(&mut self.answers);
        self.answers.drain(|answer| match answer.ticket.to {
            ClientId::Connection(stream) => connections.with_session(stream, |session| {
                session.take_routed_answer(answer, forwarder, engine)
            }),
            ClientId::Datagram(index) => {
                datagrams.session(index).take_routed_answer(answer, forwarder, engine)
            }
        });
    }

    fn end_turn(&mut self, driver: &mut dyn StreamDriver, engine: &mut Engine) -> bool {
        self.links.advance(&mut self.forwarder.router, driver, self.role, engine)
    }

    fn set_halting(&mut self, is_halting: bool) {
        self.forwarder.router.pause_moves(is_halting);
    }

    fn is_idle(&self) -> bool {
        self.forwarder.router.is_idle()
    }

    fn shed_buffers(&mut self) {
        self.answers.shed_buffer();
    }
}

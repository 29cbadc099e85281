//! How one of the cores, the *recovery owner*, brings a server back: it probes until the server
//! answers, and replays the backlog. It replays that again once the draining connections have
//! ended.
//!
//! Other routers may have a backlog for the server too. So every router probes often, and after the
//! first answer none reads from the server until the others must have had theirs.

use std::mem;
use std::time::Duration;

use super::{Backend, BackendId, Backends, LinkId, POLL_INTERVAL, Role};
use crate::base::sabotage::Safeguard;
use crate::protocol::{Failure, Invalidation, Reply};
use crate::router::health::{ReplayDelays, ReplayStep};
use crate::router::limits::HOLD_OFF_SECONDS;
use crate::router::shared::Policy;
use crate::topology::{Fault, stable_hash};

/// A server that answers on a new connection gets this long to close the old ones.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// A server gets this long to act on writes whose connection is gone.
const UNSEEN_WRITES_GRACE: Duration = Duration::from_secs(1);
/// The longest time from the start of one probe to the next, without the jitter.
const PROBE_INTERVAL: Duration = Duration::from_millis(200);
/// After this long, either every process has polled a server during its outage, or a probe has found
/// it back and it has had its deletes.
pub const OUTAGE_NOTICE_TIME: Duration = Duration::from_millis(800);
/// The time for other routers to replay their spools, if the first probe was answered and so were
/// theirs.
const SHORT_GRACE: Duration = Duration::from_millis(100);
/// The time for other routers to probe again, and then to replay.
const GRACE: Duration = Duration::from_millis(500);
/// The kernel repeats a connection's first packet after this long.
const SYN_INTERVAL: Duration = Duration::from_secs(1);
/// A whole batch may take longer than the pool allows one request.
const MIN_REPLAY_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_JITTER: f64 = 0.25;

/// One core's progress in bringing a server back.
#[derive(Default)]
pub struct Recovery {
    step: Step,
    probed_at: Duration,
    /// How long other routers get after the server's first answer.
    grace: Duration,
    others_replayed_at: Duration,
    unseen_writes_landed_at: Duration,
}

#[derive(Default)]
enum Step {
    /// The server is up, or another core is its recovery owner.
    #[default]
    None,
    Backoff {
        until: Duration,
    },
    Probing(LinkId),
    Waiting {
        link: LinkId,
        until: Duration,
    },
    Replaying {
        link: LinkId,
        invalidations: Vec<Invalidation>,
        refusal: Option<String>,
    },
    /// The batch is replayed, and is to be passed on to a cold side once more.
    AwaitingSecondPass {
        link: LinkId,
        invalidations: Vec<Invalidation>,
        until: Duration,
    },
}

impl Recovery {
    /// The probe goes on by another connection.
    pub fn probe_by(&mut self, link: LinkId) {
        self.step = Step::Probing(link);
    }

    pub fn note_reply(&mut self, reply: &Reply) {
        let Step::Replaying { refusal, .. } = &mut self.step else { return };
        match *reply {
            // That is the tombstone of a hold-off. The delete before it was made.
            Reply::Failed(Failure::OutOfMemory) => {}
            Reply::Failed(failure) => *refusal = Some(failure.line().into()),
            Reply::Error(line) => *refusal = Some(line.escape_ascii().to_string()),
            _ => {}
        }
    }
}

impl Backends {
    /// Takes whatever step is due, as the recovery owner or to become that.
    pub(super) fn recover(&mut self, id: BackendId) {
        let (backend, now) = (&mut self.backends[id.0], self.now);
        let (server, recovery) = (&backend.server, &mut backend.recovery);
        let Some(options) = backend.options else { return self.stop_recovery(id) };
        match recovery.step {
            Step::None if server.try_own_recovery(now) => {
                recovery.grace = SHORT_GRACE;
                self.back_off(id);
            }
            Step::None => {}
            Step::Backoff { until }
            | Step::Waiting { until, .. }
            | Step::AwaitingSecondPass { until, .. }
                if now < until =>
            {
                self.check_by(until)
            }
            Step::Backoff { .. } => {
                recovery.probed_at = now;
                let link = self.open(id, Role::Probing, options.connect_timeout);
                self.backends[id.0].recovery.step = Step::Probing(link);
            }
            Step::Probing(link) if self.links[link.0].codec.dialect().is_none() => {}
            Step::Probing(link) => {
                server.set_drain_deadline(now + DRAIN_TIMEOUT);
                recovery.others_replayed_at = now + recovery.grace;
                if server.has_unseen_writes() {
                    recovery.unseen_writes_landed_at = now + UNSEEN_WRITES_GRACE;
                }
                self.replay(id, link, options.timeout);
            }
            Step::Replaying { link, .. } if self.links[link.0].codec.tags().next().is_some() => {}
            Step::Replaying { refusal: Some(ref line), .. } => {
                let cause =
                    format!("it refuses the deletes or the flush that it has missed: {line}");
                tracing::warn!("{} stays down: {cause}", server.address);
                self.fail_probe(id, Fault::Remote, &cause);
                self.back_off_for(id, self.policy.max_probe_delay);
            }
            Step::Waiting { link, .. } => self.replay(id, link, options.timeout),
            Step::Replaying { link, ref mut invalidations, .. }
            | Step::AwaitingSecondPass { link, ref mut invalidations, .. } => {
                let (invalidations, is_first) =
                    (mem::take(invalidations), matches!(recovery.step, Step::Replaying { .. }));
                let has_copiers = self.serving.pass_on(&server.address, &invalidations, now);
                // Only a key has a hold-off, to refuse a copy that is still on its way.
                let are_keys = invalidations
                    .iter()
                    .all(|invalidation| matches!(invalidation, Invalidation::Key { .. }));
                if has_copiers && is_first && !are_keys {
                    server.stay_down();
                    let until = now + Duration::from_secs(HOLD_OFF_SECONDS.into());
                    recovery.step = Step::AwaitingSecondPass { link, invalidations, until };
                } else {
                    self.replay(id, link, options.timeout);
                }
                if has_copiers {
                    self.check_by(now);
                }
            }
        }
    }

    pub(super) fn fail_probe(&mut self, id: BackendId, fault: Fault, cause: &str) {
        let Backend { server, recovery, options, .. } = &mut self.backends[id.0];
        tracing::debug!("a probe of {} failed: {cause}", server.address);
        server.note_fault(fault, true);
        recovery.grace = GRACE;
        match (fault, options) {
            (Fault::ConnectTimeout, Some(options)) => {
                recovery.grace += options.connect_timeout.min(SYN_INTERVAL);
            }
            // The process that had the writes has gone.
            (Fault::ConnectError, _) => server.set_unseen_writes(false),
            _ => {}
        }
        self.abort_recovery(id);
        self.back_off(id);
    }

    fn replay(&mut self, id: BackendId, link: LinkId, timeout: Duration) {
        let Backend { server, recovery, .. } = &mut self.backends[id.0];
        let wait = ReplayDelays {
            for_unseen_writes: self.now < recovery.unseen_writes_landed_at,
            for_others: self.now < recovery.others_replayed_at,
        };
        match server.next_batch(&wait) {
            ReplayStep::Wait => {
                recovery.step = Step::Waiting { link, until: self.now + POLL_INTERVAL };
                self.check_by(self.now + POLL_INTERVAL);
            }
            ReplayStep::Batch(mut invalidations) => {
                // The routers have had all of a client's backlog, so the client must not flush
                // their server.
                if self.serving.topology.writes_through_routers() {
                    invalidations.retain(|invalidation| *invalidation != Invalidation::Flush);
                }
                let mut refusal = None;
                for invalidation in invalidations.iter().filter(|_| !Safeguard::Spool.is_off()) {
                    let may_flush =
                        matches!(invalidation, Invalidation::Prefix { may_flush: true, .. });
                    let timeout = timeout.max(MIN_REPLAY_TIMEOUT);
                    match self.write(link, None, &invalidation.request(), timeout, may_flush) {
                        Ok(()) => {}
                        // The flush may stand for deletes that the server could have had.
                        Err(failure @ Failure::FlushUnsupported) => {
                            refusal = Some(failure.line().into())
                        }
                        // What this server cannot be asked, it could not have been asked at the time.
                        Err(failure) => tracing::warn!(
                            "a spooled delete cannot be sent to {}: {}",
                            self.backends[id.0].server.address,
                            failure.line()
                        ),
                    }
                }
                self.backends[id.0].recovery.step =
                    Step::Replaying { link, invalidations, refusal };
                self.recover(id);
            }
            ReplayStep::Done => {
                self.backends[id.0].recovery.step = Step::None;
                self.close(link);
                self.release(id);
            }
        }
    }

    fn back_off(&mut self, id: BackendId) {
        let Policy { first_probe_delay, max_probe_delay, .. } = self.policy;
        self.back_off_for(id, PROBE_INTERVAL.min(first_probe_delay).min(max_probe_delay));
    }

    fn back_off_for(&mut self, id: BackendId, interval: Duration) {
        // Routers that lost a server together should not probe it together.
        let chance = (stable_hash(&self.now.as_nanos().to_le_bytes()) ^ self.policy.host_id) as f64
            / u64::MAX as f64;
        let recovery = &mut self.backends[id.0].recovery;
        let until = self.now.max(recovery.probed_at + interval.mul_f64(1.0 + MAX_JITTER * chance));
        recovery.step = Step::Backoff { until };
        self.check_by(until);
    }

    /// The server has left the topology. Its backlog stays, in case it returns.
    fn stop_recovery(&mut self, id: BackendId) {
        if !matches!(self.backends[id.0].recovery.step, Step::None) {
            self.abort_recovery(id);
            self.backends[id.0].server.release_recovery();
        }
    }

    fn abort_recovery(&mut self, id: BackendId) {
        let (link, unreplayed) = match mem::take(&mut self.backends[id.0].recovery.step) {
            Step::None | Step::Backoff { .. } => (None, Vec::new()),
            Step::Probing(link) | Step::Waiting { link, .. } => (Some(link), Vec::new()),
            Step::Replaying { link, invalidations, .. }
            | Step::AwaitingSecondPass { link, invalidations, .. } => (Some(link), invalidations),
        };
        self.backends[id.0].server.on_recovery_failed(unreplayed);
        link.into_iter().for_each(|link| self.close(link));
    }
}

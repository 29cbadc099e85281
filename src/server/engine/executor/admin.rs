//! The commands that are about the server, not about a key.

use std::sync::atomic::Ordering::Relaxed;

use super::why::source_of;
use super::{Executor, expires};
use crate::protocol::{Command, Detail, Failure, Reply, Topic, encode};
use crate::server::config::tuned;
use crate::server::mailbox::Call;
use crate::server::observe::prefix_counts;
use crate::store::Shard;

const MIN_MEMORY_LIMIT_MB: u32 = 8;
/// Roughly what a report costs, as bytes copied.
const REPORT_COST_BYTES: usize = 64 << 10;

impl Executor {
    pub(super) fn administer(&mut self, call: &Call, out: &mut Vec<u8>) {
        let now = self.now();
        let mut answer = |reply: Reply| encode(call.request, &reply, out);
        match call.request.command {
            Command::FlushAll(delay) => {
                let at = delay.map_or(now, |delay| expires(delay, now));
                let source = source_of(call.request);
                self.shard.iter_mut().for_each(|shard| shard.flush(at, source, now));
                answer(Reply::Ok);
            }
            Command::Crawl => {
                self.shard.iter_mut().for_each(Shard::start_sweep);
                answer(Reply::Ok);
            }
            Command::Stats(group) => {
                self.charge(REPORT_COST_BYTES);
                self.admin.report_stats(group, call.caller.descriptor, self.moment, &mut answer);
            }
            Command::Detail(Detail::Dump) => {
                self.charge(REPORT_COST_BYTES);
                answer(Reply::Detail(&prefix_counts::dump(
                    self.telemetry.cores.iter().map(|core| &core.prefix_counts),
                )));
            }
            Command::Detail(switch) => {
                self.telemetry.counts_detail.store(switch == Detail::On, Relaxed);
                self.notice_observers();
                answer(Reply::Ok);
            }
            Command::Version => answer(Reply::Version),
            Command::Verbosity(level) => {
                self.admin.set_verbosity(level);
                answer(Reply::Ok);
            }
            Command::MemoryLimit { megabytes } => answer(self.limit_memory(megabytes)),
            Command::TuneFlash(setting) => {
                self.store.tune_flash(tuned(self.store.flash_tuning(), setting));
                self.mailboxes.nudge_all();
                answer(Reply::Ok);
            }
            Command::Shutdown => self.admin.request_stop(),
            Command::Fail(failure) => answer(Reply::Failed(failure)),
            Command::Noop | Command::Tune | Command::Watch(_) | Command::Quit => answer(Reply::Ok),
            // Sessions answer the rest themselves.
            _ => answer(Reply::Failed(Failure::UnknownCommand)),
        }
    }

    /// Tells the watchers and the curve of a flush or a prefix delete, once for all shards.
    pub fn report_range_delete(&self, call: &Call) {
        if let Command::FlushAll(delay) = call.request.command {
            self.reporter.curve.note_flush(delay.map_or(self.now(), |it| expires(it, self.now())));
        }
        if self.reporter.topics.has(Topic::Deletions) {
            self.telemetry.watchers.deleted_range(call);
        }
    }

    /// Whether a dump of the store would show all the items that clients can read.
    pub fn has_all_items(&self) -> bool {
        self.admin.has_all_items()
    }

    fn limit_memory(&self, megabytes: u32) -> Reply<'static> {
        if megabytes < MIN_MEMORY_LIMIT_MB {
            Reply::Failed(Failure::LimitTooSmall)
        } else if self.store.set_limit_bytes((megabytes as usize) << 20) {
            self.mailboxes.nudge_all();
            Reply::Ok
        } else {
            Reply::Failed(Failure::LimitOutOfBounds)
        }
    }
}

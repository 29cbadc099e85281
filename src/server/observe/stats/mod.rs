//! The `stats` command. Fields that memcached has keep its names and meanings.
//! Our own have no colon, which exporters would take for a class number.

mod classes;
mod connections;
mod curve;
mod flash;
mod general;
mod lines;
mod mcrouter;
mod pipeline;
mod router;
mod settings;
mod sources;
mod table;

use super::hot_keys;
use crate::base::time::{Moment, UnixTime};
use crate::invalidation::LagReport;
use crate::protocol::{Failure, Reply, StatsGroup, escaped};
use crate::server::roles::{Role, RouterRole};
use lines::Lines;
pub use sources::{Listening, StatSources};
pub use table::StatValue;

impl StatSources {
    /// Answers `stats` for the connection with the descriptor `asker`.
    pub fn report(
        &self,
        group: StatsGroup,
        asker: i32,
        moment: Moment,
        reply: &mut dyn FnMut(Reply),
    ) {
        let now = moment.seconds();
        if group == StatsGroup::Reset {
            self.reset(now);
            self.store.curve().reset(self.telemetry.read_totals(), moment);
            return reply(Reply::Reset);
        }
        let baseline = self.baseline.read();
        let lines = &mut Lines::Sending(&baseline, reply);
        match (group, self.role, self.pipeline) {
            (StatsGroup::General | StatsGroup::Reset, ..) => lines.table(self.table(now)),
            (StatsGroup::Settings, ..) => settings::report(self, lines),
            (StatsGroup::Items | StatsGroup::Slabs | StatsGroup::Curve, ..)
                if !self.has_all_items() =>
            {
                return reply(Reply::Failed(Failure::KeysNotListed));
            }
            (StatsGroup::Items, ..) => classes::report_items(self.store, lines),
            (StatsGroup::Slabs, ..) => classes::report_slabs(self.store, self.telemetry, lines),
            (StatsGroup::Flash, ..) => flash::report_extents(self.store, lines),
            // The simulations know only of memory.
            (StatsGroup::Curve, ..) if self.store.has_flash() => {
                return reply(Reply::Failed(Failure::CurveWithFlash));
            }
            (StatsGroup::Curve, ..) => curve::report(
                &self.store.curve().report(self.telemetry.read_totals(), moment),
                lines,
            ),
            (StatsGroup::Connections, ..) => connections::report(self, asker, now, lines),
            (StatsGroup::Servers, Role::Router(router), _) => router::report_servers(router, lines),
            (StatsGroup::SuspectServers, Role::Router(router), _) => {
                router::report_suspects(router, lines)
            }
            (StatsGroup::Mcrouter(group), Role::Router(router), _) => {
                mcrouter::report(group, self, router, now, lines)
            }
            (StatsGroup::SuspectServers | StatsGroup::Mcrouter(_), ..) => {
                return reply(Reply::Failed(Failure::UnknownStats));
            }
            (StatsGroup::Pipeline, _, Some(host)) => pipeline::report(&host.pipelines, lines),
            (StatsGroup::Lag, _, Some(host)) => {
                LagReport::of(&host.pipelines).rows().for_each(|(name, it)| lines.stat(name, it))
            }
            // A session answers `stats families` itself, a step at a time.
            (
                StatsGroup::Servers | StatsGroup::Pipeline | StatsGroup::Lag | StatsGroup::Families,
                ..,
            ) => {
                return reply(Reply::Failed(Failure::UnknownCommand));
            }
            (StatsGroup::HotKeys, ..) => {
                let cores = self.telemetry.cores.iter().map(|core| &core.hot_keys);
                for (key, rate) in hot_keys::busiest(cores, moment) {
                    lines.stat(escaped(&key), format_args!("{rate:.1}"));
                }
            }
        }
        reply(Reply::End);
    }

    /// Whether the own store has all the items that clients can read.
    pub fn has_all_items(&self) -> bool {
        self.role.router().is_none_or(RouterRole::uses_only_own_store)
    }

    fn reset(&self, now: UnixTime) {
        let mut baseline = self.baseline.write();
        let lines = &mut Lines::Resetting(&mut baseline);
        lines.table(self.table(now));
        classes::report_items(self.store, lines);
        classes::report_slabs(self.store, self.telemetry, lines);
        self.telemetry.cores.iter().for_each(|core| core.prefix_counts.clear());
    }
}

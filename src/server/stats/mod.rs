//! The `stats` command. Fields that memcached has keep its names and meanings.
//! Our own have no colon, which exporters would take for a class number.

mod classes;
mod connections;
mod general;
mod pipeline;
mod routing;
mod settings;

use std::collections::HashMap;
use std::fmt::Display;

use super::hot_keys;
use super::shared::Shared;
use crate::base::time::{Moment, UnixTime};
use crate::protocol::{Failure, Reply, StatsGroup, escaped};

/// Each count as of the last `stats reset`. Cores never have their counters changed for them.
pub type Baseline = HashMap<String, u64>;

enum Lines<'a> {
    Sending(&'a Baseline, &'a mut dyn FnMut(Reply)),
    Resetting(&'a mut Baseline),
}

impl Lines<'_> {
    fn stat(&mut self, name: impl Display, value: impl Display) {
        if let Self::Sending(_, reply) = self {
            reply(Reply::Stat { name: &name.to_string(), value: &value.to_string() });
        }
    }

    /// A stat that `stats reset` starts again.
    fn count(&mut self, name: impl Display, total: u64) {
        let name = name.to_string();
        match self {
            Self::Sending(baseline, _) => {
                let start = baseline.get(&name).copied().unwrap_or(0);
                self.stat(name, total.saturating_sub(start));
            }
            Self::Resetting(baseline) => drop(baseline.insert(name, total)),
        }
    }
}

pub fn report(
    shared: &Shared,
    group: StatsGroup,
    asker: i32,
    moment: Moment,
    reply: &mut dyn FnMut(Reply),
) {
    let now = moment.seconds();
    if group == StatsGroup::Reset {
        reset(shared, now);
        return reply(Reply::Reset);
    }
    if (group == StatsGroup::Servers && shared.routing.is_none())
        || (group == StatsGroup::Pipeline && shared.following.is_none())
    {
        return reply(Reply::Failed(Failure::UnknownCommand));
    }
    let baseline = shared.stats_baseline.read();
    let lines = &mut Lines::Sending(&baseline, reply);
    match group {
        StatsGroup::Settings => settings::report(shared, lines),
        StatsGroup::Items => classes::report_items(shared, lines),
        StatsGroup::Slabs => classes::report_slabs(shared, lines),
        StatsGroup::Connections => connections::report(shared, asker, now, lines),
        StatsGroup::Servers => {
            shared.routing.iter().for_each(|it| routing::report_servers(it, lines))
        }
        StatsGroup::Pipeline => {
            shared.following.iter().for_each(|it| pipeline::report(&it.pipeline, lines))
        }
        StatsGroup::HotKeys => {
            for (key, rate) in hot_keys::busiest(shared.cores.iter().map(|it| &it.hot_keys), moment)
            {
                lines.stat(escaped(&key), format_args!("{rate:.1}"));
            }
        }
        StatsGroup::General | StatsGroup::Reset => general::report(shared, now, lines),
    }
    reply(Reply::End);
}

/// The numbers of `stats`, as if there had been no reset.
pub fn numbers(shared: &Shared, now: UnixTime) -> HashMap<String, f64> {
    let mut numbers = HashMap::new();
    let mut keep = |reply: Reply| {
        if let Reply::Stat { name, value } = reply {
            numbers.extend(value.parse().ok().map(|number| (name.into(), number)));
        }
    };
    general::report(shared, now, &mut Lines::Sending(&Baseline::new(), &mut keep));
    numbers
}

fn reset(shared: &Shared, now: UnixTime) {
    let mut baseline = shared.stats_baseline.write();
    let lines = &mut Lines::Resetting(&mut baseline);
    general::report(shared, now, lines);
    classes::report_items(shared, lines);
    classes::report_slabs(shared, lines);
    shared.cores.iter().for_each(|core| core.detail.clear());
}

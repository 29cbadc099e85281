//! A `PoolRoute`'s `rates` and `slow_warmup`.

use super::Compiler;
use super::node::{Node, Result};
use crate::topology::route::{Route, RouteId};
use crate::topology::throttle::{RateLimit, SlowWarmUp};

const DEFAULT_WARM_UP: SlowWarmUp =
    SlowWarmUp { begins_below: 0.7, ends_at: 0.9, start: 0.1, step: 1.0, min_requests: 100 };

impl<'j> Compiler<'j, '_> {
    /// `deletes_rate` is not read, since a dropped delete would leave a stale value.
    pub(super) fn limit_rates(&mut self, target: RouteId, rates: &Node<'j>) -> Result<RouteId> {
        rates.entries()?;
        self.check_fields(rates, &["gets_rate", "gets_burst", "sets_rate", "sets_burst"])?;
        let limit = |rate, burst| {
            rates.optional(rate, |rate| {
                let per_second = rate.positive()?;
                let burst = rates.optional(burst, Node::positive)?.unwrap_or(per_second);
                Ok(RateLimit { per_second, burst })
            })
        };
        Ok(match (limit("gets_rate", "gets_burst")?, limit("sets_rate", "sets_burst")?) {
            (None, None) => target,
            (gets, sets) => self.builder.add(Route::RateLimited { target, gets, sets }),
        })
    }

    pub(super) fn add_slow_warm_up(
        &mut self,
        servers: &mut [RouteId],
        node: &Node<'j>,
    ) -> Result<()> {
        self.check_fields(node, &["failoverTarget", "settings"])?;
        let spare = self.route(&node.require("failoverTarget")?)?;
        let settings = node.optional("settings", |settings| self.warm_up_settings(settings))?;
        let settings = settings.unwrap_or(DEFAULT_WARM_UP);
        self.builder.spend(servers.len(), size_of::<Route>())?;
        for server in servers {
            *server = self.builder.add(Route::SlowWarmUp { server: *server, spare, settings });
        }
        Ok(())
    }

    fn warm_up_settings(&mut self, node: &Node) -> Result<SlowWarmUp> {
        self.check_fields(
            node,
            &["enable_threshold", "disable_threshold", "start", "step", "min_requests"],
        )?;
        let min_requests = node.optional("min_requests", |count| count.integer(1..=i64::MAX))?;
        let settings = SlowWarmUp {
            begins_below: node.require("enable_threshold")?.fraction()?,
            ends_at: node.require("disable_threshold")?.fraction()?,
            start: node.optional("start", Node::fraction)?.unwrap_or(DEFAULT_WARM_UP.start),
            step: node.optional("step", Node::number)?.unwrap_or(DEFAULT_WARM_UP.step),
            min_requests: min_requests.map_or(DEFAULT_WARM_UP.min_requests, |it| it as u64),
        };
        match settings.begins_below < settings.ends_at {
            true => Ok(settings),
            false => Err(node.error("enable_threshold must be less than disable_threshold")),
        }
    }
}

//! Says where a request would go while all is well.

use std::fmt::Write;

use super::Topology;
use super::operation::Operation;
use super::rewriting::FullKey;
use super::route::{Query, Route, RouteId, ranked};

impl Topology {
    /// The destinations that a request would be sent to. A failover shows its spares too.
    pub fn reached(&self, roots: &[RouteId], query: &Query) -> Vec<usize> {
        let servers = self.reached_servers(roots, &FullKey::new(query.key, 0), query).into_iter();
        servers.filter_map(|(route, _)| self.destination_of(route)).collect()
    }

    /// Their routes, each with the key as any rewrites leave it. `key` is the query's, with its
    /// routing prefix.
    pub fn reached_servers(
        &self,
        roots: &[RouteId],
        key: &FullKey,
        query: &Query,
    ) -> Vec<(RouteId, FullKey)> {
        let mut servers = Vec::new();
        for root in self.descend_all(roots, query) {
            self.walk(root, key, query, 0, &mut |route, key, _| {
                servers.extend(self.destination_of(route).map(|_| (route, key.clone())));
            });
        }
        servers
    }

    /// The destinations' addresses, a line each.
    pub fn list_servers(&self, roots: &[RouteId], query: &Query) -> String {
        let address = |index: usize| self.destinations[index].name.to_string();
        self.reached(roots, query).into_iter().map(address).collect::<Vec<_>>().join("\r\n")
    }

    /// The routes that it would pass, each indented below its parent.
    pub fn list_routes(&self, roots: &[RouteId], query: &Query) -> String {
        let (mut text, key) = (String::new(), FullKey::new(query.key, 0));
        for &root in roots {
            self.walk(root, &key, query, 0, &mut |route, _, depth| {
                let _ = writeln!(text, "{:depth$}{}", "", self.describe(&self[route]));
            });
        }
        text
    }

    fn walk(
        &self,
        id: RouteId,
        key: &FullKey,
        query: &Query,
        depth: usize,
        visit: &mut dyn FnMut(RouteId, &FullKey, usize),
    ) {
        let route = &self[id];
        visit(id, key, depth);
        let children = match (route.select(query), route) {
            (Some(child), _) => vec![child],
            (_, Route::Shadowed { normal, shadows }) => {
                let covering = shadows.iter().filter(|shadow| shadow.covers(query.key));
                [*normal].into_iter().chain(covering.map(|shadow| shadow.target)).collect()
            }
            (_, Route::WarmUp { cold, .. })
                if matches!(query.operation, Operation::LeaseSet | Operation::Touch) =>
            {
                vec![*cold]
            }
            (_, Route::Rewriting { rewrite, target, if_invalid }) => {
                let new = rewrite.apply(key);
                let child = if new.is_valid() { *target } else { *if_invalid };
                let query = Query { key: new.key(), ..*query };
                return self.walk(child, &new, &query, depth + 1, visit);
            }
            (_, Route::Failover(failover))
                if !failover.by_least_failures
                    && (failover.are_alike
                        || matches!(query.operation, Operation::Get | Operation::Gets)) =>
            {
                failover.children.iter().copied().take(failover.max_children).collect()
            }
            (_, Route::Replicas(replicas)) => ranked(replicas, query.key).collect(),
            _ => route.children(),
        };
        children.into_iter().for_each(|child| self.walk(child, key, query, depth + 1, visit));
    }

    fn describe(&self, route: &Route) -> String {
        match route {
            Route::Server(index) => {
                let pool = self.pools.iter().find(|pool| pool.destinations.contains(index));
                let pool = pool.map_or("", |pool| &pool.name);
                format!("host|pool={pool}|ap={}", self.destinations[*index].name)
            }
            Route::Null => "null".into(),
            Route::DevNull => "devnull".into(),
            Route::Error { line, .. } => format!("error|{line}"),
            Route::Hash { placement, .. } => format!("hash|{}", placement.name()),
            Route::ByPrefix(_) => "prefix-selector".into(),
            Route::ByOperation(_) => "operation-selector".into(),
            Route::Random(_) => "random".into(),
            Route::ByTime { .. } => "migrate".into(),
            Route::ModifyExptime { exptime, .. } => format!("modify-exptime|{}", exptime.number()),
            Route::Rewriting { .. } => "modify-key".into(),
            Route::RateLimited { .. } => "rate-limit".into(),
            Route::SlowWarmUp { .. } => "slow-warmup".into(),
            Route::Shadowed { .. } => "shadow".into(),
            Route::All { reply_policy, .. } => format!("all|{reply_policy:?}").to_lowercase(),
            Route::Failover(failover) => match failover.max_ttl_seconds {
                Some(seconds) => format!("gutter|{seconds}"),
                None => "failover".into(),
            },
            Route::Replicas(_) => "replicas".into(),
            Route::UntilHit(_) => "miss-failover".into(),
            Route::WarmUp { .. } => "warm-up".into(),
        }
    }
}

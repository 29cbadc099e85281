//! Both servers, filled with the same items.

use std::{panic, thread};

use anyhow::{Context, Result};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use super::Case;
use super::cache::Cache;
use crate::replay::Access;
use crate::shootout::section::Pair;
use crate::shootout::servers::Contender;

const MAX_REFILLS: usize = 4;

pub struct Race<'a> {
    pub case: Case<'a>,
    pub file_mb: usize,
    /// lookaside and memcached.
    pub caches: [Cache; 2],
    /// The bytes that the fill wrote to the device.
    pub fill_bytes: Pair,
    /// The items that it left.
    pub fill_items: Pair,
}

impl<'a> Race<'a> {
    /// Sets every key once, at the pace, in an order that says nothing of its popularity.
    pub fn filled(case: Case<'a>, file_mb: usize) -> Result<Self> {
        let start = |contender| Cache::start(contender, case, file_mb);
        let caches = [start(Contender::Lookaside)?, start(Contender::Memcached)?];
        let mut race = Self { case, file_mb, caches, fill_bytes: [0.0; 2], fill_items: [0.0; 2] };
        let mut order: Vec<_> = (0..case.keys).collect();
        order.shuffle(&mut SmallRng::seed_from_u64(0));
        let fill = |cache: &mut Cache| {
            cache.paced(order.iter().copied().map(Access::Write))?;
            cache.settle()?;
            Ok((cache.server.io_bytes("write_bytes")?, cache.stat("curr_items")?))
        };
        let figures = race.at_once(fill).context("in the fill")?;
        race.fill_bytes = figures.map(|(bytes, _)| bytes);
        race.fill_items = figures.map(|(_, items)| items);
        Ok(race)
    }

    /// Sets the keys that a server has dropped. It gives up on one that keeps dropping them.
    pub fn refill(&mut self) -> Result<()> {
        let keys = self.case.keys;
        let refill = |cache: &mut Cache| {
            for _ in 0..MAX_REFILLS {
                if cache.stat("curr_items")? >= keys.into() {
                    break;
                }
                cache.paced((0..keys).map(Access::Read))?;
            }
            cache.settle()
        };
        self.at_once(refill).map(drop).context("in the refill")
    }

    /// For work that is not timed.
    pub fn at_once<T: Send>(
        &mut self,
        work: impl Fn(&mut Cache) -> Result<T> + Sync,
    ) -> Result<[T; 2]> {
        let work = &work;
        let [ours, theirs] = thread::scope(|scope| {
            let threads = self.caches.each_mut().map(|cache| scope.spawn(move || work(cache)));
            threads.map(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        });
        Ok([ours.context("with lookaside")?, theirs.context("with memcached")?])
    }

    /// Each round's result for each server. They take turns to go first.
    pub fn take_turns<T>(
        &mut self,
        mut measure: impl FnMut(&mut Cache) -> Result<T>,
    ) -> Result<Vec<[T; 2]>> {
        let round = |round: usize| {
            let mut turn = |side: usize| {
                let cache = &mut self.caches[side];
                measure(cache).with_context(|| format!("with {:?}", cache.server.contender))
            };
            let mut results = [turn(round % 2)?, turn(1 - round % 2)?];
            results.rotate_left(round % 2);
            Ok(results)
        };
        (0..self.case.options.rounds.get()).map(round).collect()
    }
}

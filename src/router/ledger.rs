//! The deletes that one server has missed. When they cannot all be kept, one flush stands for them.

use std::collections::BTreeSet;

use super::spool::Spool;
use crate::debt::Debt;

/// Roughly what a debt takes besides its key, in memory.
const OVERHEAD_BYTES: usize = 64;

fn bytes_of(debt: &Debt) -> usize {
    OVERHEAD_BYTES + debt.record().bytes.len()
}

pub struct Ledger {
    /// Without those that the keeper has in hand. The spool has those too, until all are paid.
    untaken: BTreeSet<Debt>,
    taken: usize,
    /// Of all that were recorded since it was last clear.
    bytes: usize,
    max_bytes: usize,
    spool: Option<Spool>,
    pub is_inherited: bool,
}

impl Ledger {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            untaken: BTreeSet::new(),
            taken: 0,
            bytes: 0,
            max_bytes,
            spool: None,
            is_inherited: false,
        }
    }

    /// Takes on the debts that the spool has, and writes new ones to it.
    pub fn attach(&mut self, mut spool: Spool) {
        let debts = spool.load();
        self.is_inherited = !debts.is_empty();
        self.bytes += debts.iter().map(bytes_of).sum::<usize>();
        self.put_back(debts);
        self.spool = Some(spool);
    }

    pub fn depth(&self) -> usize {
        self.untaken.len() + self.taken
    }

    pub fn is_all_taken(&self) -> bool {
        self.untaken.is_empty()
    }

    pub fn record(&mut self, mut debt: Debt) {
        if self.untaken.contains(&Debt::Flush) || self.untaken.contains(&debt) {
            return;
        }
        self.bytes += bytes_of(&debt);
        if self.bytes > self.max_bytes {
            tracing::warn!("a spool is full, so a flush stands for its deletes");
            debt = Debt::Flush;
        }
        if self.spool.as_mut().is_some_and(|spool| !spool.append(&debt)) {
            debt = Debt::Flush;
        }
        self.insert(debt);
    }

    /// Any that were taken before have been paid.
    pub fn take(&mut self, most: usize) -> Vec<Debt> {
        let debts: Vec<_> = (0..most).map_while(|_| self.untaken.pop_first()).collect();
        self.taken = debts.len();
        debts
    }

    pub fn put_back(&mut self, debts: Vec<Debt>) {
        self.taken = 0;
        debts.into_iter().for_each(|debt| self.insert(debt));
    }

    /// All have been paid.
    pub fn clear(&mut self) {
        (self.bytes, self.is_inherited) = (0, false);
        self.spool.iter_mut().for_each(Spool::remove);
    }

    fn insert(&mut self, debt: Debt) {
        if debt == Debt::Flush {
            self.untaken.clear();
        }
        if !self.untaken.contains(&Debt::Flush) {
            self.untaken.insert(debt);
        }
    }
}

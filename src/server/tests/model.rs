//! What the clients know together: the database's rows, and which keys are whose.
//!
//! Each *row* has a version that counts up. A writer raises the version and then deletes the row's key.
//! A reader that gets a lease loads the version, and fills it in some time later. No read may give a
//! version older than a delete that had been acknowledged when the read was sent.

pub const ROWS: usize = 4;

pub struct Model {
    pub seed: u64,
    /// Any item may then be evicted, so a miss is always right.
    pub is_memory_short: bool,
    pub rows: [Row; ROWS],
    /// How many clients there have been. Each has keys of its own.
    pub clients: usize,
    pub hits: usize,
    pub refused_fills: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Row {
    pub version: u64,
    pub acknowledged: u64,
}

impl Model {
    pub fn new(seed: u64, is_memory_short: bool) -> Self {
        Self {
            seed,
            is_memory_short,
            rows: Default::default(),
            clients: 0,
            hits: 0,
            refused_fills: 0,
        }
    }
}

//! The table, and the keys and values that stand for its rows.

pub const COUNT: usize = 400;
pub const TEMPLATES: &str = r#""app.counters" = ["direct:{id}", "routed:{id}", "follows:direct:{id}", "follows:routed:{id}"]"#;

pub fn set_up() -> String {
    let table = "CREATE TABLE counters (id int PRIMARY KEY, version bigint)";
    format!("{table}; INSERT INTO counters SELECT seq, 0 FROM seq_0_to_{}", COUNT - 1)
}

/// How an application reads. Each way has its own keys, since a gutter's promises are to one router.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Direct,
    Routed,
}

impl Way {
    /// A quarter are in the replicated pool.
    pub fn key(self, id: usize) -> String {
        let family = if id.is_multiple_of(4) { "follows:" } else { "" };
        format!("{family}{}:{id}", if self == Self::Direct { "direct" } else { "routed" })
    }
}

/// A few take several datagrams.
pub fn value(id: usize, version: u64) -> String {
    format!("{version}/{id} ").repeat(if id % 50 == 1 { 500 } else { 3 })
}

/// `None` unless it is a whole value of this row.
pub fn version_in(bytes: &[u8], id: usize) -> Option<u64> {
    let version = str::from_utf8(bytes).ok()?.split_once('/')?.0.parse().ok()?;
    (value(id, version).as_bytes() == bytes).then_some(version)
}

//! What the router promises about the order of requests for one key.

/// Whether a later request for the same key may be submitted before this one is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// It cannot be overtaken, unless it is a read that goes on after a failure or a miss.
    Kept,
    Unsure,
}

//! What keeps old values from being served or stored again: leases, hold-offs, stale values, and
//! the watermarks of flushes and prefix deletes.

mod hold_off;
pub mod lease;
pub mod prefixes;
mod stale;
pub mod watermarks;

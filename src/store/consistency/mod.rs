//! What keeps old values from being served or stored again: leases, hold-offs, stale values, and
//! the watermarks of flushes and prefix deletes.

mod hold_off;
pub(super) mod lease;
pub(super) mod prefix_filter;
pub(super) mod prefixes;
mod stale;
pub(super) mod watermarks;

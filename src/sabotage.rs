//! Lets a test switch a safeguard off, to show that the test would miss it.

use std::env;
use std::sync::LazyLock;

static LIST: LazyLock<String> =
    LazyLock::new(|| env::var("LOOKASIDE_SABOTAGE").unwrap_or_default());

/// Never in a release build. Otherwise, if `LOOKASIDE_SABOTAGE` lists it.
#[inline]
pub fn is_off(safeguard: &str) -> bool {
    cfg!(debug_assertions) && LIST.split(',').any(|name| name == safeguard)
}

//! Lets a test switch a safeguard off, to show that the test would miss it.

/// Never in a release build. Otherwise, if `LOOKASIDE_SABOTAGE` lists it.
pub fn is_off(safeguard: &str) -> bool {
    cfg!(debug_assertions)
        && std::env::var("LOOKASIDE_SABOTAGE")
            .is_ok_and(|list| list.split(',').any(|name| name == safeguard))
}

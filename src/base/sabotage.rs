//! Lets a test switch a safeguard off, to show that the test would miss it.
//!
//! Only a build with the feature `testing` has the switches. In any other, each is a constant.

/// A safeguard that `LOOKASIDE_SABOTAGE` can list, under its name in lower case.
#[derive(Clone, Copy, Debug)]
pub enum Safeguard {
    Leases,
    Guard,
    Barrier,
    Spool,
    HoldOffs,
    Markers,
}

impl Safeguard {
    #[inline]
    pub fn is_off(self) -> bool {
        cfg!(feature = "testing") && is_listed(&format!("{self:?}").to_lowercase())
    }
}

/// Whether `LOOKASIDE_SABOTAGE` lists this safeguard or thread.
#[cfg(feature = "testing")]
pub fn is_listed(name: &str) -> bool {
    std::env::var("LOOKASIDE_SABOTAGE")
        .is_ok_and(|list| list.split(',').any(|listed| listed == name))
}

#[cfg(not(feature = "testing"))]
pub fn is_listed(_name: &str) -> bool {
    false
}

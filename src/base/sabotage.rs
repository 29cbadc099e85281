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
    ReplyOrder,
    ReadYourWrites,
    /// The kernel's flag of that name. Without it, the ring sleeps as it does on older kernels.
    NoIowait,
    /// The check that such a kernel ends a sleep in `ppoll` at once.
    EventfdProbe,
}

impl Safeguard {
    #[inline]
    pub fn is_off(self) -> bool {
        switches::are_any_listed() && is_listed(&format!("{self:?}").to_lowercase())
    }
}

pub use switches::is_listed;
#[cfg(test)]
pub use switches::list_on_this_thread;

#[cfg(any(test, feature = "testing"))]
mod switches {
    use std::cell::RefCell;

    thread_local! {
        static LIST: RefCell<String> = std::env::var("LOOKASIDE_SABOTAGE").unwrap_or_default().into();
    }

    pub fn are_any_listed() -> bool {
        LIST.with_borrow(|list| !list.is_empty())
    }

    /// Whether `LOOKASIDE_SABOTAGE` lists this safeguard or thread.
    pub fn is_listed(name: &str) -> bool {
        LIST.with_borrow(|list| list.split(',').any(|listed| listed == name))
    }

    #[cfg(test)]
    pub fn list_on_this_thread(name: &str) {
        LIST.set(name.into());
    }
}

#[cfg(not(any(test, feature = "testing")))]
mod switches {
    pub const fn are_any_listed() -> bool {
        false
    }

    pub const fn is_listed(_name: &str) -> bool {
        false
    }
}

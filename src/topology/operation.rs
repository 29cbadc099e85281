//! The kinds of request that a route can tell apart, by mcrouter's names.

use crate::protocol::{Command, Direction, Fetch, Form, Request, StoreCommand, StoreMode};

macro_rules! operations {
    ($($operation:ident $name:literal,)+) => {
        /// A kind of request, as a route sees it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Operation { $($operation,)+ }

        impl Operation {
            pub const ALL: [Self; Self::NAMES.len()] = [$(Self::$operation,)+];
            const NAMES: &[&str] = &[$($name,)+];
        }
    };
}

operations! {
    Get "get",
    Gets "gets",
    Gat "gat",
    Gats "gats",
    LeaseGet "lease-get",
    Inspect "metaget",
    Set "set",
    Add "add",
    Replace "replace",
    Append "append",
    Prepend "prepend",
    Cas "cas",
    LeaseSet "lease-set",
    Delete "delete",
    Touch "touch",
    Increment "incr",
    Decrement "decr",
}

impl Operation {
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().position(|&known| known == name).map(|index| Self::ALL[index])
    }

    /// Whatever shows a CAS value is a `gets`, and whatever compares one is a
    /// `cas`, so that a route can keep the two together.
    #[inline]
    pub fn of(request: &Request) -> Self {
        match request.command {
            Command::Get(Fetch { touch, .. }) => {
                let shows_cas = match request.form {
                    Form::Text { with_cas, .. } => with_cas,
                    _ => request.meta_flags.windows(2).any(|start| start == b" c"),
                };
                match (touch, shows_cas) {
                    (None, false) => Self::Get,
                    (None, true) => Self::Gets,
                    (Some(_), false) => Self::Gat,
                    (Some(_), true) => Self::Gats,
                }
            }
            Command::LeaseGet => Self::LeaseGet,
            Command::Inspect => Self::Inspect,
            // It is about what a get would find.
            Command::Explain => Self::Get,
            // It goes where its fill will.
            Command::Guard { is_for_add: true, .. } => Self::Add,
            Command::Guard { .. } => Self::Set,
            Command::Store(StoreCommand { mode, compare, .. }) => match mode {
                StoreMode::LeaseSet => Self::LeaseSet,
                _ if compare.is_some() => Self::Cas,
                StoreMode::Set => Self::Set,
                StoreMode::Add => Self::Add,
                StoreMode::Replace => Self::Replace,
                StoreMode::Append => Self::Append,
                StoreMode::Prepend => Self::Prepend,
            },
            Command::Touch(_) => Self::Touch,
            Command::Arithmetic(arithmetic) if arithmetic.compare.is_some() => Self::Cas,
            Command::Arithmetic(arithmetic) if arithmetic.direction == Direction::Increment => {
                Self::Increment
            }
            Command::Arithmetic(_) => Self::Decrement,
            Command::Delete(delete) if delete.compare.is_some() => Self::Cas,
            // A router treats any other command as a change that removes the item.
            _ => Self::Delete,
        }
    }

    #[inline]
    pub fn is_read(self) -> bool {
        matches!(
            self,
            Self::Get | Self::Gets | Self::Gat | Self::Gats | Self::LeaseGet | Self::Inspect
        )
    }
}

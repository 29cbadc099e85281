//! Declares what a part of the program counts.

/// An enum whose variants index an array of counts, each with its name in `stats`.
macro_rules! counts {
    ($(#[$doc:meta])* $kind:ident { $($count:ident $name:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub enum $kind { $($count,)+ }

        impl $kind {
            /// Each with its name in `stats`.
            pub const ALL: &[(Self, &str)] = &[$((Self::$count, $name),)+];
        }
    };
}

pub(crate) use counts;

//! How a part of the program declares what it counts, for `stats` and `/metrics` alike.

/// The names under which one number is shown.
#[derive(Clone, Copy)]
pub struct StatName {
    pub stat: &'static str,
    /// Its name in `/metrics` and its help text, if it is shown there.
    pub metric: Option<(&'static str, &'static str)>,
}

impl StatName {
    pub const fn new(stat: &'static str) -> Self {
        Self { stat, metric: None }
    }

    pub const fn metric(self, name: &'static str, help: &'static str) -> Self {
        Self { metric: Some((name, help)), ..self }
    }
}

impl From<&'static str> for StatName {
    fn from(stat: &'static str) -> Self {
        Self::new(stat)
    }
}

/// Declares an enum whose variants index an array of counts. Each is `Variant "stat"`, or
/// `Variant "stat" => "metric" "help"`.
macro_rules! counts {
    ($(#[$doc:meta])* $kind:ident { $($count:ident $stat:literal $(=> $metric:literal $help:literal)?,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub enum $kind { $($count,)+ }

        impl $kind {
            pub const ALL: &[(Self, $crate::base::counts::StatName)] = &[$((
                Self::$count,
                $crate::base::counts::StatName::new($stat)$(.metric($metric, $help))?,
            ),)+];
        }
    };
}

pub(crate) use counts;

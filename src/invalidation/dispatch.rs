//! Picks the source for the kind of database that is followed.

/// Evaluates `$call` with `$source` as the type that reads the log of `$config`'s kind of database.
macro_rules! with_source {
    ($config:expr, $source:ident => $call:expr) => {
        match $config.database.family {
            $crate::invalidation::database::Family::Mysql => {
                type $source = $crate::invalidation::mysql::Binlog;
                $call
            }
            $crate::invalidation::database::Family::Postgres => {
                type $source = $crate::invalidation::postgres::ReplicationSlot;
                $call
            }
        }
    };
}

pub(crate) use with_source;

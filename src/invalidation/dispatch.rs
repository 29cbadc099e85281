//! Picks the source for the kind of database that is followed.

/// Calls a function that is generic over the source, for the subject's kind of database.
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

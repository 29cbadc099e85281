//! A connection to PostgreSQL, for plain queries or for replication.

mod login;
mod messages;

pub use messages::Connection;

//! The client's error.

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The servers or the deployment file cannot be used.
    #[error("{0}")]
    Config(String),
    /// Nothing was sent.
    #[error("{key:?} cannot be a key: {cause}")]
    #[non_exhaustive]
    InvalidKey { key: String, cause: &'static str },
    /// The change may or may not have been made.
    #[error("the cache did not answer: {0}")]
    Unavailable(String),
    /// The server refused the request, as it does a value that is too large.
    #[error("the cache refused: {0}")]
    Refused(String),
    /// [`Client::catch_up`](crate::Client::catch_up) has run out of time.
    #[error("the cache has not caught up with the database in time")]
    Behind,
    /// A loader must give one value for each key.
    #[error("the loader gave {values} values for {keys} keys")]
    #[non_exhaustive]
    WrongCount { keys: usize, values: usize },
}

//! Why a database cannot be followed, by what is to be done about it.

use std::io;

/// A failure to follow a database. The variant decides between a retry, a gap and a refusal.
#[derive(Debug, thiserror::Error)]
pub enum FollowError {
    /// The connection has failed, and trying again may help.
    #[error("{0}")]
    Broken(#[from] io::Error),
    #[error("{message} (error {code})")]
    Refused { code: String, message: String },
    /// The database or the settings have to be changed. Each text says how.
    #[error("{}", .0.join("\n  "))]
    Unfit(Vec<String>),
    /// The log cannot be decoded. If that keeps happening at one position, it counts as a gap.
    #[error("its log cannot be read: {0}")]
    Unreadable(String),
    /// Changes were made that the log no longer shows.
    #[error("{0}")]
    Gap(String),
}

impl FollowError {
    pub fn unfit(problem: impl Into<String>) -> Self {
        Self::Unfit(vec![problem.into()])
    }

    pub fn unreadable(cause: impl ToString) -> Self {
        Self::Unreadable(cause.to_string())
    }

    pub fn code(&self) -> &str {
        match self {
            Self::Refused { code, .. } => code,
            _ => "",
        }
    }
}

impl From<bytes::TryGetError> for FollowError {
    fn from(_: bytes::TryGetError) -> Self {
        Self::unreadable("a message ends too soon")
    }
}

/// Takes the next `count` bytes off the front of a message.
pub fn take<'a>(input: &mut &'a [u8], count: usize) -> Result<&'a [u8], FollowError> {
    input.split_off(..count).ok_or_else(|| FollowError::unreadable("a message ends too soon"))
}

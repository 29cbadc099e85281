//! Why a database cannot be followed, by what is to be done about it.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

const MAX_REMEMBERED: usize = 256;
const QUIET_TIME: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    /// Trying again may help.
    #[error("{0}")]
    Broken(#[from] io::Error),
    #[error("{message} (error {code})")]
    Refused { code: String, message: String },
    /// Someone has to change something. Each of these says what.
    #[error("{}", .0.join("\n  "))]
    Unfit(Vec<String>),
    /// If it happens again at the same place, it is a gap.
    #[error("its log cannot be read: {0}")]
    Unreadable(String),
    /// Changes were made that the log no longer shows.
    #[error("{0}")]
    Gap(String),
}

impl Trouble {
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

impl From<bytes::TryGetError> for Trouble {
    fn from(_: bytes::TryGetError) -> Self {
        Self::unreadable("a message ends too soon")
    }
}

/// Keeps a cause that comes up again and again from filling the log.
#[derive(Clone, Default)]
pub struct Warnings(HashMap<String, Duration>);

impl Warnings {
    /// Once.
    pub fn warn(&mut self, text: String) {
        if self.0.len() < MAX_REMEMBERED && !self.0.contains_key(&text) {
            tracing::warn!("{text}");
            self.0.insert(text, Duration::MAX);
        }
    }

    /// At most once a minute.
    pub fn warn_often(&mut self, text: String, now: Duration) {
        self.0.retain(|_, quiet_until| now < *quiet_until);
        if !self.0.contains_key(&text) {
            tracing::warn!("{text}");
            if self.0.len() < MAX_REMEMBERED {
                self.0.insert(text, now + QUIET_TIME);
            }
        }
    }
}

/// The next `count` bytes.
pub fn take<'a>(input: &mut &'a [u8], count: usize) -> Result<&'a [u8], Trouble> {
    input.split_off(..count).ok_or_else(|| Trouble::unreadable("a message ends too soon"))
}

//! Why a database cannot be followed, by what is to be done about it.

use std::collections::HashSet;
use std::io;

const MAX_REMEMBERED: usize = 256;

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

/// What a check of the database has found.
#[derive(Default)]
pub struct Findings {
    /// With these, changes would be missed.
    pub settings: Vec<String>,
    /// These cost prefix deletes, so only a start is refused for them.
    pub templates: Vec<String>,
    pub warnings: Vec<String>,
}

/// Logs each only once, however often its cause comes up.
#[derive(Default)]
pub struct Warnings(HashSet<String>);

impl Warnings {
    pub fn warn(&mut self, text: String) {
        if self.0.len() < MAX_REMEMBERED && !self.0.contains(&text) {
            tracing::warn!("{text}");
            self.0.insert(text);
        }
    }
}

/// The next `count` bytes.
pub fn take<'a>(input: &mut &'a [u8], count: usize) -> Result<&'a [u8], Trouble> {
    input.split_off(..count).ok_or_else(|| Trouble::unreadable("a message ends too soon"))
}

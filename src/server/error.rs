//! Why the server did not start.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::io::LaunchError;
use crate::io::xdp::XdpError;
use crate::store::CreateError;

/// A failure before the server serves, which ends the process.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    Usage(String),
    #[error("there is no user {0:?} to switch to")]
    UnknownUser(String),
    #[error("cannot listen on {address}: {source}")]
    Listen { address: String, source: io::Error },
    #[error("cannot use --xdp {interface}: {source}")]
    Xdp { interface: String, source: XdpError },
    #[error("cannot {action}: {source}")]
    System { action: &'static str, source: io::Error },
    #[error("{path:?} {problem}")]
    MemoryFile { path: PathBuf, problem: String },
    #[error("cannot use {path:?} for ext_path: {source}")]
    FlashFile { path: PathBuf, source: io::Error },
    #[error("{0}")]
    Config(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("cannot use {path:?} for {flag}: {source}")]
    Directory { flag: &'static str, path: PathBuf, source: io::Error },
    #[error("cannot take over, and the running process goes on: {0}")]
    Takeover(String),
    #[error(transparent)]
    Store(#[from] CreateError),
    #[error(transparent)]
    Launch(#[from] LaunchError),
}

impl StartError {
    pub fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |error| Self::System { action, source: error.into() }
    }

    pub fn directory(flag: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Directory { flag, path: path.into(), source }
    }

    /// memcached's codes, which are those of `sysexits.h`.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self {
            Self::Store(CreateError::Map { .. }) => 71,
            Self::Usage(_) | Self::Store(_) => 64,
            Self::UnknownUser(_) => 67,
            Self::Unavailable(_) => 69,
            Self::Config(_) => 78,
            _ => 71,
        })
    }
}

//! All flags, and the [`Settings`] that they come to. It imports nothing else of the server.

mod buffers;
mod commands;
mod cpus;
mod credentials;
mod defaults;
mod extended;
mod flash;
mod mcrouter;
mod options;
mod pipeline;
mod router;
mod security;
mod settings;
mod values;
mod xdp;

pub use buffers::BufferSizes;
#[cfg(test)]
pub use commands::AllowedCommands;
pub use commands::CommandSettings;
pub use credentials::CredentialOptions;
pub use flash::{FlashPath, tuned};
pub use mcrouter::McrouterFlags;
pub use options::{LogFormat, Options, RestartOptions};
pub use pipeline::{FollowOptions, MaxLag};
pub use router::RoutingOptions;
pub use security::{ClientCheck, SecuritySettings, TlsSettings, Transport};
pub use settings::{Settings, WorkerSettings};
pub use values::{Port, duration, wildcard};

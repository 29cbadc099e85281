//! `-e` and `--takeover`: how a cache and its connections outlive their process.
//!
//! [`Restart::prepare`] maps the memory file, and meets any process that is using it. Once all else
//! that can fail is done, [`Restart::start_serving`] starts the cores. From then on the
//! [`HandoffServer`] waits for a successor or for the end. `channel.rs` has the messages, and
//! `quiesce.rs` how the cores stop with nothing under way. With another `-m`, `-t` or flash, the items are
//! copied into a new file on the way, which `replacement.rs` has.

mod channel;
mod downtime;
mod flash_file;
mod late;
mod memory_file;
mod predecessor;
mod process;
mod quiesce;
mod replacement;
mod restart;
mod room;
mod server;
mod stored;

pub use flash_file::FlashFile;
pub use process::Process;
pub use quiesce::{ControlChannel, SavedConnections, Start, Workers};
pub use restart::Restart;
pub use server::HandoffServer;

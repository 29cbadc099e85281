//! Small tools that every layer uses. They know nothing of caches, and import no other module.

pub mod counts;
pub mod directory;
pub mod histogram;
#[cfg(feature = "server")]
pub mod latest;
pub mod output;
pub mod retry;
pub mod sabotage;
pub mod text_file;
pub mod time;
#[cfg(feature = "server")]
pub mod transfer;
pub mod warnings;

//! UDP by AF_XDP, around the kernel's network stack.
//!
//! `attachment.rs` puts the program of `program.rs` on an interface, and makes a socket for each
//! receive queue. `driver.rs` serves a core's share of those queues, over the core's own driver.
//! The kernel's UDP sockets stay bound, and get whatever the program does not redirect.

mod assembler;
mod attachment;
mod bpf;
mod checksum;
mod cidr;
mod driver;
mod error;
pub mod frame;
mod interface;
mod program;
mod queue;
mod ring;
mod socket;

pub use attachment::{FrameTotals, MAX_QUEUES, Xdp, XdpMode};
pub use cidr::Cidr;
pub use driver::XdpDriver;
pub use error::XdpError;
pub use queue::XdpQueue;

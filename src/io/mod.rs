//! Moving bytes: the io_uring driver, the epoll driver, and the threads that
//! run them. Nothing here knows what the bytes mean.

mod allocator;
mod backlog;
mod buffers;
mod direct;
mod driver;
mod epoll;
mod file_threads;
mod launch;
mod numa;
mod ring;
mod schedule;
#[cfg(test)]
pub mod simulated;
#[cfg(test)]
pub mod simulated_disk;
#[cfg(test)]
mod tests;
mod tls;
mod waker;
pub mod xdp;

pub use crate::base::output::Output;
pub use allocator::limit_heap;
pub use backlog::{Undelivered, Unread};
pub use buffers::BufferPool;
pub use driver::{
    DATAGRAM_BYTES, DatagramDriver, Driver, DriverSizes, Endpoint, Event, Ingress, Input,
    MAX_GSO_BYTES, PortId, StreamDriver, StreamId,
};
pub use launch::{CoreSpec, DriverKind, LaunchError, Launched, launch, open_driver};
pub use numa::Nodes;
pub use schedule::{Service, Turn, run_only_when_idle};
pub use tls::TlsDriver;
pub use waker::Waker;

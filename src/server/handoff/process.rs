//! What a handoff needs of the process around it.

use std::io;

use socket2::Socket;

use crate::store::Owner;

/// The process's sockets, its signals and its service manager.
pub trait Process: Sync {
    /// The listeners, the UDP sockets and any XDP link, which a successor inherits.
    fn sockets(&self) -> Vec<&Socket>;

    /// Applies this process's flags to the sockets that it has inherited.
    fn adopt_sockets(&self) -> io::Result<()>;

    /// Frees the sockets' addresses, when there is no successor.
    fn release_sockets(&self);

    fn is_told_to_stop(&self) -> io::Result<bool>;

    /// Comes just before this process exits in favour of that one.
    fn report_successor(&self, pid: u32);
}

/// This process, as the header of the memory file names it.
pub fn own_id() -> Owner {
    Owner(std::process::id().into())
}

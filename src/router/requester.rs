//! The names by which a reply finds its way back to whatever sent the request.

use super::direct::DirectId;

/// Who gets the reply to a request that is sent to a server.
#[derive(Clone, Copy)]
pub enum Requester {
    Task(TaskId),
    Direct(DirectId),
    /// A task of the router's own. No client hears if it fails, and it does no harm if it is late.
    Internal(TaskId),
    /// The same, for the regular requests that show other routers and the server's health.
    Poll(TaskId),
    Listing(SweepId),
}

impl Requester {
    #[inline]
    pub fn is_for_client(self) -> bool {
        matches!(self, Self::Task(_) | Self::Direct(_))
    }
}

/// Names a task on this core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskId(pub usize);

/// Names a listing of a server's keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SweepId(pub usize);

/// Names one request of the mover, so that its outcome finds its way back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct MoverTag {
    /// The number of the mover that made the request. Each stage has another mover.
    pub mover: u32,
    pub kind: MoverPart,
    pub index: u32,
}

/// The part of the mover that made a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MoverPart {
    Question,
    Sweep,
    Markers,
    Guards,
    LateJoiners,
    Refill,
}

impl MoverTag {
    pub fn with_index(self, index: usize) -> Self {
        Self { index: index as u32, ..self }
    }
}

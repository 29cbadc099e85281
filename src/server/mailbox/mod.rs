//! Requests for another core's shard, and their answers.
//!
//! A core collects them in a [`Batch`] for each owner, in its [`Outboxes`], and posts each batch to the
//! owner's [`Mailbox`] once a turn. The owner's [`Inbox`] runs the batch, writes the replies into it and
//! posts it back. So batches between two cores stay in order, and their memory is reused.

mod batch;
mod call;
mod core_id;
mod doorbell;
mod inbox;
mod outboxes;
mod queues;
mod segments;

pub use batch::{Answer, Batch, ClientId, ReplyTo, Ticket};
pub use call::{Call, Caller, Guard, NotYet};
pub use core_id::CoreId;
pub use inbox::{Inbox, ShardOwner};
pub use outboxes::Outboxes;
pub use queues::{ConnectionPermit, Mailbox, Mailboxes};

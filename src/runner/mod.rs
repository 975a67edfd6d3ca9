//! The resident runner: our end of the programs of [`crate::guest`] that stay in a sandbox, and the frames that they
//! speak. The runner is part of the sandbox, so it is not trusted.

mod channel;
mod command;
pub mod frame;
mod link;
mod pool;
mod tunnel;

pub use channel::{Channel, NotStarted, Paths, RUNNER, Resident};
pub use link::{LINK, Link};
pub use pool::{ChannelPool, Key, Slot};

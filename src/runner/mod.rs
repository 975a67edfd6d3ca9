//! The resident runner: a program that stays in a sandbox and runs its commands, the frames that it
//! speaks, and our end of its stream. The runner is part of the sandbox, so it is not trusted.

mod channel;
mod command;
pub mod frame;
mod link;
mod pool;
mod tunnel;

pub use channel::{Channel, NotStarted, Paths, RUNNER, Resident};
pub use link::{LINK, Link};
pub use pool::{ChannelPool, Key, Slot};

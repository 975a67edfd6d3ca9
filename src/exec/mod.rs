//! Supervision that every provider shares: deadlines, cancellation, kills and output caps.

pub mod killer;
mod limit;
mod live;
mod loopback;
mod marker;
mod output;
mod program;
pub mod python;
mod streams;
mod supervise;

pub use limit::{Interruption, Limit};
pub use live::LiveOutput;
pub use loopback::{Connection, Loopback, MAX_CONNECTIONS, Service};
pub use marker::{MARKER_ENV, Marker};
pub use output::{Output, Stream};
pub use program::{Feed, MAX_ARGUMENT_BYTES, Program};
pub use streams::{Event, Streams};
pub use supervise::{Exit, KILL_TIMEOUT, KILLED, Kill, Process, supervise};

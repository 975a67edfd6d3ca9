//! The decisions that follow from a policy: whether a call may run, and what a provider holds. No I/O.

mod authorize;
mod callers;
mod capabilities;
mod claims;
pub mod egress;
mod enforcement;
mod fleet;
mod guidance;
mod operation;
pub mod paths;
pub mod preinstall;
mod reason;
mod rule;
mod warnings;

pub use authorize::{Checkpoint, Decision, Target, approver, authorize};
pub use capabilities::{Capabilities, Capability};
pub use claims::{Claim, Claims, Standing};
pub use enforcement::{Enforcement, Gap};
pub use fleet::{needs_our_worker, required_keys};
pub use operation::Operation;
pub use reason::{Reason, Requester, Withheld};
pub use rule::SpecRule;
pub use warnings::Redelivery;

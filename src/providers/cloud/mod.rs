//! Providers that are reached through their vendors' Python SDKs.
//!
//! An adapter only carries requests. What to ask for, and what a failure means, is decided here.

pub mod daytona;
pub mod e2b;
mod remote;
pub mod sdk;
pub mod ssm;

/// Seconds for an SDK that takes whole ones, and to which 0 means no limit.
fn whole_seconds(seconds: f64) -> u32 {
    const LONGEST: f64 = 48.0 * 3600.0;
    seconds.ceil().clamp(1.0, LONGEST) as u32
}

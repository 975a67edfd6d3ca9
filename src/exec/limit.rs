//! The two things that end a call early: its deadline and its caller.

use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::error::{Error, ErrorCode, Result};

/// Why work was cut short.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interruption {
    /// The deadline passed.
    Expired,
    /// The caller gave up.
    Cancelled,
}

/// One call's deadline and cancellation.
#[derive(Debug, Clone)]
pub struct Limit {
    seconds: f64,
    deadline: Option<Instant>,
    cancel: CancellationToken,
}

impl Limit {
    /// A limit that starts now. Infinity never expires; zero, less and NaN already have.
    pub fn new(seconds: f64, cancel: CancellationToken) -> Self {
        let deadline = Duration::try_from_secs_f64(seconds.max(0.0))
            .ok()
            .filter(|duration| duration.as_secs() <= u64::from(u32::MAX))
            .map(|duration| Instant::now() + duration);
        Self { seconds, deadline, cancel }
    }

    /// The same limit, which waits `grace` longer before it expires, unless it already has.
    pub fn with_grace(&self, grace: Duration) -> Self {
        let deadline = self.deadline.map(|at| if self.seconds > 0.0 { at + grace } else { at });
        Self { deadline, ..self.clone() }
    }

    /// The same limit, which can also be cancelled by itself.
    pub fn child(&self) -> Self {
        Self { cancel: self.cancel.child_token(), ..self.clone() }
    }

    /// What ends it early.
    pub fn cancellation(&self) -> &CancellationToken {
        &self.cancel
    }

    /// Runs `work` that starts no process. A timeout's message calls it `what`.
    pub async fn bound<T>(&self, what: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.run(work).await.map_err(|interruption| match interruption {
            Interruption::Cancelled => Error::Cancelled,
            Interruption::Expired => ErrorCode::TimedOut.error(format!(
                "{what} did not finish within the timeout of {}s, so nothing was installed",
                self.seconds
            )),
        })?
    }

    /// The length of the limit.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    /// The time left, or `None` if there is no deadline.
    pub fn remaining(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// Runs `work` until it ends or is interrupted, in which case it is dropped.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Result<T, Interruption> {
        let expiry = async {
            match self.deadline {
                Some(deadline) if deadline <= Instant::now() => {}
                Some(deadline) => tokio::time::sleep_until(deadline).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            // The limit goes first, so that nothing starts once it has been reached.
            biased;
            () = self.cancel.cancelled() => Err(Interruption::Cancelled),
            () = expiry => Err(Interruption::Expired),
            outcome = work => Ok(outcome),
        }
    }
}

//! Runs one process under a [`Limit`], and kills it however the call ends early.

use std::time::Duration;

use async_trait::async_trait;

use super::{Interruption, Limit, Output, Stream};
use crate::error::{Error, ErrorCode, Result, Source};
use crate::notice::Notices;
use crate::text;

/// How long a kill may take before it counts as unconfirmed.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// The exit code of a process that SIGKILL ended.
pub const KILLED: i32 = 137;

/// How much of each stream a timeout's message quotes.
const EXCERPT_CHARS: usize = 2000;

/// How a process ended.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Exit {
    /// Its exit code.
    pub code: i32,
    /// What the agent should know about the run.
    pub notices: Notices,
}

impl From<i32> for Exit {
    fn from(code: i32) -> Self {
        Self { code, notices: Notices::default() }
    }
}

/// What came of a kill.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Kill {
    /// Nothing that the call started is running.
    Confirmed,
    /// The same, and this is what became of the sandbox's variables.
    Interrupted(&'static str),
    /// Something may be, for this reason.
    Unconfirmed(String),
}

/// Work in a sandbox, which has not started until it is run.
#[async_trait]
pub trait Process: Send {
    /// Starts the work and copies its output until it ends. May be dropped at any await.
    async fn run(&mut self, output: &mut Output) -> Result<Exit>;

    /// Stops whatever [`Process::run`] started, by a way that does not depend on it.
    async fn kill(&mut self) -> Kill;
}

/// Runs `process` to its end, or kills it. Returns within `limit` plus [`KILL_TIMEOUT`].
pub async fn supervise(
    process: &mut dyn Process,
    output: &mut Output,
    limit: &Limit,
) -> Result<Exit> {
    let ending = match limit.run(process.run(output)).await {
        Ok(Ok(exit)) => return Ok(exit),
        Ok(Err(gone @ Error::Gone(_))) => return Err(gone),
        Ok(Err(error)) => Ok(error),
        Err(interruption) => Err(interruption),
    };
    let kill = tokio::time::timeout(KILL_TIMEOUT, process.kill()).await.unwrap_or_else(|_| {
        Kill::Unconfirmed(format!("no answer within {} s", KILL_TIMEOUT.as_secs()))
    });
    let fate = match kill {
        Kill::Confirmed => None,
        Kill::Interrupted(fate) => Some(fate.to_owned()),
        Kill::Unconfirmed(reason) => {
            let doubt =
                format!("the kill could not be confirmed ({reason}), so it may still be running");
            tracing::warn!(target: "ak.sandbox.provider", "Sandbox work ended early, and {doubt}");
            Some(doubt)
        }
    };
    Err(match (ending, fate) {
        (Ok(error @ Error::Backend(_)), Some(fate)) => {
            error.changed(|problem| problem.message += &format!("; {fate}"))
        }
        (Ok(Error::Timeout(problem)), fate) => timed_out(limit, fate, output, problem.source),
        (Ok(error), _) => error,
        (Err(Interruption::Cancelled), _) => Error::Cancelled,
        (Err(Interruption::Expired), fate) => timed_out(limit, fate, output, None),
    })
}

fn timed_out(
    limit: &Limit,
    fate: Option<String>,
    output: &mut Output,
    source: Option<Source>,
) -> Error {
    let stdout = output.text(Stream::Stdout);
    let stderr = output.text(Stream::Stderr);
    let fate = fate.unwrap_or_else(|| "it was killed".into());
    let mut message = format!("sandbox work exceeded timeout {}s; {fate}", limit.seconds());
    // Quoted, because the host writes this message into its log.
    for (name, so_far) in [("stdout", &stdout), ("stderr", &stderr)] {
        if !so_far.is_empty() {
            message += &format!("; {name} so far: {}", text::quote(so_far, EXCERPT_CHARS));
        }
    }
    ErrorCode::TimedOut.error(message).changed(|problem| {
        problem.output = Some((stdout, stderr));
        problem.source = source;
    })
}

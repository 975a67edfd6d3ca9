//! What Docker, Kubernetes and bubblewrap share: everything above "start this argv and give me its streams".

mod endings;
mod feeding;
mod kill;
pub(super) mod lifecycle;
mod limits;
mod list;
mod plain;
mod replace;
mod resident;
mod sandbox;
mod sandboxes;
mod toolbox;
mod transfer;
mod workspace;

use std::time::Duration;

use async_trait::async_trait;

pub(super) use self::limits::{Limits, MEBIBYTE, Observed, Shortfall};
use self::sandbox::ContainerSandbox;
pub(super) use self::sandboxes::Sandboxes;
pub(super) use self::toolbox::{SEED_MOUNT, SEED_WAS_EMPTY, Toolbox};
use crate::config::Policy;
use crate::error::{ErrorCode, Result};
pub(super) use crate::exec::{Event, Streams};
use crate::exec::{Marker, Output, Stream};
use crate::guest::GuestProgram;
use crate::text;

/// Where every container keeps the agent's files.
pub const WORKSPACE: &str = "/workspace";
/// Writable, and the home directory, where the root is read-only.
pub(super) const SCRATCH: &str = "/tmp";

/// The label that every sandbox has, with the value `true`.
pub const SANDBOX_LABEL: &str = "agentkernel.io/sandbox";

/// Written at the start of every call, and emptied at its end by the runner. It is in memory, so it
/// works on a read-only root.
const USED_STAMP: &str = "/dev/shm/.ak-sandbox-used";

/// Has the idle limit and the longest call of a container whose profile has raised them, since a label cannot change.
const RENEWED_LEASE: &str = "/dev/shm/.ak-sandbox-lease-1";

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A name for a new container or pod.
pub(super) fn fresh_name() -> String {
    let random: String = uuid::Uuid::new_v4().simple().to_string().chars().take(12).collect();
    format!("ak-sandbox-{random}")
}

/// How long an engine or an API server may be silent: the call's own limit, within reason.
pub(super) fn api_timeout(policy: &Policy) -> Duration {
    Duration::from_secs_f64(policy.timeout.unwrap_or(f64::INFINITY).clamp(3.0, 30.0))
}

/// A request to start a process in a container.
#[derive(Debug, Clone, Default)]
pub(super) struct Exec {
    pub argv: Vec<String>,
    pub stdin: bool,
    /// This field and the next two are ignored on Kubernetes, whose exec cannot set them.
    pub marker: Option<Marker>,
    pub in_workspace: bool,
    pub as_root: bool,
}

/// A running container, as one identity reaches it. Callers bound the time of each method.
#[async_trait]
pub(super) trait Container: Send + Sync {
    fn id(&self) -> &str;

    fn class_name(&self) -> &'static str;

    /// The longest argument that [`Container::exec`] can carry.
    fn max_argument_bytes(&self) -> usize;

    async fn exec(&self, exec: Exec) -> Result<Streams>;

    /// Runs `python -c` with these `arguments` and an input, if it has an interpreter to fork, which is quicker.
    async fn fork_python(
        &self,
        _arguments: &[String],
        _marker: &Marker,
    ) -> Option<Result<Streams>> {
        None
    }

    /// A resident program as the worker's Python compiled it, if the container is likely to have that Python.
    fn bytecode(&self, _program: GuestProgram) -> bytes::Bytes {
        bytes::Bytes::new()
    }

    /// Fails unless the container is running, and with [`ErrorCode::Gone`] only if it really is gone.
    async fn check(&self) -> Result<()>;

    /// Whether it has exited for good, where [`Container::check`] learns of that late. It may run `no_op` to find out.
    async fn has_exited(&self, _no_op: &[String]) -> bool {
        false
    }

    /// Has the first process kill all others, for when nothing can be started. Says whether it was asked.
    async fn kill_everything(&self) -> bool {
        false
    }

    /// Removes a container that nothing else can recover. Says whether it did.
    async fn abandon(&self) -> bool {
        false
    }
}

/// Runs one of our own helpers, and fails with what it said unless it exits with 0.
pub(super) async fn run_helper(
    container: &dyn Container,
    argv: Vec<String>,
    as_root: bool,
) -> Result<()> {
    helper_output(container, argv, as_root).await.map(drop)
}

/// As [`run_helper`], for a helper that prints a few lines.
pub(super) async fn helper_output(
    container: &dyn Container,
    argv: Vec<String>,
    as_root: bool,
) -> Result<String> {
    let mut streams = container.exec(Exec { argv, as_root, ..Exec::default() }).await?;
    let mut output = Output::capped(4096);
    match Streams::copy(&mut streams.events, &mut output).await? {
        0 => Ok(output.text(Stream::Stdout)),
        code => {
            let said = output.text(Stream::Stderr) + &output.text(Stream::Stdout);
            Err(ErrorCode::BackendFailed.error(text::detail(&format!("exit code {code} {said}"))))
        }
    }
}

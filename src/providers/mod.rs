//! The backends. Each supplies sandboxes and their processes; `session` does the rest.

mod backend;
pub mod bubblewrap;
pub mod cloud;
pub mod container;
pub mod docker;
mod idle;
pub mod kubernetes;
mod lease;
pub mod local;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

pub use self::backend::{Backend, Parts};
pub use self::lease::Lease;
use crate::config::{Identity, Policy, Settings};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Limit, Process, Program};
use crate::guest::GuestProgram;
use crate::notice::{Code, Notice, Notices};
use crate::policy::paths::WorkspacePath;
use crate::policy::{Capability, Gap};
use crate::runner::{Channel, NotStarted, Resident};

/// The host's `SandboxPrincipal`.
#[derive(Clone, Default, Deserialize)]
pub struct Principal {
    /// `agent` or `user`.
    pub mode: String,
    /// The agent's name, or the user's.
    pub subject: String,
    /// What the provider needs to act as the user.
    pub credentials: serde_json::Map<String, serde_json::Value>,
    /// The user's groups.
    pub groups: Vec<String>,
}

impl Principal {
    /// Who calls, if `agent` does so as this principal.
    pub fn behind<'a>(&'a self, agent: &'a str) -> Identity<'a> {
        Identity { agent, mode: &self.mode, subject: &self.subject, groups: &self.groups }
    }
}

/// For whom, and under what policy, a sandbox is made or reached.
#[derive(Clone, Default)]
pub struct Access {
    /// The identity to act as.
    pub principal: Principal,
    /// The limits to enforce.
    pub policy: Policy,
}

/// Makes, finds and removes sandboxes. Every method ends in bounded time.
#[async_trait]
pub trait Provider: Send + Sync {
    /// Makes a sandbox. One that fails or is cancelled leaves nothing behind.
    async fn create(&self, access: &Access, cancel: &CancellationToken)
    -> Result<Arc<dyn Sandbox>>;

    /// Finds a sandbox again, and sees that it is no looser than the policy. It may give another in its place.
    async fn attach(
        &self,
        id: &str,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Attached>;

    /// The sandbox, if it is known without waiting to exist as it was. It may not answer.
    fn attach_now(&self, _id: &str, _access: &Access) -> Option<Arc<dyn Sandbox>> {
        None
    }

    /// Removes a sandbox. One that does not exist is no error.
    async fn destroy(&self, id: &str) -> Result<()>;

    /// Fails if [`Provider::create`] could not map `policy` onto a sandbox. It reaches no backend.
    fn check_policy(&self, _policy: &Policy) -> Result<()> {
        Ok(())
    }

    /// A provider of the same image, with `settings` in place of its own, whose sandboxes get none of the operator's credentials.
    fn for_throwaways(&self, _settings: Settings) -> Option<Arc<dyn Provider>> {
        None
    }

    /// What identifies the exact image that sandbox `id` runs.
    async fn image(&self, _id: &str, _access: &Access) -> Result<String> {
        Err(ErrorCode::BadConfig.error("this provider's sandboxes have no image"))
    }

    /// The sandboxes that carry this provider's labels, and the strays. Finding one does not count as a use of it.
    async fn find(&self, _search: &Search<'_>) -> Result<Vec<Found>> {
        Ok(Vec::new())
    }
}

/// A sandbox that was found again.
pub struct Attached {
    /// It, or the one that has taken its place.
    pub sandbox: Arc<dyn Sandbox>,
    /// What was done to it that the agent should know.
    pub notices: Notices,
    /// How it is looser than the policy, if it is and could not be changed.
    pub gap: Option<Gap>,
    /// Whether what was installed in it has just been lost. A notice then says so.
    pub has_lost_packages: bool,
}

impl From<Arc<dyn Sandbox>> for Attached {
    fn from(sandbox: Arc<dyn Sandbox>) -> Self {
        Self { sandbox, notices: Notices::default(), gap: None, has_lost_packages: false }
    }
}

/// The notice for a sandbox that was changed in place to meet `settings`.
fn tightened(settings: &str) -> Notice {
    Code::Tightened.saying(format!(
        "the sandbox was tightened to meet the profile's policy ({settings}); its files are kept"
    ))
}

/// Runs `work`, which may be dropped at any await, until it ends or is cancelled.
pub async fn cancellable<T>(
    cancel: &CancellationToken,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    cancel.run_until_cancelled(work).await.ok_or(Error::Cancelled)?
}

/// Runs file-system work off the runtime's own threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| ErrorCode::Internal.error(error.to_string()))
}

/// What [`Provider::find`] looks for.
pub struct Search<'a> {
    /// It bounds how long a call can run.
    pub policy: &'a Policy,
    /// Sandboxes that this worker has used, for a backend that may not be allowed to list them.
    pub known: &'a [String],
    /// All the deployment's profiles, if strays are looked for too.
    pub profiles: Option<&'a [String]>,
    /// Whether a sandbox, with its lease if it is a stray, is worth asking how long it has been idle. Others are left out.
    pub is_wanted: &'a (dyn Fn(&str, Option<&Lease>) -> bool + Sync),
}

impl Search<'_> {
    /// `lease`, if its sandbox is a stray to the provider that has `labels`.
    fn stray(&self, lease: Option<Lease>, labels: &BTreeMap<String, String>) -> Option<Lease> {
        lease.filter(|lease| self.profiles.is_some_and(|profiles| lease.is_stray(labels, profiles)))
    }
}

/// A sandbox that [`Provider::find`] found.
#[derive(Debug, Clone, serde::Serialize)]
pub struct Found {
    /// The id that [`Provider::destroy`] takes.
    pub id: String,
    /// What the engine or the cluster calls it.
    pub name: String,
    /// Its state, in their word.
    pub state: String,
    /// The least time for which it has been idle, if that can be told.
    pub idle_seconds: Option<f64>,
    /// Its lease, if it is a stray: not this provider's, but with nobody else who can be counted on to remove it.
    pub stray: Option<Lease>,
}

/// A part of a sandbox's files that can be carried to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tree {
    /// The workspace.
    Workspace,
    /// Our folder in the home folder, which has the projects' tools and says which project is in use.
    Tools,
}

/// One live sandbox.
#[async_trait]
pub trait Sandbox: Send + Sync {
    /// The id that [`Provider::attach`] takes.
    fn id(&self) -> &str;

    /// The name of the handle's class in the host, for capability errors.
    fn class_name(&self) -> &'static str;

    /// Maps a path that an agent gave, or refuses it.
    fn locate(&self, path: &str) -> Result<WorkspacePath>;

    /// How long past a limit to wait for a backend that keeps the limit itself.
    fn grace(&self) -> Duration {
        Duration::ZERO
    }

    /// Starts a program that stays, or says why it did not start. Only a backend that has a proxy can.
    async fn start_resident(
        &self,
        _resident: &Resident,
    ) -> Result<Result<Box<Channel>, NotStarted>> {
        Err(Error::capability(self.class_name(), "policy_network"))
    }

    /// Does now what its next process would have to wait for. A failure is that process's to report.
    async fn warm_up(&self) {}

    /// The same sandbox, with more variables for the agent's programs. Only a backend that has a proxy can.
    fn with_env(&self, _env: Vec<(String, String)>) -> Result<Arc<dyn Sandbox>> {
        Err(Error::capability(self.class_name(), "policy_network"))
    }

    /// Writes `tree` into `archive`, which only [`Self::unpack`] may open.
    async fn pack(&self, _tree: Tree, _archive: &mut tokio::fs::File) -> Result<()> {
        Err(Error::capability(self.class_name(), "retain"))
    }

    /// Puts what `archive` has in the place of `tree`.
    async fn unpack(&self, _tree: Tree, _archive: tokio::fs::File) -> Result<()> {
        Err(Error::capability(self.class_name(), "retain"))
    }

    /// Prepares `task` without starting it. `limit` is for backends that take a timeout too.
    fn process(self: Arc<Self>, task: Task, limit: &Limit) -> Result<Box<dyn Process>>;
}

/// Work for a sandbox, already validated.
#[derive(Clone)]
pub enum Task {
    /// Run source code.
    Code {
        /// Its language, which the sandbox may not have.
        language: String,
        /// The code.
        source: String,
    },
    /// Run a shell command.
    Command(String),
    /// Run an installer.
    Install(Program),
    /// Run a Python program of ours, isolated, in the interpreter that the sandbox's code runs in.
    Helper {
        /// Which.
        program: GuestProgram,
        /// Its input.
        input: Bytes,
        /// What it may reach on the loopback.
        loopback: Option<Arc<dyn crate::exec::Loopback>>,
    },
    /// Run the Python program that starts a job or looks at one.
    Job {
        /// The program, with its arguments.
        source: String,
        /// Whether it has the environment of the agent's own commands.
        is_agents: bool,
    },
    /// Replace or create a file.
    Write {
        /// Where.
        path: WorkspacePath,
        /// With what.
        content: Bytes,
    },
    /// Send a file as standard output.
    Read {
        /// Which.
        path: WorkspacePath,
        /// The size past which it is refused.
        max_bytes: usize,
    },
}

/// The error for a language that `sandbox` does not have.
fn unknown_language(sandbox: &dyn Sandbox, language: &str) -> Error {
    Error::capability(sandbox.class_name(), Capability::Language(language.to_owned()).to_string())
}

/// The error for a job in a sandbox that cannot keep one.
fn no_jobs(sandbox: &dyn Sandbox) -> Error {
    ErrorCode::BadRequest
        .error(format!("this sandbox ({}) has no background jobs", sandbox.class_name()))
        .with_hint(
            "run the command without background, or end it with `>log 2>&1 &` and read that file",
        )
}

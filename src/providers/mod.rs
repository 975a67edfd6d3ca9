//! The backends. Each supplies sandboxes and their processes; [`Handle`] does the rest for all.

pub mod cloud;
pub mod container;
pub mod docker;
mod handle;
pub mod kubernetes;
pub mod local;

pub use handle::{Handle, Outcome};

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use crate::error::Result;
use crate::exec::{Limit, Process, Program};
use crate::policy::Policy;
use crate::policy::paths::WorkspacePath;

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

    /// Finds a sandbox again. May be dropped at any await.
    async fn attach(&self, id: &str, access: &Access) -> Result<Arc<dyn Sandbox>>;

    /// Removes a sandbox. One that does not exist is no error.
    async fn destroy(&self, id: &str) -> Result<()>;

    /// Fails if [`Provider::create`] would refuse `policy`. It reaches no backend.
    fn check_policy(&self, _policy: &Policy) -> Result<()> {
        Ok(())
    }

    /// The sandboxes that carry this provider's labels. `policy` bounds how long a call can run.
    async fn find(&self, _policy: &Policy) -> Result<Vec<Found>> {
        Ok(Vec::new())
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
}

/// One live sandbox.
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
fn unknown_language(sandbox: &dyn Sandbox, language: &str) -> crate::error::Error {
    let capability = format!("language:{}", crate::text::name(language));
    crate::error::Error::capability(sandbox.class_name(), capability)
}

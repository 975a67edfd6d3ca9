//! How long a sandbox that is a directory has been idle, in a way that any process can tell.
//!
//! A call holds a shared lock on the directory, which goes if its worker dies, and sets the directory's time as it ends.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use sha2::{Digest, Sha256};

use super::{Found, Lease, Sandbox, Search, Task, Tree, blocking};
use crate::error::Result;
use crate::exec::{Exit, Kill, Limit, Output, Process};
use crate::policy::paths::WorkspacePath;
use crate::runner::{Channel, NotStarted, Resident};

/// The extended attribute that holds a directory's lease. A file would be among the agent's own.
const LEASE_ATTRIBUTE: &str = "user.ak-sandbox.lease";
const MAX_LEASE_BYTES: usize = 2048;

/// Held for as long as a call runs.
pub(super) struct InUse(Option<File>);

impl InUse {
    pub fn new(directory: impl AsRef<Path>) -> Self {
        let in_use = Self(File::open(directory).ok());
        if let Some(directory) = &in_use.0 {
            let _ = directory.try_lock_shared();
        }
        in_use.touch();
        in_use
    }

    fn touch(&self) {
        let _ = self.0.as_ref().map(|directory| directory.set_modified(SystemTime::now()));
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.touch();
        // A forked child may still have the descriptor.
        let _ = self.0.as_ref().map(File::unlock);
    }
}

/// A sandbox whose every call marks `directory` as in use.
pub(super) struct Stamped {
    pub directory: PathBuf,
    pub sandbox: Arc<dyn Sandbox>,
}

#[async_trait]
impl Sandbox for Stamped {
    fn id(&self) -> &str {
        self.sandbox.id()
    }

    fn class_name(&self) -> &'static str {
        self.sandbox.class_name()
    }

    fn locate(&self, path: &str) -> Result<WorkspacePath> {
        self.sandbox.locate(path)
    }

    async fn warm_up(&self) {
        self.sandbox.warm_up().await
    }

    async fn start_resident(
        &self,
        resident: &Resident,
    ) -> Result<Result<Box<Channel>, NotStarted>> {
        self.sandbox.start_resident(resident).await
    }

    fn with_env(&self, env: Vec<(String, String)>) -> Result<Arc<dyn Sandbox>> {
        Ok(Arc::new(Self {
            directory: self.directory.clone(),
            sandbox: self.sandbox.with_env(env)?,
        }))
    }

    async fn pack(&self, tree: Tree, archive: &mut tokio::fs::File) -> Result<()> {
        self.sandbox.pack(tree, archive).await
    }

    async fn unpack(&self, tree: Tree, archive: tokio::fs::File) -> Result<()> {
        let _in_use = InUse::new(&self.directory);
        self.sandbox.unpack(tree, archive).await
    }

    fn process(self: Arc<Self>, task: Task, limit: &Limit) -> Result<Box<dyn Process>> {
        Ok(Box::new((Arc::clone(&self.sandbox).process(task, limit)?, InUse::new(&self.directory))))
    }
}

#[async_trait]
impl Process for (Box<dyn Process>, InUse) {
    async fn run(&mut self, output: &mut Output) -> Result<Exit> {
        self.0.run(output).await
    }

    async fn kill(&mut self) -> Kill {
        self.0.kill().await
    }
}

/// How the names of the directories of a profile with these `labels` start.
pub(super) fn prefix(start: &str, labels: &BTreeMap<String, String>) -> String {
    let labels = Sha256::digest(serde_json::json!(labels).to_string());
    format!("{start}{}-", hex::encode(labels).chars().take(12).collect::<String>())
}

/// Has `directory` carry `lease`. On a file system with no extended attributes, only its own deployment removes it.
pub(super) fn set_lease(directory: &Path, lease: &Lease) {
    let flags = rustix::fs::XattrFlags::empty();
    let _ = rustix::fs::setxattr(directory, LEASE_ATTRIBUTE, lease.to_json().as_bytes(), flags);
}

fn lease_of(directory: &Path) -> Option<Lease> {
    let mut buffer = [0; MAX_LEASE_BYTES];
    let length = rustix::fs::lgetxattr(directory, LEASE_ATTRIBUTE, &mut buffer[..]).ok()?;
    Lease::parse(buffer.get(..length)?)
}

/// The sandboxes in `workdir` that have these `labels`, and the strays. Their names start with `start`, and their ids are paths.
pub(super) async fn list(
    workdir: PathBuf,
    start: &'static str,
    labels: &BTreeMap<String, String>,
    search: &Search<'_>,
) -> Result<Vec<Found>> {
    let own_prefix = prefix(start, labels);
    let read = move || {
        let entries = std::path::absolute(workdir).and_then(std::fs::read_dir);
        let describe = |entry: std::fs::DirEntry| {
            let name =
                entry.file_name().into_string().ok().filter(|name| name.starts_with(start))?;
            let metadata = entry.metadata().ok().filter(|metadata| metadata.is_dir())?;
            let is_in_use = File::open(entry.path()).is_ok_and(|directory| {
                // A forked child may come to have the descriptor, so the lock is not left to its closing.
                directory
                    .try_lock()
                    .and_then(|()| directory.unlock().map_err(TryLockError::Error))
                    .is_err()
            });
            let idle = metadata.modified().ok()?.elapsed().ok().filter(|_| !is_in_use);
            let is_this_users = metadata.uid() == rustix::process::geteuid().as_raw();
            Some(Found {
                id: entry.path().to_str()?.to_owned(),
                name,
                state: "running".into(),
                idle_seconds: Some(idle.unwrap_or_default().as_secs_f64()),
                stray: lease_of(&entry.path()).filter(|_| is_this_users),
            })
        };
        Vec::from_iter(entries.into_iter().flatten().flatten().filter_map(describe))
    };
    let mut found = blocking(read).await?;
    found.retain_mut(|sandbox| {
        let lease = sandbox.stray.take();
        // A deployment that has moved takes a sandbox over by using it.
        let is_own = match &lease {
            Some(lease) => lease.belongs_to(labels),
            None => sandbox.name.starts_with(&own_prefix),
        };
        sandbox.stray = search.stray(lease.filter(|_| !is_own), labels);
        is_own || sandbox.stray.is_some()
    });
    Ok(found)
}

//! What workers keep of each sandbox, outside it, in `state_dir`.

mod files;
mod inventory;
mod record;
mod revoked;
mod saved;
mod shared;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use self::files::Folder;
pub use self::inventory::Inventory;
pub use self::record::{Owner, Package, Retirement, SandboxRecord};
pub use self::revoked::{REVOCATIONS_INTERVAL, Revocation, Revocations, Revoked};
pub use self::saved::{Content, Locker, LockerTurn, SavedWork};
pub use self::shared::{SharedFile, SharedFiles, safe_name};
use crate::error::{ErrorCode, Result};
use crate::sync::lock;
use crate::text;

/// Above the wait for a lock. A folder that takes longer is on a share that hangs.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long such a folder is then left alone, since each try would keep a thread.
const PAUSE: Duration = Duration::from_secs(60);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
const MAX_UNSAVED: usize = 20_000;

/// The folder of this user's state, unless the user has no home that can be written.
pub fn default_dir() -> Option<PathBuf> {
    let is_writable =
        |home: &PathBuf| rustix::fs::access(home, rustix::fs::Access::WRITE_OK).is_ok();
    let named =
        std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base =
        named.or_else(|| Some(std::env::home_dir().filter(is_writable)?.join(".local/state")))?;
    Some(base.join("ak-sandbox"))
}

/// Fails unless records can be kept in `state_dir`.
pub fn require(state_dir: &Path) -> Result<()> {
    Folder::new(state_dir).require().map_err(|error| {
        ErrorCode::StateDir
            .error(format!("sandbox.state_dir cannot be written ({error})"))
            .with_hint("mend its permissions, or name another folder")
    })
}

/// The records of one provider's sandboxes. Those that cannot be written are kept in memory, so no call fails for that.
#[derive(Clone)]
pub struct Records(Arc<Shared>);

struct Shared {
    /// `None` if there is nowhere to write.
    folder: Option<Folder>,
    provider: &'static str,
    unsaved: Mutex<HashMap<String, Unsaved>>,
    has_warned: AtomicBool,
    hung_at: Mutex<Option<Instant>>,
    pruned_at: Mutex<Option<Instant>>,
}

/// A record that could not be written.
#[derive(Clone)]
struct Unsaved {
    /// What was last read of it.
    base: SandboxRecord,
    record: SandboxRecord,
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}

impl Records {
    /// The records of a provider of type `provider`. Nothing is written until one is.
    pub fn new(state_dir: Option<&Path>, provider: &'static str) -> Self {
        Self(Arc::new(Shared {
            folder: state_dir.map(Folder::new),
            provider,
            unsaved: Mutex::default(),
            has_warned: AtomicBool::new(false),
            hung_at: Mutex::default(),
            pruned_at: Mutex::default(),
        }))
    }

    /// The record of sandbox `id`, if it has one.
    pub async fn read(&self, id: &str) -> Option<SandboxRecord> {
        let unsaved = lock(&self.0.unsaved).get(id).cloned();
        let name = Folder::name(self.0.provider, id);
        match unsaved {
            Some(unsaved) => Some(unsaved.record),
            None => self.in_folder(move |folder| folder.read(&name)).await.flatten(),
        }
    }

    /// Changes the record of sandbox `id`, which gets one if it has none. Gives what `change` does.
    pub async fn update<T: Send + 'static>(
        &self,
        id: &str,
        change: impl Fn(&mut SandboxRecord) -> T + Send + Sync + 'static,
    ) -> T {
        let change = Arc::new(change);
        let blank = SandboxRecord {
            v: record::FORMAT,
            provider: self.0.provider.into(),
            id: id.into(),
            ..SandboxRecord::default()
        };
        let unsaved = lock(&self.0.unsaved).get(id).cloned();
        let name = Folder::name(self.0.provider, id);
        let save = {
            let change = Arc::clone(&change);
            let blank = blank.clone();
            move |folder: &Folder| {
                let mut given = None;
                folder.update(&name, |saved| {
                    let mut record = match (saved, unsaved) {
                        (Some(mut saved), Some(unsaved)) => {
                            saved.replay(&unsaved.base, &unsaved.record);
                            saved
                        }
                        (saved, unsaved) => {
                            saved.or(unsaved.map(|unsaved| unsaved.record)).unwrap_or(blank)
                        }
                    };
                    given = Some(change(&mut record));
                    record
                })?;
                Ok(given)
            }
        };
        if let Some(given) = self.in_folder(save).await.flatten() {
            lock(&self.0.unsaved).remove(id);
            self.prune_now_and_then();
            return given;
        }
        // A full disk can still be read.
        let known = self.read(id).await.unwrap_or(blank);
        let mut unsaved = lock(&self.0.unsaved);
        if unsaved.len() >= MAX_UNSAVED && !unsaved.contains_key(id) {
            let oldest = unsaved
                .values()
                .map(|unsaved| &unsaved.record)
                .min_by_key(|record| record.used_at)
                .map(|record| record.id.clone());
            unsaved.remove(&oldest.unwrap_or_default());
        }
        let new = || Unsaved { base: known.clone(), record: known };
        change(&mut unsaved.entry(id.to_owned()).or_insert_with(new).record)
    }

    /// The private key of the gateway's certificates that all workers share. It is `new` if there is none, or no folder.
    pub async fn authority_key(&self, new: String) -> String {
        let offered = new.clone();
        self.in_folder(move |folder| folder.keep_first("ca-key-1.pem", &offered))
            .await
            .unwrap_or(new)
    }

    /// Forgets a sandbox that has gone.
    pub async fn remove(&self, id: &str) {
        lock(&self.0.unsaved).remove(id);
        let name = Folder::name(self.0.provider, id);
        self.in_folder(move |folder| folder.remove(&name)).await;
    }

    fn prune_now_and_then(&self) {
        let mut pruned_at = lock(&self.0.pruned_at);
        if let Some(folder) = self
            .0
            .folder
            .clone()
            .filter(|_| pruned_at.is_none_or(|then| then.elapsed() > PRUNE_INTERVAL))
        {
            *pruned_at = Some(Instant::now());
            tokio::task::spawn_blocking(move || folder.prune());
        }
    }

    /// Does `work` off the async threads. A failure is logged once, and gives `None`.
    async fn in_folder<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Folder) -> io::Result<T> + Send + 'static,
    ) -> Option<T> {
        let is_paused = lock(&self.0.hung_at).is_some_and(|then| then.elapsed() < PAUSE);
        let folder = self.0.folder.clone().filter(|_| !is_paused)?;
        let place = folder.path().display().to_string();
        let cause =
            match tokio::time::timeout(TIMEOUT, tokio::task::spawn_blocking(move || work(&folder)))
                .await
            {
                Ok(Ok(Ok(done))) => return Some(done),
                Ok(Ok(Err(error))) => error.to_string(),
                Ok(Err(error)) => error.to_string(),
                Err(_) => {
                    *lock(&self.0.hung_at) = Some(Instant::now());
                    format!("no answer within {} s", TIMEOUT.as_secs())
                }
            };
        if !self.0.has_warned.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                target: "ak.sandbox.provider",
                "A sandbox's record cannot be kept in {place} ({}), so only this worker has it until that is mended; check sandbox.state_dir",
                text::detail(&cause),
            );
        }
        None
    }
}

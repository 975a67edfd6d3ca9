//! The files that one install has been served.

use std::sync::{Arc, Mutex};

use indexmap::IndexMap;
use tokio::sync::watch;

use crate::ecosystems::Digest;
use crate::gateway::vet::receipt::{Installed, Served};
use crate::sync::lock;

/// The hash of the last file that the installer has fetched of each package, if the cache has the file by that.
pub type Downloads = IndexMap<String, Option<Digest>>;

pub(super) struct ServedFiles {
    /// By name and hash.
    files: Mutex<IndexMap<(String, String), Served>>,
    pub downloads: watch::Sender<Downloads>,
    requester: String,
    progress: Arc<Mutex<Option<String>>>,
}

impl ServedFiles {
    pub fn new(requester: String, progress: Arc<Mutex<Option<String>>>) -> Self {
        Self { files: Mutex::default(), downloads: watch::Sender::default(), requester, progress }
    }

    pub fn all(&self) -> Vec<Served> {
        lock(&self.files).values().cloned().collect()
    }

    pub fn note_download(&self, name: &str, digest: Option<Digest>) {
        self.downloads.send_modify(|downloads| drop(downloads.insert(name.to_owned(), digest)));
    }

    /// Logged as it happens, so that the log has it even if the worker is killed.
    pub fn note(&self, served: Served) {
        let Installed { name, version, hash, .. } = served.line.clone();
        if lock(&self.files).insert((name.clone(), hash.clone()), served).is_none() {
            let count = lock(&self.files).len();
            *lock(&self.progress) = Some(format!(
                "files fetched: {count}, the latest of {name} {}",
                crate::text::name(&version)
            ));
            tracing::info!(
                target: "ak.sandbox.installs.files",
                "Sandbox package served: {} package={name} version={version} hash={hash}",
                self.requester,
            );
        }
    }
}

//! The work of sandboxes that were removed as idle, in a folder that workers may share.
//!
//! Each sandbox has a folder there, with its archives and a manifest that names them. The manifest is written last and in
//! one step, so a worker that is killed leaves the work as it was or whole.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Package, SandboxRecord, unless_absent};

const FORMAT: u32 = 1;
const MANIFEST: &str = "work.json";
const MAX_MANIFEST_BYTES: u64 = 64 * 1024 * 1024;
/// Far above the time that a save may take.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// What is kept of one sandbox.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedWork {
    v: u32,
    /// When it was saved.
    pub saved_at: Timestamp,
    /// When it goes.
    pub expires_at: Timestamp,
    /// What there is.
    #[serde(flatten)]
    pub content: Content,
}

/// What there is of a sandbox.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
#[allow(clippy::large_enum_variant)] // There is one at a time.
pub enum Content {
    /// Its files and its packages.
    Saved {
        /// The file name of its workspace's archive.
        workspace: String,
        /// That of the archive of its tools, if it could have any.
        tools: Option<String>,
        /// Its record.
        record: SandboxRecord,
        /// The packages that it had outside those archives, by their names and versions, if that could be told.
        outside: Option<Vec<Package>>,
    },
    /// Nothing, for this reason.
    Lost {
        /// Why.
        cause: String,
    },
    /// Another sandbox has it all now. A caller may not have heard so.
    Restored {
        /// That one's id.
        successor: String,
    },
}

impl SavedWork {
    /// `content`, which is kept for `length` from now.
    pub fn new(content: Content, length: Duration) -> Self {
        let saved_at = Timestamp::now();
        let expires_at = saved_at.checked_add(length).unwrap_or(Timestamp::MAX);
        Self { v: FORMAT, saved_at, expires_at, content }
    }
}

/// The folder of one sandbox. Its methods block.
#[derive(Clone)]
pub struct Locker(PathBuf);

/// The turn to save or restore one sandbox, which a worker that dies gives up.
pub struct LockerTurn(File);

impl Drop for LockerTurn {
    fn drop(&mut self) {
        // A forked child may still have the descriptor.
        let _ = self.0.unlock();
    }
}

/// The number is the version of the layout.
fn all_lockers(state_dir: &Path) -> PathBuf {
    state_dir.join("saved-1")
}

impl Locker {
    /// That of sandbox `id`, of a provider of type `provider`.
    pub fn new(state_dir: &Path, provider: &str, id: &str) -> Self {
        Self(all_lockers(state_dir).join(hex::encode(Sha256::digest(format!("{provider}\0{id}")))))
    }

    pub(super) fn all(state_dir: &Path) -> io::Result<impl Iterator<Item = Self>> {
        let entries = unless_absent(fs::read_dir(all_lockers(state_dir)))?;
        Ok(entries.into_iter().flatten().flatten().map(|entry| Self(entry.path())))
    }

    /// Makes the folder, which only this user can read.
    pub fn make(&self) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0)
    }

    /// `None` while another worker has the turn.
    pub fn try_turn(&self) -> io::Result<Option<LockerTurn>> {
        let file =
            File::options().append(true).create(true).mode(0o600).open(self.0.join("lock"))?;
        match file.try_lock() {
            // The one before has removed the folder.
            Ok(()) if file.metadata()?.nlink() == 0 => Ok(None),
            Ok(()) => Ok(Some(LockerTurn(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Its manifest, even if that has expired. One that cannot be read is an error, so that it is not taken for none.
    fn manifest(&self) -> io::Result<Option<SavedWork>> {
        let Some(file) = unless_absent(File::open(self.0.join(MANIFEST)))? else { return Ok(None) };
        match serde_json::from_reader(io::BufReader::new(file.take(MAX_MANIFEST_BYTES))) {
            Ok(work @ SavedWork { v: FORMAT, .. }) => Ok(Some(work)),
            _ => Err(io::Error::other(
                "its manifest is spoilt, or is of a later release of ak-sandbox",
            )),
        }
    }

    /// What it has, unless that has expired.
    pub fn read(&self) -> io::Result<Option<SavedWork>> {
        Ok(self.manifest()?.filter(|work| Timestamp::now() < work.expires_at))
    }

    /// A new archive, and its name.
    pub fn new_archive(&self) -> io::Result<(File, String)> {
        let name = format!("{}.tar", uuid::Uuid::new_v4().simple());
        Ok((
            File::options().write(true).create_new(true).mode(0o600).open(self.0.join(&name))?,
            name,
        ))
    }

    /// The archive that the manifest calls `name`.
    pub fn archive(&self, name: &str) -> io::Result<File> {
        File::open(self.0.join(Path::new(name).file_name().unwrap_or_default()))
    }

    /// Makes `work`, whose archives are on the disk, what it has.
    pub fn keep(&self, work: &SavedWork) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(&serde_json::to_vec(work)?)?;
        file.as_file().sync_data()?;
        file.persist(self.0.join(MANIFEST))?;
        for folder in self.0.ancestors().take(2) {
            File::open(folder)?.sync_all()?;
        }
        self.tidy()
    }

    /// Removes the files that its manifest does not name, and with no manifest, itself.
    pub fn tidy(&self) -> io::Result<()> {
        let named = match self.manifest()?.map(|work| work.content) {
            None => return self.remove(),
            Some(Content::Saved { workspace, tools, .. }) => {
                vec![workspace, tools.unwrap_or_default()]
            }
            Some(_) => Vec::new(),
        };
        for entry in fs::read_dir(&self.0)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if ![MANIFEST, "lock"].contains(&name.as_str()) && !named.contains(&name) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    /// Removes all of it.
    pub fn remove(&self) -> io::Result<()> {
        unless_absent(fs::remove_dir_all(&self.0)).map(drop)
    }

    /// Removes the work that has expired, and what a killed worker has left half written.
    pub fn prune(state_dir: &Path) -> io::Result<()> {
        for locker in Self::all(state_dir)? {
            let is_old = || {
                Some(locker.0.metadata().ok()?.modified().ok()?.elapsed().ok()? > ABANDONED_AFTER)
            };
            let has_ended = match locker.manifest() {
                Ok(Some(work)) => work.expires_at <= Timestamp::now(),
                Ok(None) => is_old() == Some(true),
                Err(_) => false,
            };
            if has_ended && let Ok(Some(_turn)) = locker.try_turn() {
                locker.remove()?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn saved(locker: &Locker, length: Duration) -> String {
        locker.make().unwrap();
        let (_, workspace) = locker.new_archive().unwrap();
        let record = SandboxRecord::default();
        let content =
            Content::Saved { workspace: workspace.clone(), tools: None, record, outside: None };
        locker.keep(&SavedWork::new(content, length)).unwrap();
        workspace
    }

    #[test]
    fn a_save_replaces_the_last_only_once_it_is_whole() {
        let state = tempfile::tempdir().unwrap();
        let locker = Locker::new(state.path(), "docker", "../id");
        let first = saved(&locker, Duration::MAX);
        let (_, unfinished) = locker.new_archive().unwrap();
        locker.tidy().unwrap();
        assert!(locker.archive(&first).is_ok() && locker.archive(&unfinished).is_err());

        let second = saved(&locker, Duration::MAX);

        assert!(locker.archive(&first).is_err() && locker.archive(&second).is_ok());
    }

    #[test]
    fn only_what_has_expired_is_pruned_and_a_later_format_is_an_error() {
        let state = tempfile::tempdir().unwrap();
        let [kept, expired, later] =
            ["a", "b", "c"].map(|id| Locker::new(state.path(), "docker", id));
        saved(&kept, Duration::MAX);
        saved(&expired, Duration::ZERO);
        later.make().unwrap();
        fs::write(later.0.join(MANIFEST), r#"{"v": 2}"#).unwrap();
        assert!(expired.read().unwrap().is_none());

        Locker::prune(state.path()).unwrap();

        assert!(kept.read().unwrap().is_some() && !expired.0.exists() && later.read().is_err());
    }
}

//! Records as files in a folder that any number of workers may share. Everything here blocks.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::record::{FORMAT, SandboxRecord};

/// A worker that holds a lock for longer has been stopped.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_POLL: Duration = Duration::from_millis(2);
const MAX_BYTES: u64 = 64 * 1024 * 1024;
/// How long past twice its idle limit the record of a sandbox is kept that nobody saw removed.
const GRACE: Duration = Duration::from_secs(24 * 3600);

/// The folder of all records. The number in its name is the version of its layout.
#[derive(Clone)]
pub(super) struct Folder(PathBuf);

/// Unlocks by a call, since a forked child may keep the file open.
struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Folder {
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("records-1"))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The name of a sandbox's file. An id may hold anything.
    pub fn name(provider: &str, id: &str) -> String {
        format!("{}.json", hex::encode(Sha256::digest(format!("{provider}\0{id}"))))
    }

    /// Fails unless a record can be written.
    pub fn require(&self) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o770).create(&self.0)?;
        tempfile::tempfile_in(&self.0).map(drop)
    }

    /// Records share sixteen locks, which stay, so that no worker can hold one that another has removed.
    fn lock(&self, name: &str) -> io::Result<Lock> {
        let path = self.0.join(format!("lock-{}", name.get(..1).unwrap_or_default()));
        let open = || File::options().append(true).create(true).open(&path);
        let file = open().or_else(|_| self.require().and_then(|()| open()))?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Lock(file)),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(LOCK_POLL)
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// A file that is torn or spoilt counts as none. One of a later format is an error, so that it is left as it is.
    pub fn read(&self, name: &str) -> io::Result<Option<SandboxRecord>> {
        #[derive(serde::Deserialize)]
        struct Version {
            v: u32,
        }
        let mut json = Vec::new();
        match File::open(self.0.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?.take(MAX_BYTES).read_to_end(&mut json)?,
        };
        match serde_json::from_slice(&json) {
            Ok(Version { v: FORMAT }) => Ok(serde_json::from_slice(&json).ok()),
            Ok(_) => Err(io::Error::other("a later release of ak-sandbox has written the record")),
            Err(_) => Ok(None),
        }
    }

    /// Writes what `change` makes of a record, while no other worker can.
    pub fn update(
        &self,
        name: &str,
        change: impl FnOnce(Option<SandboxRecord>) -> SandboxRecord,
    ) -> io::Result<()> {
        let _lock = self.lock(name)?;
        let before = self.read(name)?;
        let after = change(before.clone());
        if before.as_ref() == Some(&after) {
            return Ok(());
        }
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o660))
            .tempfile_in(&self.0)?;
        file.write_all(&serde_json::to_vec(&after)?)?;
        // The rest of a record is made again if a crash takes it.
        if !(after.packages.is_empty() && after.approvals.is_empty()) {
            file.as_file().sync_data()?;
        }
        file.persist(self.0.join(name))?;
        Ok(())
    }

    /// The text of the file `name` beside the records, which is `new` unless another worker came first.
    pub fn keep_first(&self, name: &str, new: &str) -> io::Result<String> {
        self.require()?;
        let path = self.0.with_file_name(name);
        if !path.try_exists()? {
            let mut file = tempfile::Builder::new()
                .permissions(Permissions::from_mode(0o640))
                .tempfile_in(&self.0)?;
            file.write_all(new.as_bytes())?;
            file.as_file().sync_data()?;
            drop(file.persist_noclobber(&path));
        }
        fs::read_to_string(path)
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        let path = self.0.join(name);
        if !path.try_exists()? {
            return Ok(());
        }
        let _lock = self.lock(name)?;
        // Another remover may have had the lock first.
        super::unless_absent(fs::remove_file(path)).map(drop)
    }

    /// Removes the records of sandboxes that must have ended unseen, and what a killed worker left half written.
    pub fn prune(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.0)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let age = entry
                .metadata()
                .and_then(|found| found.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            let Some(overdue) =
                age.and_then(|age| age.checked_sub(GRACE)).filter(|_| !name.starts_with("lock-"))
            else {
                continue;
            };
            let has_ended = self.read(&name).is_ok_and(|record| {
                record.is_none_or(|record| {
                    let overdue = overdue.as_secs().saturating_sub(record.retain.unwrap_or(0));
                    (1..overdue / 2).contains(&record.idle_timeout)
                })
            });
            if has_ended {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }
}

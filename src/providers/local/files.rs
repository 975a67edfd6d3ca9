//! Files of a local sandbox.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::io::AsyncReadExt;
use tokio_util::sync::CancellationToken;

use super::blocking;
use super::idle::InUse;
use crate::error::Result;
use crate::exec::{Exit, Kill, Output, Process, Stream};
use crate::policy::paths::{FileFault, WorkspacePath};

const CHUNK_BYTES: usize = 1024 * 1024;
const KILL_TIMEOUT: Duration = Duration::from_secs(3);
/// As many as Linux follows.
const MAX_LINKS: usize = 40;

impl From<io::Error> for FileFault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            _ => Self::Other(error.to_string()),
        }
    }
}

/// An upload or a download.
pub(super) struct Transfer {
    root: PathBuf,
    path: WorkspacePath,
    direction: Direction,
    killed: CancellationToken,
    /// Held by the thread that writes, which outlives a cancelled call.
    writing: Arc<tokio::sync::Mutex<()>>,
}

enum Direction {
    Write(Bytes),
    Read(usize),
}

impl Transfer {
    pub(super) fn write(root: &str, path: WorkspacePath, content: Bytes) -> Box<dyn Process> {
        Self::boxed(root, path, Direction::Write(content))
    }

    pub(super) fn read(root: &str, path: WorkspacePath, max_bytes: usize) -> Box<dyn Process> {
        Self::boxed(root, path, Direction::Read(max_bytes))
    }

    fn boxed(root: &str, path: WorkspacePath, direction: Direction) -> Box<dyn Process> {
        let (killed, writing) = Default::default();
        Box::new(Self { root: root.into(), path, direction, killed, writing })
    }
}

#[async_trait]
impl Process for Transfer {
    async fn run(&mut self, output: &mut Output) -> Result<Exit> {
        let root = self.root.clone();
        let path = self.path.clone();
        let _in_use = InUse::new(&root);
        let failed = |fault: FileFault| fault.at(self.path.as_str());
        match &self.direction {
            Direction::Write(content) => {
                let content = content.clone();
                let killed = self.killed.clone();
                let writing = Arc::clone(&self.writing).lock_owned().await;
                let write = move || {
                    let _writing = writing;
                    replace(&root, &path, &content, &killed)
                };
                blocking(write).await?.map_err(failed)?;
            }
            &Direction::Read(max_bytes) => {
                let file =
                    blocking(move || open(&root, &path, max_bytes)).await?.map_err(failed)?;
                let mut file = tokio::fs::File::from_std(file);
                let mut chunk = Vec::with_capacity(CHUNK_BYTES);
                while file.read_buf(&mut chunk).await.map_err(|error| failed(error.into()))? > 0 {
                    output.write(Stream::Stdout, &chunk)?;
                    chunk.clear();
                }
            }
        }
        Ok(Exit::default())
    }

    async fn kill(&mut self) -> Kill {
        self.killed.cancel();
        drop(tokio::time::timeout(KILL_TIMEOUT, self.writing.lock()).await);
        Kill::Confirmed
    }
}

fn open(root: &Path, path: &WorkspacePath, max_bytes: usize) -> Result<fs::File, FileFault> {
    let target = resolve(root, path)?;
    if regular_file(&target)?.ok_or(FileFault::Missing)?.len() > max_bytes as u64 {
        return Err(FileFault::TooLarge(max_bytes));
    }
    // Non-blocking, in case a pipe has taken the file's place since.
    let flags = rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::CLOEXEC;
    Ok(rustix::fs::open(&target, flags, rustix::fs::Mode::empty()).map_err(io::Error::from)?.into())
}

/// Writes beside the target and renames, so that a failure leaves the old file whole.
fn replace(
    root: &Path,
    path: &WorkspacePath,
    content: &[u8],
    killed: &CancellationToken,
) -> Result<(), FileFault> {
    fs::create_dir_all(root)?;
    let target = resolve(root, path)?;
    let existing = regular_file(&target)?;
    let parent = target.parent().ok_or(FileFault::Escapes)?;
    fs::create_dir_all(parent)?;
    let mut file = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(parent)?;
    for chunk in content.chunks(CHUNK_BYTES).take_while(|_| !killed.is_cancelled()) {
        file.write_all(chunk)?;
    }
    if killed.is_cancelled() {
        return Err(io::Error::from(io::ErrorKind::Interrupted).into());
    }
    if let Some(existing) = existing {
        file.as_file().set_permissions(existing.permissions())?;
    }
    // Closed first: a script cannot be run while it is open for writing.
    Ok(file.into_temp_path().persist(target).map_err(io::Error::from)?)
}

fn regular_file(target: &Path) -> Result<Option<fs::Metadata>, FileFault> {
    match fs::metadata(target) {
        Ok(metadata) if metadata.is_dir() => Err(FileFault::IsADirectory),
        Ok(metadata) if !metadata.is_file() => Err(FileFault::NotRegular),
        Ok(metadata) => Ok(Some(metadata)),
        Err(error) if is_absent(&error) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// Follows the links on `path`, whose end need not exist, and refuses to leave `root`.
fn resolve(root: &Path, path: &WorkspacePath) -> Result<PathBuf, FileFault> {
    let root = root.canonicalize()?;
    let target = follow(&root.join(path.as_str()), MAX_LINKS)?;
    if target.starts_with(&root) { Ok(target) } else { Err(FileFault::Escapes) }
}

fn follow(path: &Path, links_left: usize) -> Result<PathBuf, FileFault> {
    let mut missing = Vec::new();
    for ancestor in path.ancestors() {
        let found = match (ancestor.canonicalize(), fs::read_link(ancestor)) {
            (Ok(real), _) => real,
            (Err(error), _) if !is_absent(&error) => return Err(error.into()),
            (Err(_), Ok(dangling)) => {
                let links_left = links_left.checked_sub(1).ok_or(FileFault::Escapes)?;
                follow(&ancestor.with_file_name(dangling), links_left)?
            }
            (Err(_), Err(_)) => {
                missing.push(ancestor.file_name().ok_or(FileFault::Escapes)?);
                continue;
            }
        };
        return Ok(missing.iter().rev().fold(found, |path, name| path.join(name)));
    }
    Err(FileFault::Missing)
}

/// Removes `directory`, also where the agent has made parts of it read-only.
pub(super) fn remove_tree(directory: &Path) -> io::Result<()> {
    let remove = || {
        fs::remove_dir_all(directory)
            .or_else(|error| if is_absent(&error) { Ok(()) } else { Err(error) })
    };
    remove().or_else(|_| {
        let mut pending = vec![directory.to_owned()];
        while let Some(path) = pending.pop() {
            if fs::symlink_metadata(&path)?.is_dir() {
                fs::set_permissions(&path, fs::Permissions::from_mode(0o700))?;
                pending.extend(fs::read_dir(&path)?.flatten().map(|entry| entry.path()));
            }
        }
        remove()
    })
}

//! A sandbox's directory, which is all that lasts of it between workers.
//!
//! Format 1, which its name starts with: `workspace/` and `home/` are the sandbox's, and `run/` is made afresh
//! each time that its processes are started. `tmp/` is the sandbox's too, and is made when it is missing.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::cgroup::Parents;
use crate::error::{Error, ErrorCode, Result};
use crate::text::{self, pattern};

pub(super) const PREFIX: &str = "ak-bwrap-1-";
/// Ids that no distribution hands out. Two sandboxes that draw the same one only share their limit on processes.
const UNUSED_IDS: std::ops::Range<u32> = 0x7000_0000..0x7FFE_0000;
const NOBODY: u32 = 65534;
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(5);

/// What a sandbox's processes were started under.
#[derive(Serialize, Deserialize)]
pub(super) struct Started {
    pub has_network: bool,
    pub cpu: Option<f64>,
    pub memory_mb: Option<i64>,
    pub pids: i64,
    pub paths: Vec<PathBuf>,
    pub groups: Option<Parents>,
}

/// What bwrap says of the first process.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Info {
    child_pid: i32,
    pid_namespace: u64,
}

/// Held while a sandbox is started or removed, by whichever worker.
pub(super) struct DirectoryLock(File);

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        // A forked child may still have the descriptor.
        let _ = self.0.unlock();
    }
}

/// One start of a sandbox's processes. It does not reach a later one, which may be under other limits.
pub(super) struct Run(File);

impl Run {
    /// A path of the first process's socket. Its real one may be too long for an address.
    pub fn socket(&self) -> String {
        format!("/proc/self/fd/{}/socket", self.0.as_raw_fd())
    }

    /// Whether its first process is there to take connections.
    pub fn is_live(&self) -> bool {
        self.connect().map_or_else(|error| error.kind() == io::ErrorKind::WouldBlock, |_| true)
    }

    /// Connects to its first process, without waiting.
    pub fn connect(&self) -> io::Result<tokio::net::UnixStream> {
        use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(self.socket())?)?;
        tokio::net::UnixStream::from_std(socket.into())
    }
}

#[derive(Debug, Clone)]
pub(super) struct Directory {
    id: String,
    path: PathBuf,
}

impl Directory {
    /// `None` unless `id` is of the form that sandboxes' are.
    pub fn new(workdir: &Path, id: &str) -> Option<Self> {
        let is_id = id
            .strip_prefix(PREFIX)
            .is_some_and(|rest| pattern!(r"^[0-9a-f-]{1,64}$").is_match(rest));
        is_id.then(|| Self { id: id.to_owned(), path: workdir.join(id) })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn workspace(&self) -> PathBuf {
        self.path.join("workspace")
    }

    pub fn home(&self) -> PathBuf {
        self.path.join("home")
    }

    pub fn scratch(&self) -> PathBuf {
        self.path.join("tmp")
    }

    /// Makes what the sandbox sees as /tmp, unless it is there. It blocks.
    pub fn make_scratch(&self) -> io::Result<()> {
        let scratch = self.scratch();
        let owner = fs::metadata(self.workspace())?;
        match fs::create_dir(&scratch) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
            made => made?,
        }
        std::os::unix::fs::chown(&scratch, Some(owner.uid()), Some(owner.gid()))?;
        fs::set_permissions(&scratch, fs::Permissions::from_mode(0o1777))
    }

    pub fn run(&self) -> PathBuf {
        self.path.join("run")
    }

    pub fn gone(&self) -> Error {
        ErrorCode::Gone.error(format!("sandbox '{}' no longer exists", self.id))
    }

    pub fn failure(&self, what: &str, error: &io::Error) -> Error {
        if let Some(shortage) = crate::descriptors::shortage(error) {
            return ErrorCode::NoDescriptors.error(format!("could not {what}, since {shortage}"));
        }
        ErrorCode::NotStarted
            .error(format!(
                "could not {what} in {}: {error}",
                self.path.parent().unwrap_or(&self.path).display()
            ))
            .with_hint("check bubblewrap.workdir")
    }

    /// It blocks. A worker that is root gives the sandbox a user of its own.
    pub fn make(&self) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        let me = rustix::process::geteuid();
        // Whoever owns the folder above could put another directory in this one's place.
        if ![0, me.as_raw()].contains(&fs::metadata(self.path.join(".."))?.uid()) {
            return Err(io::Error::other("it belongs to another user"));
        }
        let drawn = UNUSED_IDS.start + uuid::Uuid::new_v4().as_fields().0 % UNUSED_IDS.len() as u32;
        for folder in [self.workspace(), self.home()] {
            fs::DirBuilder::new().mode(0o755).create(&folder)?;
            if me.is_root() {
                // A root that is itself in a user namespace has fewer ids to give.
                let give = |id| std::os::unix::fs::chown(&folder, Some(id), Some(id));
                give(drawn).or_else(|_| give(NOBODY))?;
            }
        }
        File::create(self.path.join("lock")).map(drop)
    }

    /// Waits until no other worker is starting or removing it. `None` if it does not exist.
    pub async fn lock(&self) -> io::Result<Option<DirectoryLock>> {
        let file = match File::options().append(true).create(true).open(self.path.join("lock")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        if fs::symlink_metadata(&self.path)?.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other("the sandbox was made by a worker of another user"));
        }
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok((file.metadata()?.nlink() > 0).then_some(DirectoryLock(file))),
                Err(fs::TryLockError::WouldBlock) if Instant::now() < deadline => {
                    tokio::time::sleep(POLL).await
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    pub fn open_run(&self) -> io::Result<Run> {
        File::open(self.run()).map(Run)
    }

    /// Makes `run/` empty, and gives its path.
    pub fn clear_run(&self) -> io::Result<PathBuf> {
        let run = self.run();
        if run.exists() {
            fs::remove_dir_all(&run)?;
        }
        fs::create_dir(&run).map(|()| run)
    }

    pub fn record(&self, started: &Started) -> io::Result<()> {
        fs::write(self.run().join("started"), serde_json::to_vec(started)?)
    }

    pub fn started(&self) -> Option<Started> {
        serde_json::from_slice(&fs::read(self.run().join("started")).ok()?).ok()
    }

    /// The first process, if it is the sandbox's. Its number alone may be another's by now.
    fn first_process(&self) -> Option<std::os::fd::OwnedFd> {
        let info: Info = serde_json::from_slice(&fs::read(self.run().join("info")).ok()?).ok()?;
        let process =
            rustix::process::pidfd_open(Pid::from_raw(info.child_pid)?, PidfdFlags::empty())
                .ok()?;
        let namespace = fs::metadata(format!("/proc/{}/ns/pid", info.child_pid)).ok()?;
        (namespace.ino() == info.pid_namespace).then_some(process)
    }

    fn is_running(&self) -> bool {
        self.open_run().is_ok_and(|run| run.is_live())
    }

    /// Ends all its processes, and waits for that. The caller holds the lock.
    pub async fn stop(&self) -> io::Result<()> {
        let stop = async {
            if let Some(process) = self.first_process().filter(|_| self.is_running()) {
                let _ = rustix::process::pidfd_send_signal(&process, Signal::KILL);
                // The first process ends only after all the others.
                let has_ended = || {
                    let mut watched = [PollFd::new(&process, PollFlags::IN)];
                    rustix::event::poll(&mut watched, Some(&Default::default())) == Ok(1)
                };
                while !has_ended() {
                    tokio::time::sleep(POLL).await;
                }
            }
            let groups = self.started().and_then(|started| started.groups);
            while self.is_running()
                || groups.iter().any(|parents| parents.remove(&self.id).is_err())
            {
                tokio::time::sleep(POLL).await;
            }
            Ok(())
        };
        tokio::time::timeout(STOP_TIMEOUT, stop)
            .await
            .unwrap_or_else(|_| Err(io::Error::other("its processes did not end")))
    }

    /// Removes it, and says whether it was there.
    pub async fn remove(&self) -> Result<bool> {
        let remove = async {
            let Some(_turn) = self.lock().await? else { return Ok(false) };
            self.stop().await?;
            // The system's own tools, since the agent may have made a tree too deep to walk by recursion.
            let script = r#"rm -rf -- "$1" 2>/dev/null || { chmod -R u+rwx -- "$1" 2>/dev/null; rm -rf -- "$1" 2>&1 | head -c 500; [ ! -e "$1" ]; }"#;
            let mut command = tokio::process::Command::new(crate::exec::killer::SHELL);
            command
                .args(["-c", script, "ak-sandbox"])
                .arg(&self.path)
                .env_clear()
                .env("PATH", "/usr/bin:/bin");
            let removed = command.stdin(Stdio::null()).output().await?;
            match removed.status.success() {
                true => Ok(true),
                false => {
                    Err(io::Error::other(text::detail(&String::from_utf8_lossy(&removed.stdout))))
                }
            }
        };
        remove.await.map_err(|error: io::Error| {
            ErrorCode::NotRemoved.error(format!("could not remove sandbox '{}': {error}", self.id))
        })
    }
}

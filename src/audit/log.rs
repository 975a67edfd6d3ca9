//! The file that events are appended to, by any number of processes.
//!
//! It is opened for each line, so it may be moved, truncated or removed at any time.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use indexmap::IndexSet;

use crate::error::{ErrorCode, Result};
use crate::sync::lock;

/// A process that was stopped while it held the file's lock is not waited for any longer.
const LOCK_TIMEOUT: Duration = Duration::from_millis(100);
const LOCK_POLL: Duration = Duration::from_micros(200);
const MAX_REMOVED: usize = 10_000;
const MAX_UNWRITTEN_BYTES: usize = 8 * 1024 * 1024;

/// The audit log.
#[derive(Debug)]
pub struct Log {
    /// `None` is standard error.
    path: Option<PathBuf>,
    /// Lines that wait for the file to be writable again.
    unwritten: Mutex<VecDeque<String>>,
    /// The ids of the last sandboxes whose removal it has.
    removed: Mutex<IndexSet<String>>,
    /// Set while another process keeps the file's lock, which is then not waited for again.
    is_lock_stuck: AtomicBool,
}

impl Log {
    /// The log at `target`, which is a file or `stderr`. Nothing is opened yet.
    pub fn new(target: &str) -> Self {
        let absolute = || std::path::absolute(target).unwrap_or_else(|_| target.into());
        let (unwritten, removed, is_lock_stuck) = Default::default();
        Self { path: (target != "stderr").then(absolute), unwritten, removed, is_lock_stuck }
    }

    /// Fails unless the log can be opened, and has every line so far.
    pub fn require(&self) -> Result<()> {
        self.flush(&mut self.unwritten()).map_err(|error| {
            ErrorCode::AuditLog
                .error(format!("sandbox.audit_log cannot be written ({error})"))
                .with_hint("the operator must make its folder, or mend its permissions or its disk")
        })
    }

    /// Appends `line`, or keeps it for later.
    pub(super) fn append(&self, line: String) {
        let mut unwritten = self.unwritten();
        unwritten.push_back(line);
        let Err(error) = self.flush(&mut unwritten) else { return };
        let line = match unwritten.iter().map(String::len).sum() {
            0..=MAX_UNWRITTEN_BYTES => unwritten.back().cloned(),
            _ => unwritten.pop_back(),
        };
        drop(unwritten);
        tracing::error!(target: "ak.sandbox.audit", "Sandbox audit log cannot be written ({error}): {}", line.unwrap_or_default());
    }

    pub(super) fn is_first_removal(&self, id: &str) -> bool {
        let mut removed = lock(&self.removed);
        if removed.len() >= MAX_REMOVED {
            removed.drain(..MAX_REMOVED / 2);
        }
        removed.insert(id.to_owned())
    }

    fn unwritten(&self) -> MutexGuard<'_, VecDeque<String>> {
        lock(&self.unwritten)
    }

    fn flush(&self, lines: &mut VecDeque<String>) -> io::Result<()> {
        let mut file = match &self.path {
            Some(path) => open(File::options().append(true).create(true).mode(0o640), path)?,
            None => io::stderr().as_fd().try_clone_to_owned()?.into(),
        };
        if lines.is_empty() {
            return Ok(());
        }
        let timeout =
            if self.is_lock_stuck.load(Ordering::Relaxed) { Duration::ZERO } else { LOCK_TIMEOUT };
        let is_locked = self.path.is_some() && lock_file(&file, timeout);
        self.is_lock_stuck.store(!is_locked, Ordering::Relaxed);
        let mut start = if is_locked && ends_mid_line(&file) { "\n" } else { "" };
        let mut write = || {
            while let Some(line) = lines.front() {
                // One write, so that it cannot mingle with another process's.
                file.write_all(format!("{}{line}\n", std::mem::take(&mut start)).as_bytes())?;
                lines.pop_front();
            }
            Ok(())
        };
        let written = write();
        if is_locked {
            // A forked child may still have the descriptor.
            let _ = file.unlock();
        }
        written
    }
}

/// Whether a full disk or a crash has left part of a line in `file`, which must not spoil the next.
fn ends_mid_line(mut file: &File) -> bool {
    let mut look = || {
        // By now the log's path may name a newer file, whose lock another process has.
        let same_file = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let (length, mut last) = (file.metadata().ok()?.len(), [0]);
        let at = length.checked_sub(1)?;
        open(File::options().read(true), &same_file).ok()?.read_exact_at(&mut last, at).ok()?;
        // A process that gave up on the lock may be in the middle of its line. An empty write waits for that to end.
        Some(last != *b"\n" && file.write(&[]).is_ok() && file.metadata().ok()?.len() == length)
    };
    look().unwrap_or(false)
}

/// A named pipe that nobody reads is an error, and is not waited for.
fn open(options: &mut std::fs::OpenOptions, path: &PathBuf) -> io::Result<File> {
    options.custom_flags(rustix::fs::OFlags::NONBLOCK.bits() as i32).open(path)
}

/// Appending is not atomic on a network file system, so writers take turns.
fn lock_file(file: &File, timeout: Duration) -> bool {
    let deadline = Instant::now() + timeout;
    loop {
        match file.try_lock() {
            Err(std::fs::TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(LOCK_POLL)
            }
            locked => return locked.is_ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_rotation_the_end_that_counts_is_that_of_the_open_file() {
        for (moved, new, is_cut) in [("whole\n", "par", false), ("par", "whole\n", true)] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("audit.jsonl");
            std::fs::write(&path, moved).unwrap();
            let file = open(File::options().append(true), &path).unwrap();

            std::fs::rename(&path, path.with_extension("1")).unwrap();
            std::fs::write(&path, new).unwrap();

            assert_eq!(ends_mid_line(&file), is_cut);
        }
    }

    #[test]
    fn a_line_that_another_process_is_writing_with_no_lock_is_not_taken_for_a_cut_one() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let appender = || File::options().append(true).open(log.path()).unwrap();
        let (mut theirs, ours) = (appender(), appender());
        let line = "x".repeat(4_000_000) + "\n";

        let writer = std::thread::spawn(move || {
            (0..5).for_each(|_| theirs.write_all(line.as_bytes()).unwrap())
        });

        while !writer.is_finished() {
            assert!(!ends_mid_line(&ours));
        }
    }
}

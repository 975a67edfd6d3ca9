//! Finds and kills a local call's processes, however they have detached.
//!
//! This shares the machine with the application, so unlike the killer in containers it signals
//! only what it has matched. Without `/proc`, the call's process group is all that it reaches.

use std::collections::HashSet;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal};
use tokio::process::Command;

use super::environment::SANDBOX_ENV;
use crate::exec::{Kill, MARKER_ENV, Marker};

/// Less than the supervisor's bound, so that the thread does not outlive the call.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(4);
const PRLIMIT: &str = "/usr/bin/prlimit";
const SETSID: &str = "/usr/bin/setsid";
const PAUSE: Duration = Duration::from_millis(2);

/// A command for `program`, in a session of its own and with the mark that children cannot shed by accident.
///
/// util-linux sets both where it is installed. Setting them ourselves needs a `fork`, whose time grows with
/// the application's memory.
pub(super) fn marked_command(program: &str, marker: &Marker) -> Command {
    static HAS_TOOLS: LazyLock<bool> = LazyLock::new(|| {
        let tried = std::process::Command::new(PRLIMIT)
            .args(["--locks=2147483647:", SETSID, "true"])
            .output();
        tried.is_ok_and(|tried| tried.status.success())
    });
    let mut command = Command::new(if *HAS_TOOLS { PRLIMIT } else { program });
    if *HAS_TOOLS {
        command.args([&format!("--locks={}:", marker.lock_limit()), SETSID, "--", program]);
    } else {
        mark_after_fork(&mut command, marker);
    }
    command
}

#[allow(unsafe_code)]
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn mark_after_fork(command: &mut Command, marker: &Marker) {
    let limit = Some(u64::from(marker.lock_limit()));
    let in_child = move || {
        process::setsid()?;
        // Best effort: under a lower hard limit, the session and the variable still mark it.
        #[cfg(target_os = "linux")]
        let _ = process::setrlimit(
            process::Resource::Locks,
            process::Rlimit { current: limit, ..process::getrlimit(process::Resource::Locks) },
        );
        Ok(())
    };
    // SAFETY: the closure only makes system calls, so it takes no lock and allocates nothing
    // between fork and exec.
    unsafe { command.pre_exec(in_child) };
}

/// Which processes to kill. The descendants of a match always match too.
pub(super) struct Selection {
    variable: Vec<u8>,
    lock_limit: Option<String>,
    /// A child that has not been reaped, so that its id cannot have been given to another.
    leader: Option<Pid>,
}

impl Selection {
    /// Everything that one call started.
    pub(super) fn call(marker: &Marker, leader: Option<u32>) -> Self {
        Self {
            variable: format!("{MARKER_ENV}={}", marker.as_str()).into_bytes(),
            lock_limit: Some(marker.lock_limit().to_string()),
            leader: leader.and_then(|id| Pid::from_raw(id.try_into().ok()?)),
        }
    }

    /// What any call left running in a sandbox.
    pub(super) fn sandbox(id: &str) -> Self {
        Self {
            variable: format!("{SANDBOX_ENV}={id}").into_bytes(),
            lock_limit: None,
            leader: None,
        }
    }

    fn matches(&self, process: &LiveProcess) -> bool {
        let read =
            |file: &str| std::fs::read(format!("/proc/{}/{file}", process.id)).unwrap_or_default();
        let has_limit = |limit: &String| {
            String::from_utf8_lossy(&read("limits"))
                .lines()
                .filter_map(|line| line.strip_prefix("Max file locks"))
                .any(|values| values.split_whitespace().next() == Some(limit))
        };
        self.leader.is_some_and(|leader| leader.as_raw_pid() == process.session)
            || self.lock_limit.as_ref().is_some_and(has_limit)
            || read("environ").split(|byte| *byte == 0).any(|entry| entry == self.variable)
    }

    /// The live processes that match.
    fn find(&self) -> HashSet<i32> {
        let processes = LiveProcess::all();
        let mut found: HashSet<_> =
            processes.iter().filter(|entry| self.matches(entry)).map(|entry| entry.id).collect();
        loop {
            let children = processes.iter().filter(|entry| found.contains(&entry.parent));
            let new: Vec<_> =
                children.map(|entry| entry.id).filter(|id| !found.contains(id)).collect();
            if new.is_empty() {
                return found;
            }
            found.extend(new);
        }
    }

    fn signal(&self, ids: &HashSet<i32>, signal: Signal) {
        // A failure means that the process has ended or is not ours; the next pass tells which.
        if let Some(leader) = self.leader {
            let _ = process::kill_process_group(leader, signal);
        }
        for pid in ids.iter().copied().filter_map(Pid::from_raw) {
            let _ = process::kill_process(pid, signal);
        }
    }

    fn kill(&self) -> Kill {
        let started = Instant::now();
        // Stopped processes cannot fork, and their children stay findable through them.
        let mut stopped = HashSet::new();
        loop {
            self.signal(&stopped, Signal::STOP);
            let found = self.find();
            if found.is_subset(&stopped) || started.elapsed() > SEARCH_TIMEOUT / 2 {
                break;
            }
            stopped = found;
        }
        let mut alive = stopped;
        loop {
            self.signal(&alive, Signal::KILL);
            alive = self.find();
            if alive.is_empty() {
                return Kill::Confirmed;
            } else if started.elapsed() > SEARCH_TIMEOUT {
                return Kill::Unconfirmed(format!("{} processes survived", alive.len()));
            }
            std::thread::sleep(PAUSE);
        }
    }
}

/// Kills the selected processes and waits until they have ended.
pub(super) async fn kill(selection: Selection) -> Kill {
    super::blocking(move || selection.kill())
        .await
        .unwrap_or_else(|error| Kill::Unconfirmed(error.to_string()))
}

/// A live process.
struct LiveProcess {
    id: i32,
    parent: i32,
    session: i32,
}

impl LiveProcess {
    fn all() -> Vec<Self> {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(entry.file_name().to_str()?.parse().ok()?)).collect()
    }

    fn read(id: i32) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{id}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name before the last parenthesis is the process's own choice.
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        // A process whose first thread has ended shows as a zombie while its others run on.
        let has_other_threads = fields.clone().nth(17) != Some("1");
        fields.next().filter(|state| has_other_threads || !matches!(*state, "Z" | "X"))?;
        Some(Self {
            id,
            parent: fields.next()?.parse().ok()?,
            session: fields.nth(1)?.parse().ok()?,
        })
    }
}

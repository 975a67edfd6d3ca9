//! Finds out why a call ended badly: its container has gone, or had no room left.

use std::time::Duration;

use super::{ContainerSandbox, Exec, POLL_INTERVAL, Streams, run_helper};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Exit, KILLED, Output};
use crate::notice::{Code, Notices};
use crate::providers::Sandbox;
use crate::runner::frame::Starved;

/// How long a container that is going down may take to say so.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(3);
const REMOVAL_CHECKS: usize = 10;
const FULL_CHECKS: usize = 4;
/// What shells and engines exit with when a process is killed, or cannot be started or forked.
const CODES_OF_STARVATION: [i32; 5] = [2, 126, 128, KILLED, 254];

impl ContainerSandbox {
    /// Explains how a call ended. A SIGKILL or a broken stream is all that it shows of its
    /// container's removal.
    pub async fn explain_exit(&self, ended: Result<i32>) -> Result<Exit> {
        match ended {
            Ok(KILLED) => {
                if !self.can_start_a_program().await {
                    self.wait_for_removal().await?;
                    self.abandon_if_full().await?;
                }
                let notice = self.memory_mb.map(crate::notice::Notice::out_of_memory);
                Ok(Exit { code: KILLED, notices: Notices::from_iter(notice) })
            }
            Err(error @ Error::Backend(_)) => match self.wait_for_removal().await {
                Err(gone @ Error::Gone(_)) => Err(gone),
                _ => self.abandon_if_full().await.and(Err(error)),
            },
            ended => ended.map(Exit::from),
        }
    }

    /// Fails if the reason why a program did not start is that its container is being removed.
    pub async fn fail_if_gone(&self) -> Result<()> {
        if !self.can_start_a_program().await
            && let gone @ Err(Error::Gone(_)) = self.wait_for_removal().await
        {
            return gone;
        }
        Ok(())
    }

    async fn can_start_a_program(&self) -> bool {
        run_helper(self.container.as_ref(), self.toolbox.no_op(), false).await.is_ok()
    }

    /// Removes a container whose memory is so full that nothing can start in it, not even a killer.
    async fn abandon_if_full(&self) -> Result<()> {
        let Some(limit) = self.memory_mb.filter(|_| self.is_owned()) else { return Ok(()) };
        for _ in 0..FULL_CHECKS {
            let probe = Exec { argv: self.toolbox.no_op(), ..Exec::default() };
            let Ok(mut streams) = self.container.exec(probe).await else { return Ok(()) };
            match Streams::copy(&mut streams.events, &mut Output::capped(0)).await {
                Ok(KILLED) => {}
                // The runtime was killed as it started the process, and only its words say so.
                Err(Error::Backend(cause)) if cause.message.contains("OOM-killed") => {}
                _ => return Ok(()),
            }
        }
        match self.container.abandon().await {
            false => Ok(()),
            true => Err(ErrorCode::Gone.error(format!("background processes, or files in memory, had used up the sandbox's memory limit of {limit} MB (policy.memory_mb), so that nothing could start in it, and it was removed")).with_hint("the next call makes a new one")),
        }
    }

    /// After a call with no runner that may have been starved, kills the background processes that starve it.
    pub async fn kill_background_if_exhausted(&self, ended: &Result<i32>) -> Option<Starved> {
        // With no shell it is Python that fails to fork, which gives 1.
        let is_suspect = |code: &i32| {
            CODES_OF_STARVATION.contains(code)
                || (*code == 1 && !self.settings().shell.is_present())
        };
        if !self.is_owned() || !ended.as_ref().is_ok_and(is_suspect) {
            return None;
        }
        let kill = async {
            let mut streams = self
                .container
                .exec(Exec { argv: self.toolbox.kill_background(), ..Exec::default() })
                .await?;
            Streams::copy(&mut streams.events, &mut Output::capped(0)).await
        };
        let starved = match kill.await.ok()? {
            0 => return None,
            code => match u8::try_from(code).ok().and_then(Starved::from_code) {
                Some(starved) => starved,
                None if self.container.kill_everything().await => Starved::Unknown,
                None => return None,
            },
        };
        // A runner may start now.
        self.pool().forget(self.container.id());
        Some(starved)
    }

    /// Adds to `exit` that background processes were killed, and why.
    pub fn note_starvation(&self, exit: Exit, starved: Option<Starved>) -> Exit {
        let memory = self.memory_mb.map_or("memory".into(), |limit| {
            format!("memory limit of {limit} MB (policy.memory_mb)")
        });
        let limit = match starved {
            None => return exit,
            Some(Starved::Memory) => memory,
            Some(Starved::Processes) => "limit on processes (pids_limit)".into(),
            Some(Starved::Unknown) => format!("limit on processes (pids_limit) or its {memory}"),
        };
        let notice = format!(
            "background processes had used up the sandbox's {limit}, so they were all killed; its files are kept, so start fewer and try again"
        );
        Exit { notices: Code::ProcessesLost.saying(notice).into(), ..exit }
    }

    /// What to add to the reason why a killer could not do its work.
    pub(super) fn memory_as_cause(&self) -> String {
        String::from_iter(self.memory_mb.map(|limit| {
            format!(", perhaps since its processes have used up its memory limit of {limit} MB (policy.memory_mb)")
        }))
    }

    /// Adds the likely cause to the error of a call whose runner was killed.
    pub fn blame_memory(&self, error: Error) -> Error {
        match (error, self.memory_mb) {
            (error @ Error::Backend(_), Some(limit)) => error.with_hint("start fewer and try again").changed(|problem| {
                problem.message += &format!(
                    ", most likely since the sandbox's processes used up its memory limit of {limit} MB (policy.memory_mb)"
                );
            }),
            (error, _) => error,
        }
    }

    /// Waits a little for a container that seems to be going down to be reported so.
    async fn wait_for_removal(&self) -> Result<()> {
        let Some(state) = self.watch(REMOVAL_CHECKS, REMOVAL_TIMEOUT).await else { return Ok(()) };
        state?;
        let no_op = self.toolbox.no_op();
        let has_exited = tokio::time::timeout(REMOVAL_TIMEOUT, self.container.has_exited(&no_op));
        if has_exited.await != Ok(true) {
            return Ok(());
        }
        // The report is worth a wait, since only that says why it ended.
        if let Some(gone @ Err(Error::Gone(_))) = self.watch(usize::MAX, REMOVAL_TIMEOUT).await {
            return gone;
        }
        if self.is_owned() {
            // Otherwise the next call would be told that it still runs.
            self.container.abandon().await;
        }
        Err(ErrorCode::Gone.error(format!("the container of sandbox '{}' has exited", self.id())))
    }

    /// Checks the container until it is gone, within both bounds. Gives the last answer, if one came.
    async fn watch(&self, checks: usize, timeout: Duration) -> Option<Result<()>> {
        let mut state = None;
        let watch = async {
            for _ in 0..checks {
                if matches!(state.insert(self.container.check().await), Err(Error::Gone(_))) {
                    break;
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        let _ = tokio::time::timeout(timeout, watch).await;
        state
    }
}

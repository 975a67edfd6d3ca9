//! Files in a container. They go through a helper, because an engine's own archive calls cannot
//! see a tmpfs, and write as root.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::{Container, run_helper};
use crate::error::Result;
use crate::exec::{Exit, Kill, Output, Process, Stream};
use crate::policy::paths::{FileFault, WorkspacePath};

const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs the helper, and turns its exit code into an error.
pub(super) struct Transfer {
    helper: Box<dyn Process>,
    path: WorkspacePath,
    max_bytes: usize,
    has_exited: bool,
    /// Removes what an upload that was killed has left.
    discard: Option<(Arc<dyn Container>, Vec<String>)>,
}

impl Transfer {
    pub fn new(helper: Box<dyn Process>, path: WorkspacePath, max_bytes: usize) -> Self {
        Self { helper, path, max_bytes, has_exited: false, discard: None }
    }

    pub fn discarding_with(self, container: Arc<dyn Container>, argv: Vec<String>) -> Self {
        Self { discard: Some((container, argv)), ..self }
    }
}

#[async_trait]
impl Process for Transfer {
    async fn run(&mut self, output: &mut Output) -> Result<Exit> {
        let exit = self.helper.run(output).await?;
        self.has_exited = true;
        let fault = match exit.code {
            0 => return Ok(exit),
            64 => FileFault::Missing,
            65 => FileFault::IsADirectory,
            66 => FileFault::NotRegular,
            67 => FileFault::Escapes,
            68 => FileFault::TooLarge(self.max_bytes),
            69 => FileFault::Other(
                "its folder cannot be written, so nothing was changed; make that writable first"
                    .into(),
            ),
            code => FileFault::Other(format!("exit code {code} {}", output.text(Stream::Stderr))),
        };
        Err(fault.at(self.path.as_str()))
    }

    async fn kill(&mut self) -> Kill {
        if self.has_exited {
            return Kill::Confirmed;
        }
        let kill = self.helper.kill().await;
        if let Some((container, argv)) = self.discard.take() {
            let _ =
                tokio::time::timeout(DISCARD_TIMEOUT, run_helper(container.as_ref(), argv, false))
                    .await;
        }
        kill
    }
}

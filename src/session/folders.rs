//! Moves a folder into or out of the workspace, as a tar archive that the worker does not open.

use bytes::Bytes;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::Session;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Limit, Output, Stream};
use crate::guest::GuestProgram;
use crate::policy::paths::FileFault;
use crate::providers::Task;
use crate::text;

const DISCARD_SECONDS: f64 = 5.0;

impl Session {
    /// Adds `archive` to the folder at `path`, or with none gives that folder's own, less the names in `exclude`.
    pub(super) async fn transfer_folder(
        &self,
        path: &str,
        archive: Option<&Bytes>,
        exclude: &[String],
        limit: &Limit,
    ) -> Result<Vec<u8>> {
        let max_bytes = self.shared.settings.max_file_bytes;
        let too_large = FileFault::TooLarge(max_bytes).at(path);
        if archive.is_some_and(|archive| archive.len() > max_bytes) {
            return Err(too_large);
        }
        let folder = match self.locate(path) {
            Err(Error::IsADirectory(_)) => ".".to_owned(),
            located => located?.as_str().to_owned(),
        };
        let staging = format!(".ak-upload-{}", uuid::Uuid::new_v4().simple());
        let task = |action: &str, archive: &[u8]| {
            let request =
                json!({"action": action, "folder": folder, "exclude": exclude, "staging": staging});
            let input = [format!("{request}\n").as_bytes(), archive].concat().into();
            Task::Helper { program: GuestProgram("folders"), input, loopback: None }
        };
        let transfer = match archive {
            Some(archive) => task("upload", archive),
            None => task("download", &[]),
        };
        let mut output = Output::whole(max_bytes, too_large);
        let ended = self.run(transfer, &mut output, limit).await.map(|exit| exit.code);
        // A program that was killed has left what had arrived.
        if archive.is_some() && !matches!(ended, Ok(0..128) | Err(Error::Gone(_))) {
            let limit = Limit::new(DISCARD_SECONDS, CancellationToken::new());
            drop(self.execute(task("discard", &[]), &limit).await);
        }
        // `folders.py` has the same codes.
        let code = ended?;
        let said = output.text(Stream::Stderr);
        let said = text::detail(said.trim_end().lines().last().unwrap_or_default());
        Err(match code {
            0 => return Ok(output.into_file()),
            64 => ErrorCode::FileNotFound
                .error(format!("no folder at '{}' in the workspace", text::name(path))),
            67 => ErrorCode::OutsideWorkspace.error(format!("{said}, so nothing was transferred")),
            _ => FileFault::Other(said).at(path),
        })
    }
}

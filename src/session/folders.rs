//! Moves a folder into or out of the workspace, as a tar archive that the worker does not open.

use bytes::Bytes;
use serde_json::json;

use super::Session;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Limit, Output, Stream};
use crate::guest::GuestProgram;
use crate::policy::paths::FileFault;
use crate::providers::Task;
use crate::text;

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
        let request = format!(
            "{}\n",
            json!({"folder": folder, "exclude": exclude, "is_download": archive.is_none()})
        );
        let input =
            [request.as_bytes(), archive.map_or(&[][..], |archive| archive)].concat().into();
        let mut output = Output::whole(max_bytes, too_large);
        let task = Task::Helper { program: GuestProgram("folders"), input, loopback: None };
        // `folders.py` has the same codes.
        let code = self.run(task, &mut output, limit).await?.code;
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

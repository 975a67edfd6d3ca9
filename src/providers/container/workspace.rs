//! Takes a sandbox's files out of it and puts them into another, as archives that wait on the worker's disk.
//!
//! The worker never opens an archive. It is unpacked inside the new container, as that container's user.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::fs::File;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};

use super::{Container, Event, Exec, Streams, Toolbox, feeding, run_helper};
use crate::config::Settings;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::killer::shell_script;
use crate::exec::{Output, Stream};
use crate::providers::Tree;
use crate::text;

const MAX_ARCHIVE_BYTES: u64 = 8 * 1024 * 1024 * 1024;
/// What an archive leaves free of the worker's disk, or a tenth of a smaller one, since others need it too.
const RESERVE_BYTES: u64 = 256 * 1024 * 1024;
const BUFFER_BYTES: usize = 1024 * 1024;
const TIMEOUT: Duration = Duration::from_secs(300);

async fn in_time(work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::time::timeout(TIMEOUT, work).await.unwrap_or_else(|_| {
        Err(ErrorCode::Transfer.error(format!("it took over {} s", TIMEOUT.as_secs())))
    })
}

/// Carries the files of `old` over to `new`.
pub(super) async fn copy(
    old: &dyn Container,
    new: &dyn Container,
    settings: &Settings,
) -> Result<()> {
    let carry = async |tree| {
        let mut archive = File::from_std(tempfile::tempfile().map_err(on_disk)?);
        pack(old, settings, tree, &mut archive).await?;
        unpack(new, settings, tree, archive).await
    };
    in_time(async {
        carry(Tree::Workspace).await?;
        // Installing a project again makes these, so they are no reason to stay under a looser policy.
        if !settings.package_registries.is_empty() {
            drop(carry(Tree::Tools).await);
        }
        Ok(())
    })
    .await
}

/// Minimal images have no tar.
async fn archiver(container: &dyn Container, settings: &Settings) -> Toolbox {
    if settings.shell.is_present()
        && run_helper(container, shell_script("command -v tar", [""; 0]), false).await.is_ok()
    {
        Toolbox::Shell
    } else {
        Toolbox::Python(settings.isolated_python())
    }
}

fn on_disk(error: std::io::Error) -> Error {
    ErrorCode::Archive.error(format!("the worker's disk failed: {error}"))
}

fn check(code: i32, said: &mut Output) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(ErrorCode::Transfer
            .error(text::detail(&format!("exit code {code} {}", said.text(Stream::Stderr))))),
    }
}

fn require_room(archive: &File) -> Result<()> {
    let disk = rustix::fs::fstatvfs(archive).map_err(|error| on_disk(error.into()))?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
    match bytes(disk.f_bavail) < RESERVE_BYTES.min(bytes(disk.f_blocks) / 10) {
        true => Err(ErrorCode::Archive.error("the worker's disk is nearly full")),
        false => Ok(()),
    }
}

/// Writes `tree` into `archive`.
pub(super) async fn pack(
    container: &dyn Container,
    settings: &Settings,
    tree: Tree,
    archive: &mut File,
) -> Result<()> {
    in_time(async {
        let toolbox = archiver(container, settings).await;
        match read_out(container, toolbox.pack(tree, false), false, archive).await {
            // Root has another home folder.
            Err(Error::Backend(_)) if tree == Tree::Workspace => {
                read_out(container, toolbox.pack(tree, true), true, archive).await
            }
            packed => packed,
        }
    })
    .await
}

async fn read_out(
    container: &dyn Container,
    argv: Vec<String>,
    as_root: bool,
    archive: &mut File,
) -> Result<()> {
    archive.set_len(0).await.and(archive.rewind().await).map_err(on_disk)?;
    let mut streams = container.exec(Exec { argv, as_root, ..Exec::default() }).await?;
    let mut archive = tokio::io::BufWriter::with_capacity(BUFFER_BYTES, archive);
    let mut said = Output::capped(400);
    let (mut size, mut next_look) = (0, 0);
    while let Some(event) = streams.events.next().await.transpose()? {
        match event {
            Event::Output(Stream::Stdout, bytes) => {
                size += bytes.len() as u64;
                if size > MAX_ARCHIVE_BYTES {
                    return Err(ErrorCode::Archive.error("it is over 8 GiB"));
                } else if size > next_look {
                    require_room(archive.get_ref())?;
                    next_look = size + BUFFER_BYTES as u64;
                }
                archive.write_all(&bytes).await.map_err(on_disk)?;
            }
            Event::Output(stream, bytes) => said.write(stream, &bytes)?,
            Event::Closed => {}
            Event::Exit(code) => {
                archive.flush().await.map_err(on_disk)?;
                return check(code, &mut said);
            }
        }
    }
    Err(ErrorCode::ConnectionLost.error("the sandbox's stream ended with no exit code"))
}

/// Puts what `archive` has in the place of `tree`.
pub(super) async fn unpack(
    container: &dyn Container,
    settings: &Settings,
    tree: Tree,
    mut archive: File,
) -> Result<()> {
    in_time(async {
        let size = archive.metadata().await.map_err(on_disk)?.len();
        archive.rewind().await.map_err(on_disk)?;
        let archiver = archiver(container, settings).await;
        let exec = Exec { argv: archiver.unpack(tree, size), stdin: true, ..Exec::default() };
        let Streams { mut events, mut stdin } = feeding::exec(container, &archiver, exec).await?;
        let mut said = Output::capped(400);
        let feed = async {
            let mut archive = tokio::io::BufReader::with_capacity(BUFFER_BYTES, archive);
            // A program that stops reading says why with its exit code.
            let _ = tokio::io::copy_buf(&mut archive, &mut stdin).await;
            std::future::pending().await
        };
        let code = tokio::select! {
            code = Streams::copy(&mut events, &mut said) => code?,
            never = feed => never,
        };
        check(code, &mut said)?;
        // Even an empty file takes memory, which a folder's size does not count.
        run_helper(container, Toolbox::for_settings(settings).has_room(), false).await.map_err(
            |error| ErrorCode::Transfer.error(format!("it leaves no memory for programs: {error}")),
        )
    })
    .await
}

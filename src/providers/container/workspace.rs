//! Carries a workspace from one container to another, as an archive that waits on the worker's disk.
//!
//! The worker never opens the archive. It is unpacked inside the new container, as that container's user.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::fs::File;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};

use super::{Container, Event, Exec, Streams, Toolbox, run_helper};
use crate::config::Settings;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::killer::shell_script;
use crate::exec::{Output, Stream};
use crate::text;

const MAX_ARCHIVE_BYTES: u64 = 8 * 1024 * 1024 * 1024;
const TIMEOUT: Duration = Duration::from_secs(300);

pub(super) async fn copy(
    old: &dyn Container,
    new: &dyn Container,
    settings: &Settings,
) -> Result<()> {
    let copy = async {
        let toolbox = &archiver(old, settings).await;
        let archive = match pack(old, toolbox, false).await {
            Err(Error::Backend(_)) => pack(old, toolbox, true).await,
            packed => packed,
        };
        unpack(new, &archiver(new, settings).await, archive?).await?;
        // Even an empty file takes memory, which a folder's size does not count.
        run_helper(new, Toolbox::for_settings(settings).has_room(), false).await.map_err(|error| {
            ErrorCode::Transfer.error(format!("it leaves no memory for programs: {error}"))
        })
    };
    tokio::time::timeout(TIMEOUT, copy).await.unwrap_or_else(|_| {
        Err(ErrorCode::Transfer.error(format!("it took over {} s", TIMEOUT.as_secs())))
    })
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
    ErrorCode::Replacing.error(format!("the worker's temporary directory failed: {error}"))
}

fn check(code: i32, said: &mut Output) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(ErrorCode::Transfer
            .error(text::detail(&format!("exit code {code} {}", said.text(Stream::Stderr))))),
    }
}

/// With `by_force`, it runs as root and first makes every file readable.
async fn pack(container: &dyn Container, toolbox: &Toolbox, by_force: bool) -> Result<File> {
    let mut archive = File::from_std(tempfile::tempfile().map_err(on_disk)?);
    let mut streams = container
        .exec(Exec { argv: toolbox.pack(by_force), as_root: by_force, ..Exec::default() })
        .await?;
    let mut said = Output::capped(400);
    let mut size = 0;
    while let Some(event) = streams.events.next().await.transpose()? {
        match event {
            Event::Output(Stream::Stdout, bytes) => {
                size += bytes.len() as u64;
                if size > MAX_ARCHIVE_BYTES {
                    return Err(ErrorCode::Replacing.error("it is over 8 GiB"));
                }
                archive.write_all(&bytes).await.map_err(on_disk)?;
            }
            Event::Output(stream, bytes) => said.write(stream, &bytes)?,
            Event::Closed => {}
            Event::Exit(code) => return check(code, &mut said).map(|()| archive),
        }
    }
    Err(ErrorCode::ConnectionLost.error("the sandbox's stream ended with no exit code"))
}

async fn unpack(container: &dyn Container, toolbox: &Toolbox, mut archive: File) -> Result<()> {
    archive.flush().await.map_err(on_disk)?;
    let size = archive.stream_position().await.map_err(on_disk)?;
    archive.rewind().await.map_err(on_disk)?;
    let Streams { mut events, mut stdin } =
        container.exec(Exec { argv: toolbox.unpack(size), stdin: true, ..Exec::default() }).await?;
    let mut said = Output::capped(400);
    let feed = async {
        // A program that stops reading says why with its exit code.
        let _ = tokio::io::copy_buf(
            &mut tokio::io::BufReader::with_capacity(256 * 1024, archive),
            &mut stdin,
        )
        .await;
        std::future::pending().await
    };
    let code = tokio::select! {
        code = Streams::copy(&mut events, &mut said) => code?,
        never = feed => never,
    };
    check(code, &mut said)
}

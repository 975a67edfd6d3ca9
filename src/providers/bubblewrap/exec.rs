//! Starts programs in a live sandbox, by way of its first process.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::pipe::{Receiver, Sender};

use super::Config;
use super::directory::{Directory, Run};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{MAX_ARGUMENT_BYTES, Marker, Stream};
use crate::guest::GuestProgram;
use crate::providers::container::{Container, Event, Exec, Streams};
use crate::runner::{LINK, RUNNER};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

/// The first byte of a request, as `bubblewrap_init.py` reads it.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Request {
    /// The sandbox lives for as long as this connection does.
    Attach = b'A',
    KillEverything = b'K',
    /// It is answered by the end of the connection, and of every process.
    Quit = b'Q',
    Exec = b'E',
    Runner = b'R',
}

/// Sends a request that has no more to it, and waits for its echo.
pub(super) async fn ask(connection: &mut UnixStream, request: Request) -> io::Result<()> {
    let exchange = async {
        connection.write_u8(request as u8).await?;
        connection.read_u8().await.map(drop)
    };
    tokio::time::timeout(ANSWER_TIMEOUT, exchange).await?
}

/// A sandbox, as its processes were started one time.
pub(super) struct Jail {
    pub directory: Directory,
    pub run: Run,
    pub config: Arc<Config>,
}

impl Jail {
    async fn start(
        &self,
        request: Request,
        marker: Option<&Marker>,
        argv: &[String],
        has_input: bool,
    ) -> io::Result<Streams> {
        let mut connection = self.run.connect()?;
        let ((input, stdin), (stdout, output), (stderr, errors)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        let theirs = [input.as_fd(), output.as_fd(), errors.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&theirs));
        // A new connection has room for a byte.
        rustix::net::sendmsg(
            &connection,
            &[IoSlice::new(&[request as u8])],
            &mut rights,
            SendFlags::NOSIGNAL,
        )?;
        let fields =
            [&[marker.map_or(0, Marker::lock_limit).to_string()], argv].concat().join("\0");
        // If it could not be started, its exit code says so.
        let _ = connection
            .write_all(&[&(fields.len() as u32).to_be_bytes(), fields.as_bytes()].concat())
            .await;
        let read = |stream, pipe: io::PipeReader| {
            Receiver::from_owned_fd(pipe.into()).map(|pipe| Streams::read(stream, pipe))
        };
        let output = stream::select(read(Stream::Stdout, stdout)?, read(Stream::Stderr, stderr)?);
        let exit = stream::once(async move {
            let code = connection.read_i32().await;
            code.map(Event::Exit)
                .map_err(|_| ErrorCode::ConnectionLost.error("the sandbox's processes were ended"))
        });
        Ok(Streams {
            events: output.chain(exit).fuse().boxed(),
            stdin: match has_input {
                true => Box::pin(Sender::from_owned_fd(OwnedFd::from(stdin))?),
                false => Box::pin(tokio::io::sink()),
            },
        })
    }

    fn unreachable(&self, error: io::Error) -> Error {
        match self.directory.workspace().exists() {
            true => {
                ErrorCode::BackendFailed.error(crate::descriptors::shortage(&error).unwrap_or_else(
                    || format!("could not start a program in the sandbox ({error}); try again"),
                ))
            }
            false => self.directory.gone(),
        }
    }
}

#[async_trait]
impl Container for Jail {
    fn id(&self) -> &str {
        self.directory.id()
    }

    fn class_name(&self) -> &'static str {
        "BubblewrapSandbox"
    }

    fn max_argument_bytes(&self) -> usize {
        MAX_ARGUMENT_BYTES
    }

    async fn exec(&self, exec: Exec) -> Result<Streams> {
        self.start(Request::Exec, None, &exec.argv, exec.stdin)
            .await
            .map_err(|error| self.unreachable(error))
    }

    async fn fork_python(&self, arguments: &[String], marker: &Marker) -> Option<Result<Streams>> {
        let started = self.start(Request::Runner, Some(marker), arguments, true).await;
        Some(started.map_err(|error| self.unreachable(error)))
    }

    fn bytecode(&self, program: GuestProgram) -> bytes::Bytes {
        match program {
            RUNNER => self.config.python.runner.clone(),
            LINK => self.config.python.link.clone(),
            _ => bytes::Bytes::new(),
        }
    }

    async fn check(&self) -> Result<()> {
        match (self.directory.workspace().exists(), self.run.is_live()) {
            (false, _) => Err(self.directory.gone()),
            (_, false) => Err(ErrorCode::ConnectionLost
                .error("the sandbox's processes were ended")
                .with_hint("the next call starts it again")),
            _ => Ok(()),
        }
    }

    async fn kill_everything(&self) -> bool {
        async { ask(&mut self.run.connect()?, Request::KillEverything).await }.await.is_ok()
    }
}

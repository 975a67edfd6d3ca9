//! One program of a local sandbox, as a child of this process.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::environment::Environment;
use super::kill::{self, Selection};
use super::watchdog::{Watchdog, Watched};
use crate::error::{ErrorCode, Result};
use crate::exec::{
    Exit, Kill, MARKER_ENV, MAX_CONNECTIONS, Marker, Output, Process, Program, Stream,
};
use crate::providers::idle::InUse;
use crate::text;

/// How long output may trail the exit before it is taken for a background process's.
const DRAIN_GRACE: Duration = Duration::from_millis(100);
/// The most that a pipe can hold, so the most that a finished program can have left unread.
const PIPE_CAPACITY: usize = 1024 * 1024;
const CHUNK_BYTES: usize = 64 * 1024;

pub(super) struct LocalProcess {
    environment: Environment,
    program: Program,
    marker: Marker,
    child: Option<Child>,
    /// Both last until the call, and any kill, has ended.
    _guards: (Watched, InUse),
}

impl LocalProcess {
    pub(super) fn new(environment: Environment, program: Program, watchdog: Arc<Watchdog>) -> Self {
        let marker = Marker::fresh();
        let _guards = (watchdog.watch(&marker), InUse::new(environment.directory()));
        Self { environment, program, marker, child: None, _guards }
    }

    fn spawn(&self, program: &Program) -> io::Result<Child> {
        let (name, arguments) = program.argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = kill::marked_command(name, &self.marker);
        self.environment.apply(&mut command, program);
        for (name, value) in &program.env {
            if value.is_empty() {
                command.env_remove(name)
            } else {
                command.env(name, value)
            };
        }
        command
            .args(arguments)
            .env(MARKER_ENV, self.marker.as_str())
            .stdin(if program.stdin.is_empty() { Stdio::null() } else { Stdio::piped() })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command.spawn()
    }

    async fn run_program(&mut self, program: Program, output: &mut Output) -> Result<i32> {
        let child = match self.spawn(&program) {
            Ok(child) => self.child.insert(child),
            Err(error) => {
                let name = text::name(program.argv.first().map_or("", String::as_str));
                let message = format!("could not start {name}: {error}");
                // A missing or forbidden program is a result, with the code that a shell gives it.
                let code = match error.kind() {
                    io::ErrorKind::NotFound => 127,
                    io::ErrorKind::PermissionDenied => 126,
                    _ => return Err(ErrorCode::BackendFailed.error(message)),
                };
                return output.write(Stream::Stderr, message.as_bytes()).map(|()| code);
            }
        };
        if let Some(mut stdin) = child.stdin.take() {
            tokio::spawn(async move { stdin.write_all(&program.stdin).await });
        }
        let mut pipes = Pipes::of(child);
        let status = loop {
            tokio::select! {
                status = child.wait() => break status,
                Some(copied) = pipes.copy_chunk(output) => drop(copied?),
            }
        };
        let status = status.map_err(|error| {
            ErrorCode::ConnectionLost.error(format!("lost the process: {error}"))
        })?;
        pipes.drain(output).await?;
        Ok(status.code().unwrap_or_else(|| -status.signal().unwrap_or(1)))
    }
}

#[async_trait]
impl Process for LocalProcess {
    async fn run(&mut self, output: &mut Output) -> Result<Exit> {
        // The agent may have removed it.
        tokio::fs::create_dir_all(self.environment.directory()).await.map_err(|error| {
            ErrorCode::BackendFailed.error(format!("could not open the workspace: {error}"))
        })?;
        if let Some(repair) = self.environment.repair() {
            let mut log = Output::capped(CHUNK_BYTES);
            if self.run_program(repair, &mut log).await? != 0 {
                return Err(ErrorCode::NotStarted.error(format!(
                    "could not make the sandbox's virtual environment: {}",
                    text::detail(&log.text(Stream::Stderr))
                )));
            }
        }
        let mut program = std::mem::take(&mut self.program);
        let _listening = listen(&mut program).await.map_err(|error| {
            ErrorCode::BackendFailed.error(format!("could not listen on the loopback: {error}"))
        })?;
        self.run_program(program, output).await.map(Exit::from)
    }

    async fn kill(&mut self) -> Kill {
        let Some(child) = &mut self.child else { return Kill::Confirmed };
        let kill = kill::kill(Selection::call(&self.marker, child.id())).await;
        match child.wait().await {
            Ok(_) => kill,
            Err(error) => Kill::Unconfirmed(error.to_string()),
        }
    }
}

/// Serves the program's loopback service, if it has one, until the handle is dropped.
async fn listen(program: &mut Program) -> io::Result<Option<AbortOnDropHandle<()>>> {
    let Some(service) = program.loopback.take() else { return Ok(None) };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    service.announce(program, listener.local_addr()?.port());
    let connections =
        futures_util::stream::poll_fn(move |context| listener.poll_accept(context).map(Result::ok));
    let serve = connections.for_each_concurrent(MAX_CONNECTIONS, move |(connection, _)| {
        let _ = connection.set_nodelay(true);
        futures_util::FutureExt::map(Arc::clone(&service).serve(Box::new(connection)), drop)
    });
    Ok(Some(AbortOnDropHandle::new(tokio::spawn(serve))))
}

/// A child's two output pipes, each `None` once it has ended.
struct Pipes {
    stdout: Pipe,
    stderr: Pipe,
}

struct Pipe {
    reader: Option<Box<dyn AsyncRead + Send + Unpin>>,
    buffer: Vec<u8>,
}

impl Pipe {
    fn new(reader: Option<impl AsyncRead + Send + Unpin + 'static>) -> Self {
        let reader = reader.map(|reader| Box::new(reader) as _);
        Self { reader, buffer: Vec::with_capacity(CHUNK_BYTES) }
    }

    /// The next chunk, or `None` at the end.
    async fn read(&mut self) -> Option<&[u8]> {
        self.buffer.clear();
        if let Ok(1..) = self.reader.as_mut()?.read_buf(&mut self.buffer).await {
            return Some(&self.buffer);
        }
        self.reader = None;
        None
    }
}

impl Pipes {
    fn of(child: &mut Child) -> Self {
        Self { stdout: Pipe::new(child.stdout.take()), stderr: Pipe::new(child.stderr.take()) }
    }

    /// Copies the next chunk of either pipe and gives its size, or `None` once both have ended.
    async fn copy_chunk(&mut self, output: &mut Output) -> Option<Result<usize>> {
        let (stream, chunk) = tokio::select! {
            Some(chunk) = self.stdout.read() => (Stream::Stdout, chunk),
            Some(chunk) = self.stderr.read() => (Stream::Stderr, chunk),
            else => return None,
        };
        Some(output.write(stream, chunk).map(|()| chunk.len()))
    }

    /// Reads what the finished program left, then keeps the pipes open for its background
    /// processes, which a closed pipe would kill.
    async fn drain(mut self, output: &mut Output) -> Result<()> {
        let deadline = Instant::now() + DRAIN_GRACE;
        let mut drained = 0;
        while drained <= 2 * PIPE_CAPACITY || Instant::now() < deadline {
            match tokio::time::timeout_at(deadline, self.copy_chunk(output)).await {
                Ok(Some(copied)) => drained += copied?,
                Ok(None) => return Ok(()),
                Err(_) => break,
            }
        }
        tokio::spawn(async move {
            let mut discarded = Output::capped(0);
            while self.copy_chunk(&mut discarded).await.is_some() {}
        });
        Ok(())
    }
}

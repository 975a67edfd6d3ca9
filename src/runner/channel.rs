//! One long-lived exec stream, with a runner at its other end.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::frame::{Decoder, Interpreter, Loss, Request, Response, Starved};
use crate::config::Settings;
use crate::descriptors::ChannelCount;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Event, KILLED, MAX_CONNECTIONS, Marker, Stream, Streams};
use crate::guest::GuestProgram;
use crate::text;

/// The runner.
pub const RUNNER: GuestProgram = GuestProgram("runner");
const START_TIMEOUT: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(3);
/// A channel that has been quiet for longer is pinged before it is used, as connection pools do.
const TRUSTED_QUIET: Duration = Duration::from_secs(1);
/// How much longer than we do the runner waits, so that it acts only if we are gone.
pub(super) const RUNNER_MARGIN_SECONDS: u64 = 10;
const QUEUED_FRAMES: usize = 4;

/// The state of a channel between calls.
pub(super) enum Health {
    Alive,
    /// The stream has ended, and the runner with it.
    Closed,
    /// The runner is stopped or confused, and will not end by itself.
    Stuck,
}

/// Where the runner finds things in its sandbox.
pub struct Paths<'a> {
    /// The directory that commands run in.
    pub workspace: &'a str,
    /// The home directory, where the user's own is not writable.
    pub scratch: &'a str,
    /// The file that records the start and the end of each call.
    pub stamp: &'a str,
    /// The interpreter's socket, the file of its id and exit code, and the file in `~` that says that there has been one.
    pub interpreter: [&'a str; 3],
}

/// A program that speaks the runner's frames.
#[derive(Clone)]
pub struct Resident {
    program: GuestProgram,
    source: String,
    /// Python's magic number and the marshalled code, or nothing.
    bytecode: Bytes,
    arguments: Vec<String>,
}

impl Resident {
    pub(super) fn new(program: GuestProgram, arguments: impl IntoIterator<Item = String>) -> Self {
        Self {
            program,
            source: program.source(),
            bytecode: Bytes::new(),
            arguments: arguments.into_iter().collect(),
        }
    }

    /// The same program, which starts sooner in the Python that made `bytecode` of it.
    /// The source goes too, since a worker with another Python may have started the sandbox.
    pub fn compiled(self, bytecode: Bytes) -> Self {
        Self { bytecode, ..self }
    }

    /// Which it is.
    pub fn program(&self) -> GuestProgram {
        self.program
    }

    /// What follows `python -c` to start it.
    pub fn arguments(&self) -> Vec<String> {
        // The program comes on stdin, so that `pkill -f` finds nothing to match.
        let split = self.bytecode.len();
        let length = self.bytecode.len() + self.source.len();
        let mut loader = format!(
            "import posix as os\nb=b''\nwhile len(b)<{length}:b+=os.read(0,{length}-len(b))or os._exit(1)\n"
        );
        if split > 0 {
            loader += &format!(
                "import marshal,_frozen_importlib_external as i\nb=marshal.loads(b[4:])if b[:4]==i.MAGIC_NUMBER else b[{split}:]\n"
            );
        }
        std::iter::once(loader + "exec(b)").chain(self.arguments.iter().cloned()).collect()
    }

    /// The runner.
    pub fn runner(settings: &Settings, paths: &Paths<'_>) -> Self {
        let idle_seconds =
            (settings.runner_idle_timeout.ceil() as u64).saturating_add(RUNNER_MARGIN_SECONDS);
        let numbers = [idle_seconds, MAX_CONNECTIONS as u64].map(|number| number.to_string());
        let own = [paths.workspace, paths.scratch, paths.stamp].map(String::from);
        Self::new(RUNNER, numbers.into_iter().chain(own).chain(paths.interpreter.map(String::from)))
    }
}

/// Why a runner did not start.
#[derive(Debug, Clone)]
pub struct NotStarted {
    /// What happened.
    pub cause: String,
    /// Whether its stream ended in silence, as when a connection is lost, so that another try may work.
    pub may_pass: bool,
}

/// Our end of a runner's stream.
pub struct Channel {
    /// The mark of the runner's own processes.
    pub marker: Marker,
    /// Set if the runner killed background processes during the last command.
    pub starved: Option<Starved>,
    /// What else the runner has told of, since this was last emptied.
    pub losses: Vec<Loss>,
    /// Set if the last command found no interpreter to run it, or was the end of one.
    pub interpreter: Option<Interpreter>,
    /// Whether the runner ended by being killed, as it is when memory runs out.
    pub was_killed: bool,
    /// The id of the latest command.
    pub(super) command: u32,
    pub(super) opened: Instant,
    /// Whole frames go through a task of their own, so that no deadline can cut one in two.
    pub(super) requests: mpsc::Sender<Bytes>,
    events: BoxStream<'static, Result<Event>>,
    decoder: Decoder,
    has_ended: bool,
    has_failed: bool,
    /// Whether anything came on its standard error, as it does when the image cannot run it.
    has_complained: bool,
    last_heard: Instant,
    _writer: AbortOnDropHandle<()>,
    _count: ChannelCount,
}

impl Channel {
    /// Waits for `resident`, which was started on `streams`, or says why it did not start.
    pub async fn open(
        resident: &Resident,
        streams: Streams,
        marker: Marker,
    ) -> Result<Self, NotStarted> {
        let program = Bytes::from([&resident.bytecode, resident.source.as_bytes()].concat());
        let mut stdin = BufWriter::new(streams.stdin);
        let (requests, mut queued) = mpsc::channel::<Bytes>(QUEUED_FRAMES);
        let writer = tokio::spawn(async move {
            let mut next = Some(program);
            while let Some(bytes) = next {
                // Small frames that wait together go in one write, since an engine's cost is by the write.
                if stdin.write_all(&bytes).await.is_err()
                    || (queued.is_empty() && stdin.flush().await.is_err())
                {
                    return;
                }
                next = queued.recv().await;
            }
        });
        let mut channel = Self {
            marker,
            starved: None,
            losses: Vec::new(),
            interpreter: None,
            was_killed: false,
            command: 0,
            opened: Instant::now(),
            requests,
            events: streams.events,
            decoder: Decoder::default(),
            has_ended: false,
            has_failed: false,
            has_complained: false,
            last_heard: Instant::now(),
            _writer: AbortOnDropHandle::new(writer),
            _count: ChannelCount::default(),
        };
        match tokio::time::timeout(START_TIMEOUT, channel.next()).await {
            Ok(Ok(Response::Hello)) => Ok(channel),
            Ok(Err(error)) => Err(NotStarted {
                cause: error.to_string(),
                may_pass: channel.has_ended && !channel.has_complained,
            }),
            _ => Err(NotStarted {
                cause: format!("no handshake within {} s", START_TIMEOUT.as_secs()),
                may_pass: false,
            }),
        }
    }

    /// Queues `request`. If the stream has broken, the next read says so.
    pub(super) async fn send(requests: &mpsc::Sender<Bytes>, request: Request<'_>) {
        let _ = requests.send(request.encode()).await;
    }

    /// The runner's next response. It may be dropped at any await without losing one.
    pub(super) async fn next(&mut self) -> Result<Response> {
        let mut complaint = String::new();
        loop {
            match self.decoder.next_response()? {
                Some(Response::Died) => return Err(self.killed()),
                Some(report) => {
                    self.last_heard = Instant::now();
                    return Ok(report);
                }
                None => {}
            }
            match self.events.next().await {
                Some(Ok(Event::Output(Stream::Stdout, bytes))) => self.decoder.feed(&bytes),
                Some(Ok(Event::Output(Stream::Stderr, bytes))) => {
                    self.has_complained = true;
                    complaint = text::detail(&String::from_utf8_lossy(&bytes))
                }
                ending => {
                    self.has_ended = true;
                    if let Some(Event::Exit(KILLED)) = ending.transpose()? {
                        return Err(self.killed());
                    }
                    return Err(ErrorCode::ConnectionLost
                        .error(format!("the sandbox's runner ended {complaint}").trim_end()));
                }
            }
        }
    }

    fn killed(&mut self) -> Error {
        self.was_killed = true;
        ErrorCode::ConnectionLost.error("the sandbox's runner was killed")
    }

    /// Whether it has been heard from within `quiet`, and has not failed since.
    pub(super) fn seems_alive(&mut self, quiet: Duration) -> bool {
        // Between calls the runner has nothing to say, so anything there to read means that it has failed.
        self.has_failed = self.has_failed || self.next().now_or_never().is_some();
        !self.has_failed && self.last_heard.elapsed() < quiet
    }

    pub(super) async fn health(&mut self) -> Health {
        let is_alive =
            self.seems_alive(TRUSTED_QUIET) || (!self.has_failed && self.answers_ping().await);
        match (is_alive, self.has_ended) {
            (true, _) => Health::Alive,
            (false, true) => Health::Closed,
            (false, false) => Health::Stuck,
        }
    }

    async fn answers_ping(&mut self) -> bool {
        let ping = async {
            Self::send(&self.requests, Request::Ping).await;
            self.next().await
        };
        matches!(tokio::time::timeout(PING_TIMEOUT, ping).await, Ok(Ok(Response::Pong)))
    }
}

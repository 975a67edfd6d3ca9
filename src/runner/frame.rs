//! The one wire format of the programs that stay in a sandbox. `ak_guest/frames.py` is the other end.
//!
//! A frame is a byte for its kind, the id of the command or the connection that it belongs to, a length, and that many
//! bytes. Numbers are big-endian. A command's output comes in frames as it is written.
//!
//! A connection on the sandbox's loopback is a stream with a number. Each side may send [`WINDOW_BYTES`]
//! of it ahead of the other's acknowledgements, and may finish sending while it still receives. `tunnel.rs` sends more on one.
//!
//! The runner is part of the sandbox, so what it sends is bounded and checked here.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::error::{Error, ErrorCode, Result};
use crate::exec::Stream;
use crate::notice::{Code, Notice};

/// The most data in one frame, in either direction.
pub const MAX_CHUNK_BYTES: usize = 64 * 1024;

/// How much of a stream may be unacknowledged, in each direction.
pub const WINDOW_BYTES: usize = 256 * 1024;

const HEADER_BYTES: usize = 9;
const GREETING: &[u8] = b"ak-sandbox runner 3";

/// A frame from the runner.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Response {
    /// It has started.
    Hello,
    /// The process that runs its commands was killed, so it serves no more.
    Died,
    /// It answers a ping.
    Pong,
    /// Something came of the command with this id.
    Command(u32, Progress),
    /// It listens on this port of the loopback, or at 0, could not.
    Listening(u16),
    /// Another worker's relay has taken that port over.
    HandedOver,
    /// Something happened on the connection with this number.
    Connection(u32, Traffic),
}

/// What came of a command.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Progress {
    /// It wrote this.
    Output(Stream, Bytes),
    /// It exited with this code.
    Exit(i32),
    /// Whether a kill left none of its descendants.
    Killed(bool),
    /// Every background process was killed, since they left no room for another.
    Starved(Starved),
    /// The sandbox has lost something that the agent should be told of.
    Lost(Loss),
    /// The code was not run, or its interpreter has gone.
    Interpreter(Interpreter),
}

/// What a call found of a stateful sandbox's interpreter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interpreter {
    /// There is none, so nothing was run.
    Absent,
    /// It is running another call, so nothing was run.
    Busy,
    /// It ended during the call.
    Ended,
}

/// What a sandbox has lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// Writes, which were stopped since the disk is nearly full.
    Writes,
    /// Background processes, which ended when the sandbox was started again.
    Jobs,
}

impl Loss {
    /// What the agent is told.
    pub fn notice(self) -> Notice {
        match self {
            Self::Writes => Code::DiskFull.saying(
                "the disk is nearly full, so this sandbox's writing was stopped, and a file that it was writing is incomplete; \
                 delete large files before you write more"
            ),
            Self::Jobs => Code::ProcessesLost.saying(
                "the sandbox was restarted before this call, so its background processes have ended; start again those that you need"
            ),
        }
    }
}

/// What background processes had used up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Starved {
    /// The container's memory.
    Memory,
    /// Its limit on processes.
    Processes,
    /// One of those: nothing could be started to tell which.
    Unknown,
}

impl Starved {
    /// Reads the code that the programs in a sandbox give it.
    pub fn from_code(code: u8) -> Option<Self> {
        match code {
            8 => Some(Self::Memory),
            9 => Some(Self::Processes),
            _ => None,
        }
    }
}

/// What happened on a connection to the runner's listener.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Traffic {
    /// It was accepted.
    Opened,
    /// The client sent this.
    Data(Bytes),
    /// This many of our bytes reached the client.
    Delivered(u32),
    /// The client will send no more, and may still read.
    Finished,
    /// It has ended.
    Closed,
}

/// A frame to the runner.
#[derive(Debug, Clone, Copy)]
pub enum Request<'a> {
    /// Answer, to show that you are alive.
    Ping,
    /// Start a command with this id and these named fields. With no `argument`, its input is code for the interpreter.
    Run(u32, &'a [(&'static str, String)]),
    /// More of a command's input.
    Input(u32, &'a [u8]),
    /// Kill a command and its descendants.
    Kill(u32),
    /// Listen on the loopback: a runner until its next command ends, and a link until another takes over.
    Listen,
    /// Send this on a connection.
    Data(u32, &'a [u8]),
    /// This many of a client's bytes have been passed on.
    Delivered(u32, u32),
    /// Tell a client, once all is sent, that no more will come.
    Finish(u32),
    /// Close a connection once all is sent.
    Close(u32),
    /// The same, with a reset.
    Reset(u32),
}

impl Request<'_> {
    /// The frame's bytes.
    pub fn encode(self) -> Bytes {
        let frame = |kind: u8, id: u32, body: &[u8]| {
            let mut frame = BytesMut::with_capacity(HEADER_BYTES + body.len());
            frame.put_u8(kind);
            frame.put_u32(id);
            frame.put_u32(u32::try_from(body.len()).unwrap_or(u32::MAX));
            frame.put_slice(body);
            frame.freeze()
        };
        match self {
            Self::Ping => frame(b'P', 0, &[]),
            Self::Run(id, fields) => {
                let fields =
                    Vec::from_iter(fields.iter().map(|(name, value)| format!("{name}={value}")));
                frame(b'R', id, fields.join("\0").as_bytes())
            }
            Self::Input(id, chunk) => frame(b'I', id, chunk),
            Self::Kill(id) => frame(b'K', id, &[]),
            Self::Listen => frame(b'L', 0, &[]),
            Self::Data(id, chunk) => frame(b'D', id, chunk),
            Self::Delivered(id, count) => frame(b'W', id, &count.to_be_bytes()),
            Self::Finish(id) => frame(b'F', id, &[]),
            Self::Reset(id) => frame(b'Z', id, &[]),
            Self::Close(id) => frame(b'C', id, &[]),
        }
    }
}

/// Splits the runner's output into responses. It holds at most one frame beyond its last input.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: BytesMut,
}

impl Decoder {
    /// Adds bytes. Take every response before adding more.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The next whole response. After an error the stream is of no further use.
    pub fn next_response(&mut self) -> Result<Option<Response>> {
        // Checked as soon as each part is here, so that garbage cannot make us wait for more of it.
        let lengths = match self.buffer.first() {
            None => return Ok(None),
            Some(b'H') => GREETING.len()..=GREETING.len(),
            Some(b'P' | b'B' | b'U' | b'A' | b'F' | b'C') => 0..=0,
            Some(b'O' | b'E' | b'D') => 0..=MAX_CHUNK_BYTES,
            Some(b'X' | b'W') => 4..=4,
            Some(b'L') => 2..=2,
            Some(b'K' | b'N' | b'S' | b'V') => 1..=1,
            Some(_) => return Err(garbled()),
        };
        let Some(mut header) = self.buffer.get(..HEADER_BYTES) else { return Ok(None) };
        let kind = header.get_u8();
        let id = header.get_u32();
        let length = header.get_u32() as usize;
        if !lengths.contains(&length) {
            return Err(garbled());
        } else if self.buffer.len() < HEADER_BYTES + length {
            return Ok(None);
        }
        self.buffer.advance(HEADER_BYTES);
        let mut body = self.buffer.split_to(length).freeze();
        let command = |progress| Response::Command(id, progress);
        Ok(Some(match kind {
            b'H' if body == GREETING => Response::Hello,
            b'B' => Response::Died,
            b'P' => Response::Pong,
            b'U' => Response::HandedOver,
            b'O' => command(Progress::Output(Stream::Stdout, body)),
            b'E' => command(Progress::Output(Stream::Stderr, body)),
            b'X' => command(Progress::Exit(body.get_i32())),
            b'K' => command(Progress::Killed(body.get_u8() == 1)),
            b'S' => {
                command(Progress::Starved(Starved::from_code(body.get_u8()).ok_or_else(garbled)?))
            }
            b'N' => {
                command(Progress::Lost(if body.get_u8() == 0 { Loss::Writes } else { Loss::Jobs }))
            }
            b'V' => command(Progress::Interpreter(match body.get_u8() {
                0 => Interpreter::Absent,
                1 => Interpreter::Busy,
                _ => Interpreter::Ended,
            })),
            b'L' => Response::Listening(body.get_u16()),
            b'A' => Response::Connection(id, Traffic::Opened),
            b'D' => Response::Connection(id, Traffic::Data(body)),
            b'W' => Response::Connection(id, Traffic::Delivered(body.get_u32())),
            b'F' => Response::Connection(id, Traffic::Finished),
            b'C' => Response::Connection(id, Traffic::Closed),
            _ => return Err(garbled()),
        }))
    }
}

/// The error for a runner that says what it should not.
pub fn garbled() -> Error {
    ErrorCode::ConnectionLost.error("the sandbox's runner sent something that is not its protocol")
}

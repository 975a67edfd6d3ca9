//! The resident runner's wire format: a kind byte, a big-endian length, and that many bytes.
//!
//! The runner is part of the sandbox, so what it sends is bounded and checked here.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::Stream;
use crate::error::{Error, Result};

/// The most data in one frame, in either direction.
pub const MAX_CHUNK_BYTES: usize = 64 * 1024;

const HEADER_BYTES: usize = 5;
const GREETING: &[u8] = b"ak-sandbox runner 1";

/// A frame from the runner.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Report {
    /// It has started.
    Hello,
    /// It answers a ping.
    Pong,
    /// The command wrote this.
    Output(Stream, Bytes),
    /// The command exited with this code.
    Exit(i32),
    /// Whether a kill left none of the command's descendants.
    Killed(bool),
}

/// A frame to the runner.
#[derive(Debug, Clone, Copy)]
pub enum Order<'a> {
    /// Answer, to show that you are alive.
    Ping,
    /// Start a command, described by these fields.
    Run(&'a [String]),
    /// More of the command's input.
    Input(&'a [u8]),
    /// Kill the command and its descendants.
    Kill,
}

impl Order<'_> {
    /// The frame's bytes.
    pub fn encode(self) -> Bytes {
        let frame = |kind: u8, parts: &[&[u8]]| {
            let length: usize = parts.iter().map(|part| part.len()).sum();
            let mut frame = BytesMut::with_capacity(HEADER_BYTES + length);
            frame.put_u8(kind);
            frame.put_u32(u32::try_from(length).unwrap_or(u32::MAX));
            parts.iter().for_each(|part| frame.put_slice(part));
            frame.freeze()
        };
        match self {
            Self::Ping => frame(b'P', &[]),
            Self::Run(fields) => frame(b'R', &[fields.join("\0").as_bytes()]),
            Self::Input(chunk) => frame(b'I', &[chunk]),
            Self::Kill => frame(b'K', &[]),
        }
    }
}

/// Splits the runner's output into reports. It holds at most one frame beyond its last input.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: BytesMut,
}

impl Decoder {
    /// Adds bytes. Take every report before adding more.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The next whole report. After an error the stream is of no further use.
    pub fn next_report(&mut self) -> Result<Option<Report>> {
        let Some(mut header) = self.buffer.get(..HEADER_BYTES) else { return Ok(None) };
        let (kind, length) = (header.get_u8(), header.get_u32() as usize);
        // Judged by the header alone, so that garbage cannot make us wait for more of it.
        let is_valid = match kind {
            b'H' => length == GREETING.len(),
            b'P' => length == 0,
            b'O' | b'E' => length <= MAX_CHUNK_BYTES,
            b'X' => length == 4,
            b'K' => length == 1,
            b'B' => return Err(Error::Backend("the sandbox's runner was killed".into())),
            _ => false,
        };
        if !is_valid {
            return Err(garbled());
        } else if self.buffer.len() < HEADER_BYTES + length {
            return Ok(None);
        }
        self.buffer.advance(HEADER_BYTES);
        let mut body = self.buffer.split_to(length).freeze();
        Ok(Some(match kind {
            b'H' if body == GREETING => Report::Hello,
            b'P' => Report::Pong,
            b'O' => Report::Output(Stream::Stdout, body),
            b'E' => Report::Output(Stream::Stderr, body),
            b'X' => Report::Exit(body.get_i32()),
            b'K' => Report::Killed(body.get_u8() == 1),
            _ => return Err(garbled()),
        }))
    }
}

/// The error for a runner that says what it should not.
pub fn garbled() -> Error {
    Error::Backend("the sandbox's runner sent something that is not its protocol".into())
}

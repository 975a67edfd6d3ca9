//! The streams of a process that a backend has started.

use std::pin::Pin;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::ReaderStream;

use super::{Output, Stream};
use crate::error::{ErrorCode, Result};

const CHUNK_BYTES: usize = 64 * 1024;

/// Something that a process did.
#[derive(Debug)]
pub enum Event {
    /// It wrote this.
    Output(Stream, Bytes),
    /// The output has ended, and the exit code takes another request.
    Closed,
    /// It exited with this code.
    Exit(i32),
}

/// The streams of a process. Dropping them closes the connection, and kills nothing.
pub struct Streams {
    /// Its output, and then its exit.
    pub events: BoxStream<'static, Result<Event>>,
    /// Its input.
    pub stdin: Pin<Box<dyn AsyncWrite + Send>>,
}

impl Streams {
    /// The events of one output pipe.
    pub fn read<R: AsyncRead>(
        stream: Stream,
        pipe: R,
    ) -> impl futures_util::Stream<Item = Result<Event>> {
        ReaderStream::with_capacity(pipe, CHUNK_BYTES).map(move |chunk| {
            chunk
                .map(|bytes| Event::Output(stream, bytes))
                .map_err(|error| ErrorCode::ConnectionLost.error(error.to_string()))
        })
    }

    /// Copies output until the process exits, and gives its exit code.
    pub async fn copy(
        events: &mut BoxStream<'static, Result<Event>>,
        output: &mut Output,
    ) -> Result<i32> {
        loop {
            match events.next().await.transpose()? {
                Some(Event::Output(stream, bytes)) => output.write(stream, &bytes)?,
                Some(Event::Closed) => {}
                Some(Event::Exit(code)) => return Ok(code),
                None => {
                    return Err(ErrorCode::ConnectionLost
                        .error("the sandbox's stream ended with no exit code"));
                }
            }
        }
    }
}

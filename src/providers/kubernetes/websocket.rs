//! The streams of an exec, over the API server's WebSocket. Each message starts with the number of its channel.
//!
//! kube has its own `AttachedProcess`, but that sends input 4 KiB at a time, and a cluster's cost is by the message.

use std::convert::Infallible;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::{Sink, SinkExt, StreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_util::task::AbortOnDropHandle;

use crate::error::{ErrorCode, Result};
use crate::exec::{Event, Stream, Streams};
use crate::text;

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;

const MESSAGE_BYTES: usize = 64 * 1024;
/// A load balancer closes a connection that is silent, as that of a long command is.
const PING_INTERVAL: Duration = Duration::from_secs(30);

/// The streams of the process behind `socket`. Its input never ends, since v4 of the protocol can only close all channels at once.
pub(super) fn streams<S>(socket: WebSocketStream<S>) -> Streams
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let (outgoing, incoming) = socket.split();
    let (stdin, input) = tokio::io::duplex(MESSAGE_BYTES);
    let (events, received) = mpsc::channel(2);
    // A task of its own answers the server's pings, also while nobody reads the events.
    let task = AbortOnDropHandle::new(tokio::spawn(async move {
        let exit = tokio::select! {
            status = receive(incoming, &events) => exit_code(status),
            never = send(input, outgoing) => match never {},
        };
        let _ = events.send(exit.map(Event::Exit)).await;
    }));
    let events = stream::unfold((received, task), async |(mut received, task)| {
        Some((received.recv().await?, (received, task)))
    });
    Streams { events: events.fuse().boxed(), stdin: Box::pin(stdin) }
}

/// Passes the output on, and gives the status that ends it.
async fn receive(
    mut incoming: impl futures_util::Stream<Item = tungstenite::Result<Message>> + Unpin,
    events: &mpsc::Sender<Result<Event>>,
) -> Option<Status> {
    loop {
        let Message::Binary(message) = incoming.next().await?.ok()? else { continue };
        // The server opens a channel with a message that has no body.
        let stream = match &message[..] {
            [STDOUT, _, ..] => Stream::Stdout,
            [STDERR, _, ..] => Stream::Stderr,
            [STATUS, _, ..] => return serde_json::from_slice(&message.slice(1..)).ok(),
            _ => continue,
        };
        events.send(Ok(Event::Output(stream, message.slice(1..)))).await.ok()?;
    }
}

/// Sends the input, and pings in its pauses. A failure ends only that, since the status may still be there to read.
async fn send(
    mut input: impl AsyncRead + Unpin,
    mut outgoing: impl Sink<Message> + Unpin,
) -> Infallible {
    let mut has_input = true;
    loop {
        let mut message = BytesMut::with_capacity(1 + MESSAGE_BYTES);
        message.put_u8(STDIN);
        let message = tokio::select! {
            read = input.read_buf(&mut message), if has_input => {
                has_input = read.is_ok_and(|count| count > 0);
                if !has_input {
                    continue;
                }
                Message::Binary(message.freeze())
            }
            () = tokio::time::sleep(PING_INTERVAL) => Message::Ping(Bytes::new()),
        };
        if outgoing.send(message).await.is_err() {
            drop(input);
            return std::future::pending().await;
        }
    }
}

/// A close with no status is a lost connection, never a success.
fn exit_code(status: Option<Status>) -> Result<i32> {
    let status = status.ok_or_else(|| {
        ErrorCode::ConnectionLost
            .error("the connection to the Kubernetes API was lost during the call")
    })?;
    if status.status.as_deref() == Some("Success") {
        return Ok(0);
    }
    let mut causes = status.details.iter().flat_map(|details| details.causes.iter().flatten());
    causes
        .find(|cause| cause.reason.as_deref() == Some("ExitCode"))
        .and_then(|cause| cause.message.as_deref()?.parse().ok())
        .ok_or_else(|| {
            ErrorCode::BackendFailed.error(format!(
                "exec failed: {}",
                text::detail(&status.message.clone().unwrap_or_default())
            ))
        })
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncWriteExt, DuplexStream};
    use tungstenite::protocol::Role;

    use super::*;
    use crate::exec::Output;

    const FAILURE: &str =
        r#"{"status": "Failure", "details": {"causes": [{"reason": "ExitCode", "message": "7"}]}}"#;

    async fn connect() -> (Streams, WebSocketStream<DuplexStream>) {
        let (ours, theirs) = tokio::io::duplex(4096);
        (
            streams(WebSocketStream::from_raw_socket(ours, Role::Client, None).await),
            WebSocketStream::from_raw_socket(theirs, Role::Server, None).await,
        )
    }

    fn message(channel: u8, body: &str) -> Message {
        Message::binary([&[channel], body.as_bytes()].concat())
    }

    #[tokio::test(start_paused = true)]
    async fn output_and_the_exit_code_arrive_while_the_input_is_not_read() {
        let (mut streams, mut server) = connect().await;
        streams.stdin.write_all(&vec![0; MESSAGE_BYTES]).await.unwrap();
        let said = [(STATUS, ""), (STDOUT, "out"), (STDERR, "err"), (STATUS, FAILURE)];
        for (channel, body) in said {
            server.send(message(channel, body)).await.unwrap();
        }

        let mut output = Output::capped(100);
        assert_eq!(Streams::copy(&mut streams.events, &mut output).await.unwrap(), 7);
        assert_eq!([Stream::Stdout, Stream::Stderr].map(|one| output.text(one)), ["out", "err"]);
    }

    #[tokio::test]
    async fn a_connection_that_ends_with_no_status_is_lost() {
        let (mut streams, mut server) = connect().await;
        server.close(None).await.unwrap();
        drop(server);

        let error = Streams::copy(&mut streams.events, &mut Output::capped(0)).await.unwrap_err();
        assert!(error.to_string().contains("was lost"));
    }

    #[tokio::test(start_paused = true)]
    async fn input_goes_in_large_messages_and_then_pings_keep_the_connection_until_it_is_dropped() {
        let (Streams { events, mut stdin }, mut server) = connect().await;
        let input = "x".repeat(MESSAGE_BYTES);
        stdin.write_all(input.as_bytes()).await.unwrap();
        drop(stdin);

        assert!(server.next().await.unwrap().unwrap() == message(STDIN, &input));
        assert!(server.next().await.unwrap().unwrap().is_ping());

        drop(events);
        assert!(server.next().await.unwrap().is_err());
    }
}

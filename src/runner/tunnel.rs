//! Our end of the connections that the runner accepts on the sandbox's loopback.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::channel::Channel;
use super::frame::{MAX_CHUNK_BYTES, Request, Traffic, garbled};
use crate::error::Result;
use crate::exec::{Loopback, MAX_CONNECTIONS};

/// How much may be on its way to one connection. It bounds the runner's memory, and keeps a
/// client that does not read from holding up the others.
const WINDOW_BYTES: usize = 512 * 1024;
/// Requests are small, so a client that is this far ahead of its answers is cut off.
const QUEUED_CHUNKS: usize = 16;

struct Peer {
    inbound: mpsc::Sender<Bytes>,
    window: Arc<Semaphore>,
    _task: AbortOnDropHandle<()>,
}

/// Dropping it ends every connection, and whatever the gateway was doing for them.
pub(super) struct Tunnel {
    service: Arc<dyn Loopback>,
    requests: mpsc::Sender<Bytes>,
    peers: HashMap<u32, Peer>,
}

impl Tunnel {
    pub fn new(service: Arc<dyn Loopback>, requests: mpsc::Sender<Bytes>) -> Self {
        Self { service, requests, peers: HashMap::new() }
    }

    /// Never waits, so that the channel is always being read.
    pub fn handle(&mut self, id: u32, traffic: Traffic) -> Result<()> {
        match (traffic, self.peers.get(&id)) {
            (Traffic::Opened, None) if self.peers.len() < MAX_CONNECTIONS => self.open(id),
            (Traffic::Data(bytes), Some(peer)) => {
                if peer.inbound.try_send(bytes).is_err() {
                    peer.window.close();
                }
            }
            (Traffic::Delivered(count), Some(peer)) => {
                peer.window.add_permits(
                    (count as usize)
                        .min(WINDOW_BYTES.saturating_sub(peer.window.available_permits())),
                );
            }
            (Traffic::Closed, Some(_)) => drop(self.peers.remove(&id)),
            _ => return Err(garbled()),
        }
        Ok(())
    }

    fn open(&mut self, id: u32) {
        let (ours, theirs) = tokio::io::duplex(2 * MAX_CHUNK_BYTES);
        let (inbound, queued) = mpsc::channel(QUEUED_CHUNKS);
        let window = Arc::new(Semaphore::new(WINDOW_BYTES));
        let serve = Arc::clone(&self.service).serve(Box::new(theirs));
        let relay = relay(id, ours, queued, Arc::clone(&window), self.requests.clone());
        let task = tokio::spawn(async move { tokio::join!(serve, relay).0 });
        self.peers.insert(id, Peer { inbound, window, _task: AbortOnDropHandle::new(task) });
    }
}

async fn relay(
    id: u32,
    stream: DuplexStream,
    mut inbound: mpsc::Receiver<Bytes>,
    window: Arc<Semaphore>,
    requests: mpsc::Sender<Bytes>,
) {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let to_service = async {
        while let Some(bytes) = inbound.recv().await {
            let _ = writer.write_all(&bytes).await;
        }
    };
    let to_sandbox = async {
        let mut chunk = Vec::with_capacity(MAX_CHUNK_BYTES);
        while let Ok(count @ 1..) = reader.read_buf(&mut chunk).await {
            let Ok(permits) = window.acquire_many(count as u32).await else { return };
            permits.forget();
            Channel::send(&requests, Request::Data(id, &chunk)).await;
            chunk.clear();
        }
    };
    tokio::select! {
        () = to_service => {}
        () = to_sandbox => {}
    }
    Channel::send(&requests, Request::Close(id)).await;
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::BoxFuture;

    use super::*;
    use crate::exec::Connection;

    /// Sends each client more than a window of bytes.
    struct Flood;

    impl Loopback for Flood {
        fn announce(&self, _: &mut crate::exec::Program, _: u16) {}

        fn serve(self: Arc<Self>, mut connection: Connection) -> BoxFuture<'static, ()> {
            Box::pin(async move { drop(connection.write_all(&vec![0; 4 * WINDOW_BYTES]).await) })
        }
    }

    /// The bytes of data that are sent before the tunnel falls silent.
    async fn sent(frames: &mut mpsc::Receiver<Bytes>) -> usize {
        let mut total = 0;
        while let Ok(Some(frame)) =
            tokio::time::timeout(Duration::from_secs(1), frames.recv()).await
        {
            total += frame.len().saturating_sub(9);
        }
        total
    }

    #[tokio::test(start_paused = true)]
    async fn no_more_than_a_window_is_unacknowledged_whatever_the_runner_claims() {
        let (requests, mut frames) = mpsc::channel(1);
        let mut tunnel = Tunnel::new(Arc::new(Flood), requests);

        tunnel.handle(1, Traffic::Opened).unwrap();
        assert_eq!(sent(&mut frames).await, WINDOW_BYTES);
        tunnel.handle(1, Traffic::Delivered(u32::MAX)).unwrap();
        assert_eq!(sent(&mut frames).await, WINDOW_BYTES);
    }

    #[tokio::test]
    async fn unknown_repeated_and_too_many_connections_are_errors() {
        let mut tunnel = Tunnel::new(Arc::new(Flood), mpsc::channel(1).0);

        assert!(tunnel.handle(0, Traffic::Closed).is_err());
        (0..MAX_CONNECTIONS as u32).for_each(|id| tunnel.handle(id, Traffic::Opened).unwrap());
        assert!(tunnel.handle(0, Traffic::Opened).is_err());
        assert!(tunnel.handle(u32::MAX, Traffic::Opened).is_err());
    }
}

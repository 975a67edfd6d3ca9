//! Our end of the connections that a relay accepts on the sandbox's loopback.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::channel::Channel;
use super::frame::{MAX_CHUNK_BYTES, Request, Traffic, WINDOW_BYTES, garbled};
use crate::error::Result;
use crate::exec::Service;
use crate::sync::lock;

/// Smaller amounts are acknowledged together, so a short exchange needs no such frame.
const ACKNOWLEDGED_BYTES: usize = WINDOW_BYTES / 4;
/// The window of a download that would otherwise wait for an engine's round trips. A relay may have to hold all of it.
const WIDE_WINDOW_BYTES: usize = 2 * 1024 * 1024;

/// What a client has sent, and the service has yet to take.
#[derive(Default)]
struct Inbox {
    bytes: Vec<u8>,
    unacknowledged: usize,
    is_finished: bool,
}

/// One connection. Its windows bound both sides' memory, and keep a slow one from holding up the others.
struct Stream {
    id: u32,
    requests: mpsc::Sender<Bytes>,
    inbox: Mutex<Inbox>,
    has_news: Notify,
    /// How much more the relay will take.
    window: Semaphore,
    /// The tunnel's, and this stream's share of them once it has filled its window.
    wide_windows: Arc<Semaphore>,
    wide_window: OnceLock<OwnedSemaphorePermit>,
}

/// Dropping it ends every connection, and whatever the service was doing for them.
pub(super) struct Tunnel {
    service: Arc<dyn Service>,
    requests: mpsc::Sender<Bytes>,
    max_streams: usize,
    wide_windows: Arc<Semaphore>,
    streams: HashMap<u32, (Arc<Stream>, AbortOnDropHandle<()>)>,
}

impl Tunnel {
    pub fn new(
        service: Arc<dyn Service>,
        requests: mpsc::Sender<Bytes>,
        max_streams: usize,
    ) -> Self {
        let wide_windows = Arc::new(Semaphore::new(0));
        Self { service, requests, max_streams, wide_windows, streams: HashMap::new() }
    }

    /// Gives one stream at a time a wide window. It suits an installer such as pip, which downloads on one connection.
    ///
    /// Every other frame may then wait behind that much, so it does not suit a relay that serves an agent's requests.
    pub fn for_downloads(self) -> Self {
        self.wide_windows.add_permits(1);
        self
    }

    /// Never waits, so that the channel is always being read.
    pub fn handle(&mut self, id: u32, traffic: Traffic) -> Result<()> {
        match (traffic, self.streams.get(&id).map(|(stream, _)| stream)) {
            (Traffic::Opened, None) if self.streams.len() < self.max_streams => self.open(id),
            (Traffic::Data(bytes), Some(stream)) => stream.receive(&bytes, false)?,
            (Traffic::Finished, Some(stream)) => stream.receive(&[], true)?,
            (Traffic::Delivered(count), Some(stream)) => {
                let room = stream.window_bytes().saturating_sub(stream.window.available_permits());
                stream.window.add_permits(room.min(count as usize));
            }
            (Traffic::Closed, Some(_)) => drop(self.streams.remove(&id)),
            _ => return Err(garbled()),
        }
        Ok(())
    }

    fn open(&mut self, id: u32) {
        let stream = Arc::new(Stream {
            id,
            requests: self.requests.clone(),
            inbox: Mutex::default(),
            has_news: Notify::new(),
            window: Semaphore::new(WINDOW_BYTES),
            wide_windows: Arc::clone(&self.wide_windows),
            wide_window: OnceLock::new(),
        });
        let task = tokio::spawn(Arc::clone(&stream).serve(Arc::clone(&self.service)));
        self.streams.insert(id, (stream, AbortOnDropHandle::new(task)));
    }
}

impl Stream {
    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        lock(&self.inbox)
    }

    fn window_bytes(&self) -> usize {
        if self.wide_window.get().is_some() { WIDE_WINDOW_BYTES } else { WINDOW_BYTES }
    }

    fn try_to_widen(&self) {
        if let Ok(permit) = Arc::clone(&self.wide_windows).try_acquire_owned()
            && self.wide_window.set(permit).is_ok()
        {
            self.window.add_permits(WIDE_WINDOW_BYTES - WINDOW_BYTES);
        }
    }

    fn receive(&self, bytes: &[u8], is_last: bool) -> Result<()> {
        let mut inbox = self.inbox();
        if inbox.is_finished || inbox.unacknowledged + bytes.len() > WINDOW_BYTES {
            return Err(garbled());
        }
        // A copy, since a small frame would keep the decoder's whole buffer alive.
        inbox.bytes.extend_from_slice(bytes);
        inbox.unacknowledged += bytes.len();
        inbox.is_finished = is_last;
        self.has_news.notify_one();
        Ok(())
    }

    async fn serve(self: Arc<Self>, service: Arc<dyn Service>) {
        let (ours, theirs) = tokio::io::duplex(MAX_CHUNK_BYTES);
        let (reader, writer) = tokio::io::split(ours);
        let mut serve = service.serve(Box::new(theirs));
        let mut copy = std::pin::pin!(self.to_sandbox(reader));
        let served = async {
            let ended = tokio::select! {
                biased;
                ended = &mut serve => {
                    copy.await;
                    ended
                }
                () = &mut copy => {
                    Channel::send(&self.requests, Request::Finish(self.id)).await;
                    serve.await
                }
            };
            if ended.is_ok() { Request::Close(self.id) } else { Request::Reset(self.id) }
        };
        let fed = async {
            self.to_service(writer).await;
            std::future::pending().await
        };
        tokio::select! {
            last = served => Channel::send(&self.requests, last).await,
            () = fed => {}
        }
    }

    async fn to_service(&self, mut service: impl AsyncWrite + Unpin) {
        let mut passed = 0;
        let mut is_finished = false;
        while !is_finished {
            self.has_news.notified().await;
            let bytes = {
                let mut inbox = self.inbox();
                is_finished = inbox.is_finished;
                std::mem::take(&mut inbox.bytes)
            };
            for chunk in bytes.chunks(MAX_CHUNK_BYTES) {
                // A service that has stopped reading may still be answering.
                let _ = service.write_all(chunk).await;
                passed += chunk.len();
                if passed >= ACKNOWLEDGED_BYTES {
                    self.inbox().unacknowledged -= passed;
                    let count = std::mem::take(&mut passed) as u32;
                    Channel::send(&self.requests, Request::Delivered(self.id, count)).await;
                }
            }
        }
        let _ = service.shutdown().await;
    }

    async fn to_sandbox(&self, mut service: impl AsyncRead + Unpin) {
        let mut chunk = Vec::with_capacity(MAX_CHUNK_BYTES);
        while let Ok(count @ 1..) = service.read_buf(&mut chunk).await {
            if self.window.available_permits() < count {
                self.try_to_widen();
            }
            let Ok(permits) = self.window.acquire_many(count as u32).await else { return };
            permits.forget();
            Channel::send(&self.requests, Request::Data(self.id, &chunk)).await;
            chunk.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::BoxFuture;
    use proptest::prelude::*;

    use super::*;
    use crate::exec::Connection;

    /// Sends each client more than a window of bytes, and reads nothing.
    struct Flood;

    impl Service for Flood {
        fn serve(
            self: Arc<Self>,
            mut connection: Connection,
        ) -> BoxFuture<'static, std::io::Result<()>> {
            Box::pin(async move { connection.write_all(&vec![0; 4 * WIDE_WINDOW_BYTES]).await })
        }
    }

    /// Answers with all that a client sent, once it has finished.
    struct Echo;

    impl Service for Echo {
        fn serve(
            self: Arc<Self>,
            mut connection: Connection,
        ) -> BoxFuture<'static, std::io::Result<()>> {
            Box::pin(async move {
                let mut all = Vec::new();
                connection.read_to_end(&mut all).await.unwrap();
                connection.write_all(&all).await
            })
        }
    }

    /// The kind, stream and body of each frame that is sent before the tunnel falls silent.
    async fn sent(frames: &mut mpsc::Receiver<Bytes>) -> Vec<(u8, u8, Bytes)> {
        let mut sent = Vec::new();
        while let Ok(Some(frame)) =
            tokio::time::timeout(Duration::from_secs(1), frames.recv()).await
        {
            sent.push((frame[0], frame[4], frame.slice(9..)));
        }
        sent
    }

    fn data(frames: &[(u8, u8, Bytes)], id: u8) -> Vec<u8> {
        let wanted = frames.iter().filter(|(kind, stream, _)| (*kind, *stream) == (b'D', id));
        wanted.flat_map(|(_, _, body)| body.to_vec()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn no_more_than_a_window_is_unacknowledged_whatever_the_runner_claims() {
        let (requests, mut frames) = mpsc::channel(1);
        let mut tunnel = Tunnel::new(Arc::new(Flood), requests, 2);

        tunnel.handle(1, Traffic::Opened).unwrap();
        assert_eq!(data(&sent(&mut frames).await, 1).len(), WINDOW_BYTES);
        tunnel.handle(1, Traffic::Delivered(u32::MAX)).unwrap();
        assert_eq!(data(&sent(&mut frames).await, 1).len(), WINDOW_BYTES);
        // The stalled stream does not hold up another.
        tunnel.handle(2, Traffic::Opened).unwrap();
        assert_eq!(data(&sent(&mut frames).await, 2).len(), WINDOW_BYTES);
    }

    #[tokio::test(start_paused = true)]
    async fn one_download_at_a_time_has_a_wide_window() {
        let (requests, mut frames) = mpsc::channel(1);
        let mut tunnel = Tunnel::new(Arc::new(Flood), requests, 3).for_downloads();

        for (id, traffic, bytes) in [
            (1, Traffic::Opened, WIDE_WINDOW_BYTES),
            (1, Traffic::Delivered(u32::MAX), WIDE_WINDOW_BYTES),
            (2, Traffic::Opened, WINDOW_BYTES),
            (2, Traffic::Delivered(u32::MAX), WINDOW_BYTES),
            (1, Traffic::Closed, 0),
            (3, Traffic::Opened, WIDE_WINDOW_BYTES),
        ] {
            tunnel.handle(id.into(), traffic).unwrap();

            assert_eq!(data(&sent(&mut frames).await, id).len(), bytes);
        }
    }

    #[tokio::test]
    async fn what_the_protocol_forbids_is_an_error() {
        let mut tunnel = Tunnel::new(Arc::new(Flood), mpsc::channel(1).0, 2);
        let bytes = |count| Traffic::Data(vec![0; count].into());

        assert!(tunnel.handle(0, Traffic::Closed).is_err());
        (0..2).for_each(|id| tunnel.handle(id, Traffic::Opened).unwrap());
        assert!(tunnel.handle(0, Traffic::Opened).is_err());
        assert!(tunnel.handle(2, Traffic::Opened).is_err());
        tunnel.handle(0, bytes(WINDOW_BYTES)).unwrap();
        assert!(tunnel.handle(0, bytes(1)).is_err());
        tunnel.handle(1, Traffic::Finished).unwrap();
        assert!(tunnel.handle(1, bytes(1)).is_err());
    }

    fn paused<T>(test: impl Future<Output = T>) -> T {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(test)
    }

    fn any_traffic() -> impl Strategy<Value = Traffic> {
        prop_oneof![
            Just(Traffic::Opened),
            (0..MAX_CHUNK_BYTES).prop_map(|count| Traffic::Data(vec![0; count].into())),
            any::<u32>().prop_map(Traffic::Delivered),
            Just(Traffic::Finished),
            Just(Traffic::Closed),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..Default::default() })]

        #[test]
        fn streams_keep_their_bytes_apart_and_answer_after_a_half_close(
            chunks in prop::collection::vec((0..3u8, any::<Vec<u8>>()), 0..40),
        ) {
            let frames = paused(async {
                let (requests, mut frames) = mpsc::channel(1);
                let mut tunnel = Tunnel::new(Arc::new(Echo), requests, 3);
                (0..3).for_each(|id| tunnel.handle(id, Traffic::Opened).unwrap());
                for (id, chunk) in &chunks {
                    tunnel.handle((*id).into(), Traffic::Data(chunk.clone().into())).unwrap();
                    tokio::task::yield_now().await;
                }
                (0..3).for_each(|id| tunnel.handle(id, Traffic::Finished).unwrap());
                sent(&mut frames).await
            });
            for id in 0..3 {
                let given = chunks.iter().filter(|(stream, _)| *stream == id).flat_map(|(_, chunk)| chunk.clone());
                prop_assert_eq!(data(&frames, id), Vec::from_iter(given));
                let kinds = Vec::from_iter(frames.iter().filter(|frame| frame.1 == id).map(|frame| frame.0));
                prop_assert!(kinds.ends_with(b"C"));
            }
        }

        #[test]
        fn no_traffic_passes_the_bounds(traffic in prop::collection::vec((0..4u32, any_traffic()), 0..200)) {
            paused(async {
                let (requests, _unread) = mpsc::channel(1);
                let mut tunnel = Tunnel::new(Arc::new(Flood), requests, 3);
                for (id, traffic) in traffic {
                    let _ = tunnel.handle(id, traffic);
                    tokio::task::yield_now().await;
                    assert!(tunnel.streams.len() <= 3);
                    for (stream, _) in tunnel.streams.values() {
                        assert!(stream.inbox().bytes.len() <= WINDOW_BYTES);
                        assert!(stream.window.available_permits() <= WINDOW_BYTES + MAX_CHUNK_BYTES);
                    }
                }
            });
        }
    }
}

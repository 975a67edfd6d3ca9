//! A channel that carries only connections, and is always being read.
//!
//! It is apart from the runner's, so its traffic delays no command, and it is never recycled.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::channel::{Channel, Resident};
use super::frame::{Request, Response};
use super::tunnel::Tunnel;
use crate::exec::Service;
use crate::guest::GuestProgram;

/// The relay.
pub const LINK: GuestProgram = GuestProgram("link");
/// Below the ports that the kernel hands out, and not a well-known one.
const PORT: u16 = 31280;
/// More than a service takes, so that it can tell the rest why not.
const MAX_STREAMS: usize = 192;
/// Under the time after which load balancers cut a quiet connection.
const PING_INTERVAL: Duration = Duration::from_secs(20);
/// After this, each end takes the other to have gone.
const SILENCE: Duration = Duration::from_secs(70);
/// How long a call waits for an answer that may be queued behind data.
const BUSY_TIMEOUT: Duration = Duration::from_millis(2);
/// Above the time that a relay may spend on taking the port over.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long after a call a relay that has answered is taken to be there still.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// What the relay has said so far.
#[derive(Clone, Copy, Default)]
struct Heard {
    frames: u64,
    answers: u64,
    port: u16,
    /// Whether the port is still its own.
    has_port: bool,
    pongs: u64,
}

/// What the relay is to be asked.
#[derive(Default)]
struct Asking {
    for_port: Notify,
    for_pong: Notify,
    pings: AtomicU64,
}

/// Our end of a link. Dropping it ends the relay and every connection.
pub struct Link {
    asking: Arc<Asking>,
    /// When the last call ended, and how many pings had been sent before that.
    call_ended: Option<(Instant, u64)>,
    heard: watch::Receiver<Heard>,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    /// The relay. One that is started with other `rules` ends it. `setup` is what `setup_files.py` takes.
    pub fn resident(rules: &str, setup: &[String]) -> Resident {
        let numbers =
            [PORT.into(), MAX_STREAMS as u64, SILENCE.as_secs()].map(|number| number.to_string());
        Resident::new(
            LINK,
            numbers.into_iter().chain([rules.to_owned()]).chain(setup.iter().cloned()),
        )
    }

    /// Serves the connections that arrive on `channel`, which has a [`Link::resident`] at its other end.
    pub fn new(mut channel: Box<Channel>, service: Arc<dyn Service>) -> Self {
        let (hear, heard) = watch::channel(Heard::default());
        let asking = Arc::new(Asking::default());
        let wanted = Arc::clone(&asking);
        let requests = channel.requests.clone();
        let mut tunnel = Tunnel::new(service, requests.clone(), MAX_STREAMS);
        let ask = async move {
            loop {
                let request = tokio::select! {
                    () = wanted.for_port.notified() => Request::Listen,
                    _ = timeout(PING_INTERVAL, wanted.for_pong.notified()) => {
                        wanted.pings.fetch_add(1, Ordering::Relaxed);
                        Request::Ping
                    }
                };
                Channel::send(&requests, request).await;
            }
        };
        let read = async move {
            let mut so_far = Heard::default();
            while let Ok(Ok(response)) = timeout(SILENCE, channel.next()).await {
                match response {
                    Response::Pong => so_far.pongs += 1,
                    Response::HandedOver => so_far.has_port = false,
                    Response::Listening(port) => {
                        (so_far.port, so_far.answers) = (port, so_far.answers + 1);
                        so_far.has_port = port != 0;
                    }
                    Response::Connection(id, traffic) => match tunnel.handle(id, traffic) {
                        Ok(()) => {}
                        Err(_) => return,
                    },
                    _ => return,
                }
                so_far.frames += 1;
                hear.send_replace(so_far);
                // One read can hold thousands of frames.
                tokio::task::coop::consume_budget().await;
            }
        };
        let task = tokio::spawn(async {
            tokio::select! {
                () = read => {}
                () = ask => {}
            }
        });
        Self { asking, call_ended: None, heard, _task: AbortOnDropHandle::new(task) }
    }

    /// Asks whether the relay has outlived the call that has just ended, so that the next need not wait to ask.
    pub fn call_ended(&mut self) {
        self.call_ended = Some((Instant::now(), self.asking.pings.load(Ordering::Relaxed)));
        self.asking.for_pong.notify_one();
    }

    /// Has the relay take new connections, in place of any other worker's. Gives its port, or `None` if it has gone.
    pub async fn listen(&mut self) -> Option<u16> {
        let before = *self.heard.borrow();
        let has_outlived_last_call = self
            .call_ended
            .take()
            .is_some_and(|(then, pings)| then.elapsed() < TRUSTED_FOR && before.pongs > pings);
        if has_outlived_last_call && before.has_port && self.heard.has_changed().is_ok() {
            return Some(before.port);
        }
        self.asking.for_port.notify_one();
        let answer = self.heard.wait_for(|heard| heard.answers > before.answers);
        if let Ok(answer) = timeout(BUSY_TIMEOUT, answer).await {
            return Some(answer.ok()?.port).filter(|port| *port != 0);
        }
        let sign_of_life = self.heard.wait_for(|heard| heard.frames > before.frames);
        Some(timeout(ANSWER_TIMEOUT, sign_of_life).await.ok()?.ok()?.port).filter(|port| *port != 0)
    }
}

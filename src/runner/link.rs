//! A channel that carries only connections, and is always being read.
//!
//! It is apart from the runner's, so its traffic delays no command, and it is never recycled.

use std::sync::Arc;
use std::time::Duration;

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

/// What the relay has said so far.
#[derive(Clone, Copy, Default)]
struct Heard {
    frames: u64,
    answers: u64,
    port: u16,
}

/// Our end of a link. Dropping it ends the relay and every connection.
pub struct Link {
    wants_port: Arc<Notify>,
    heard: watch::Receiver<Heard>,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    /// The relay. One that is started with other `rules` ends it.
    pub fn resident(rules: &str) -> Resident {
        let numbers =
            [PORT.into(), MAX_STREAMS as u64, SILENCE.as_secs()].map(|number| number.to_string());
        Resident::new(LINK, numbers.into_iter().chain([rules.to_owned()]))
    }

    /// Serves the connections that arrive on `channel`, which has a [`Link::resident`] at its other end.
    pub fn new(mut channel: Box<Channel>, service: Arc<dyn Service>) -> Self {
        let (wants_port, (hear, heard)) =
            (Arc::new(Notify::new()), watch::channel(Heard::default()));
        let wanted = Arc::clone(&wants_port);
        let requests = channel.requests.clone();
        let mut tunnel = Tunnel::new(service, requests.clone(), MAX_STREAMS);
        let ask = async move {
            loop {
                let is_wanted = timeout(PING_INTERVAL, wanted.notified()).await.is_ok();
                Channel::send(&requests, if is_wanted { Request::Listen } else { Request::Ping })
                    .await;
            }
        };
        let read = async move {
            let mut so_far = Heard::default();
            while let Ok(Ok(response)) = timeout(SILENCE, channel.next()).await {
                match response {
                    Response::Pong => {}
                    Response::Listening(port) => {
                        (so_far.port, so_far.answers) = (port, so_far.answers + 1)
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
        Self { wants_port, heard, _task: AbortOnDropHandle::new(task) }
    }

    /// Has the relay take new connections, in place of any other worker's. Gives its port, or `None` if it has gone.
    pub async fn listen(&mut self) -> Option<u16> {
        let before = *self.heard.borrow();
        self.wants_port.notify_one();
        let answer = self.heard.wait_for(|heard| heard.answers > before.answers);
        if let Ok(answer) = timeout(BUSY_TIMEOUT, answer).await {
            return Some(answer.ok()?.port).filter(|port| *port != 0);
        }
        let sign_of_life = self.heard.wait_for(|heard| heard.frames > before.frames);
        Some(timeout(ANSWER_TIMEOUT, sign_of_life).await.ok()?.ok()?.port).filter(|port| *port != 0)
    }
}

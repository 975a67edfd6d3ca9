//! The connections by which a worker keeps sandboxes' processes alive.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::exec::Request;

use crate::sync::lock;

const QUIT_TIMEOUT: Duration = Duration::from_secs(20);

struct Attachment {
    quit: oneshot::Sender<()>,
    holder: AbortOnDropHandle<()>,
}

/// One for each sandbox, by its id.
#[derive(Default)]
pub(super) struct Attachments(Mutex<HashMap<String, Attachment>>);

impl Attachments {
    fn all(&self) -> MutexGuard<'_, HashMap<String, Attachment>> {
        lock(&self.0)
    }

    /// Holds `connection` until the sandbox's processes end, or this worker does.
    pub fn hold(&self, id: &str, mut connection: UnixStream) {
        let (quit, is_wanted) = oneshot::channel();
        let holder = tokio::spawn(async move {
            tokio::select! {
                _ = connection.read_u8() => {}
                Ok(()) = is_wanted => {
                    let _ = connection.write_u8(Request::Quit as u8).await;
                    let _ = connection.read_u8().await;
                }
            }
        });
        let mut all = self.all();
        all.retain(|_, attachment| !attachment.holder.is_finished());
        all.insert(id.to_owned(), Attachment { quit, holder: AbortOnDropHandle::new(holder) });
    }

    /// Ends the processes of a sandbox that this worker holds. That needs nothing of its directory.
    pub async fn end(&self, id: &str) {
        let Some(Attachment { quit, holder }) = self.all().remove(id) else { return };
        let _ = quit.send(());
        let _ = tokio::time::timeout(QUIT_TIMEOUT, holder).await;
    }
}

//! Looks names up as the worker's own programs would.

use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};

const MAX_LOOKUPS: usize = 8;

/// One sandbox's look-ups.
pub(super) struct Resolver(Arc<Semaphore>);

impl Default for Resolver {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_LOOKUPS)))
    }
}

impl Resolver {
    pub async fn addresses(&self, name: &str, timeout: Duration) -> io::Result<Vec<IpAddr>> {
        let lookup = async {
            let permit = Arc::clone(&self.0).acquire_owned().await.map_err(io::Error::other)?;
            let (name, (answer, answered)) = (name.to_owned(), oneshot::channel());
            // It cannot be interrupted, so it must not hold one of the threads that all users share.
            std::thread::Builder::new().name("ak-sandbox-dns".into()).spawn(move || {
                drop((answer.send((name.as_str(), 0).to_socket_addrs()), permit));
            })?;
            Ok(answered.await.map_err(io::Error::other)??.map(|found| found.ip()).collect())
        };
        tokio::time::timeout(timeout, lookup).await?
    }
}

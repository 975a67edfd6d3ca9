//! A service of the worker that a program reaches on its sandbox's loopback.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};

/// The most connections that one program may have open to the service.
pub const MAX_CONNECTIONS: usize = 64;

/// A byte stream in both directions.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// One connection from the sandbox.
pub type Connection = Box<dyn Duplex>;

/// What serves connections.
pub trait Service: Send + Sync {
    /// Serves one connection. The future is dropped if the client goes, or the way to it does.
    /// After an error the client is reset, so that it does not take what it has had for all.
    fn serve(self: Arc<Self>, connection: Connection) -> BoxFuture<'static, std::io::Result<()>>;
}

/// A service that listens only while one program runs.
pub trait Loopback: Service {
    /// Tells `program` of the service at `port`.
    fn announce(&self, program: &mut super::Program, port: u16);
}

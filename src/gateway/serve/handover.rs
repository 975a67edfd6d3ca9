//! How a sandbox that no agent has used hands its work to the store.

use std::io;
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::sync::CancellationToken;

use crate::exec::{Connection, Loopback, Program, Service};
use crate::gateway::upstream::cache::Cache;
use crate::gateway::upstream::store::Section;
use crate::sync::lock;

/// Sends its input, and then takes a result. Each has its length before it. `handover.py` is the other end.
pub struct Handover {
    input: Option<Section>,
    cache: Arc<Cache>,
    result: Mutex<Option<NamedTempFile>>,
}

impl Handover {
    pub(super) fn new(cache: &Arc<Cache>, input: Option<Section>) -> Arc<Self> {
        Arc::new(Self { input, cache: Arc::clone(cache), result: Mutex::default() })
    }

    /// The result, if it has come whole.
    pub(super) fn take(&self) -> io::Result<NamedTempFile> {
        lock(&self.result).take().ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    async fn exchange(&self, mut connection: Connection) -> io::Result<()> {
        connection.write_u64(self.input.as_ref().map_or(0, |input| input.length)).await?;
        if let Some(input) = &self.input {
            let mut chunks = std::pin::pin!(input.reader(&CancellationToken::new()).chunks());
            while let Some(chunk) = chunks.next().await {
                connection.write_all(&chunk?).await?;
            }
        }
        let length = connection.read_u64().await?;
        let result = self.cache.scratch(true, 0).ok_or(io::ErrorKind::StorageFull)??;
        let mut file = tokio::fs::File::from_std(result.reopen()?);
        if length > self.cache.max_pack_bytes()
            || tokio::io::copy(&mut (&mut connection).take(length), &mut file).await? < length
        {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        file.flush().await?;
        *lock(&self.result) = Some(result);
        connection.write_u8(1).await
    }
}

impl Service for Handover {
    fn serve(self: Arc<Self>, connection: Connection) -> BoxFuture<'static, io::Result<()>> {
        Box::pin(async move { self.exchange(connection).await })
    }
}

impl Loopback for Handover {
    fn announce(&self, program: &mut Program, port: u16) {
        program.env.push(("AK_HANDOVER_PORT".into(), port.to_string()));
    }
}

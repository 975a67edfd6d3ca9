//! Streams the store's packs into a sandbox, where `packs.py` writes their files.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt, Shared, join_all};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio::sync::oneshot;

use super::Session;
use crate::ecosystems::Ecosystem;
use crate::ecosystems::pack::Record;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Feed, Limit, Program};
use crate::gateway::{Encoding, Pack, blocks};
use crate::guest::GuestProgram;
use crate::providers::Task;

/// How many programs write an install's files at once. One keeps a core busy.
const LANES: usize = 2;
/// What `packs.py` exits with, before it has written anything, if the sandbox has no libzstd.
const LACKS_ZSTD: i32 = 3;

/// Packs that one program writes, after the records that say where.
pub(super) struct Load {
    places: Vec<(Record, String)>,
    packs: Vec<Pack>,
}

impl Load {
    /// Packs that go into a new `folder`.
    pub fn staged(folder: String, packs: Vec<Pack>) -> Self {
        Self { places: vec![(Record::Stage, folder)], packs }
    }

    /// Packs of bytecode for the modules that are in `folders`.
    pub fn beside_modules(folders: &[String], packs: Vec<Pack>) -> Self {
        let places = folders.iter().map(|folder| (Record::Search, folder.clone())).collect();
        Self { places, packs }
    }

    fn size(&self) -> u64 {
        self.packs.iter().map(Pack::size).sum()
    }

    fn blocks(&self, encoding: Encoding) -> BoxStream<'static, std::io::Result<Bytes>> {
        let places = Vec::from_iter(self.places.iter().map(|(record, name)| order(*record, name)));
        let packs = stream::iter(self.packs.clone()).flat_map(move |pack| pack.blocks(encoding));
        stream::iter(places).chain(packs).boxed()
    }
}

/// A record with no body, as a block.
fn order(record: Record, name: &str) -> std::io::Result<Bytes> {
    Ok(blocks::uncompressed(&record.header(0, name, 0)?))
}

/// The input of the programs of one delivery. Each takes the next load when it has room, so that they end together.
struct Lanes {
    /// `None` if there is nothing to write after all.
    loads: Shared<BoxFuture<'static, Option<Arc<[Load]>>>>,
    next: Arc<AtomicUsize>,
    encoding: Encoding,
}

impl Feed for Lanes {
    fn chunks(&self) -> BoxStream<'static, Result<Bytes>> {
        let (next, encoding) = (Arc::clone(&self.next), self.encoding);
        let blocks = self.loads.clone().map(move |loads| {
            let last = order(if loads.is_some() { Record::End } else { Record::Quit }, "");
            let take = move || {
                Some(loads.as_ref()?.get(next.fetch_add(1, Ordering::Relaxed))?.blocks(encoding))
            };
            stream::iter(std::iter::from_fn(take)).flatten().chain(stream::iter([last]))
        });
        let unreadable =
            |error| ErrorCode::Internal.error(format!("the store cannot be read ({error})"));
        blocks.flatten_stream().map_err(unreadable).boxed()
    }
}

/// Gives `None` for a failure that the installer can still make good.
pub(super) fn unless_fatal<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error @ (Error::Timeout(_) | Error::Cancelled | Error::Gone(_))) => Err(error),
        result => Ok(result.ok()),
    }
}

/// The programs that write a remembered install, which start before its loads are known. They quit if this is dropped.
pub(super) struct Writers {
    loads: oneshot::Sender<Vec<Load>>,
    is_written: oneshot::Receiver<Result<bool>>,
}

impl Writers {
    /// Also gives the future that runs them, which must be awaited meanwhile.
    pub fn start(
        session: &Session,
        ecosystem: &dyn Ecosystem,
        limit: &Limit,
    ) -> (Self, impl Future<Output = ()> + Send) {
        let has_parts = ecosystem.tooling().unpacking().is_some() || ecosystem.system().is_some();
        let count = if has_parts { LANES } else { 1 };
        let ((loads, found), (written, is_written)) = (oneshot::channel(), oneshot::channel());
        let run = session.deliver(found.map(Result::ok), count, limit);
        (Self { loads, is_written }, run.map(|outcome| drop(written.send(outcome))))
    }

    /// Says whether they have written `loads`.
    pub async fn write(self, loads: Vec<Load>) -> Result<bool> {
        drop(self.loads.send(loads));
        self.is_written.await.unwrap_or(Ok(false))
    }
}

impl Session {
    /// Has `count` programs write `loads`, and says whether they did. They start while the loads are still being found, and
    /// quit if those never are.
    pub(super) async fn deliver(
        &self,
        loads: impl Future<Output = Option<Vec<Load>>> + Send + 'static,
        count: usize,
        limit: &Limit,
    ) -> Result<bool> {
        let largest_first = loads.map(|loads| {
            let mut loads = loads?;
            loads.sort_by_key(|load| std::cmp::Reverse(load.size()));
            Some(Arc::from(loads))
        });
        let loads = largest_first.boxed().shared();
        for encoding in [Encoding::Zstd, Encoding::Identity] {
            let lanes = Arc::new(Lanes { loads: loads.clone(), next: Arc::default(), encoding });
            let ended = join_all((0..count).map(|_| self.write_lane(&lanes, limit))).await;
            let codes = ended.into_iter().collect::<Result<Vec<_>>>()?;
            if !codes.contains(&Some(LACKS_ZSTD)) {
                return Ok(codes.iter().all(|code| *code == Some(0)));
            }
        }
        Ok(false)
    }

    /// Runs one program, and gives its exit code if it has one.
    async fn write_lane(&self, lanes: &Arc<Lanes>, limit: &Limit) -> Result<Option<i32>> {
        let is_compressed = if lanes.encoding == Encoding::Zstd { "True" } else { "False" };
        let source = GuestProgram("packs").called_with(is_compressed);
        let program = Program {
            feed: Some(Arc::clone(lanes) as _),
            needs_runner: true,
            ..Program::new(self.shared.settings.isolated_python().into_iter().chain([source]))
        };
        let ran = unless_fatal(self.execute(Task::Install(program), limit).await)?;
        Ok(ran.map(|ran| ran.exit_code))
    }
}

//! Files that are unpacked apart from the installer, and the store of what is compiled from them.
//!
//! What is compiled is kept in the cache, by the file's hash and the image. Only a [`Compilation`] adds to it,
//! and that serves a sandbox which no agent has used. An agent's sandbox gets a [`Delivery`], which only sends.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use indexmap::IndexSet;
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::install::Install;
use super::run::Run;
use crate::ecosystems::Digest;
use crate::ecosystems::registry::RegistryFile;
use crate::ecosystems::tooling::Unpacking;
use crate::exec::{Connection, Loopback, Program, Service};
use crate::gateway::upstream::cache::{Cache, FileLock};
use crate::gateway::upstream::files::Verified;
use crate::gateway::upstream::store::Section;
use crate::gateway::{Gateway, lock};

/// Each holds a file open. Any more are served whole.
const MAX_PARCELS: usize = 200;
const KEY_BYTES: usize = 32;
/// In place of a key, it asks for the next file that the installer has been served a skeleton of.
const NEXT: char = '*';
const PORT_VARIABLE: &str = "AK_PARCELS_PORT";

/// The files whose skeletons one install has been served, by their keys.
pub(super) struct Parcels {
    unpacking: &'static dyn Unpacking,
    key_prefix: String,
    files: Mutex<HashMap<String, Verified>>,
    /// The packages that have had one. A second is a sign of backtracking, so it is unpacked only if it is installed.
    names: Mutex<HashSet<String>>,
    /// The keys that are yet to be sent ahead of need.
    queue: Mutex<VecDeque<String>>,
    has_more: Notify,
}

impl Parcels {
    pub fn new(unpacking: &'static dyn Unpacking) -> Self {
        let (files, names, queue, has_more) = Default::default();
        Self {
            unpacking,
            key_prefix: new_key().chars().take(8).collect(),
            files,
            names,
            queue,
            has_more,
        }
    }

    /// Waits until `look` finds something, or until the installer has `ended` and it does not.
    async fn wait_for<T>(
        &self,
        ended: &CancellationToken,
        look: impl Fn() -> Option<T>,
    ) -> Option<T> {
        loop {
            let (more, has_ended) = (self.has_more.notified(), ended.is_cancelled());
            match look() {
                None if !has_ended => drop(ended.run_until_cancelled(more).await),
                found => return found,
            }
        }
    }
}

fn new_key() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// What the store's record is kept under. The number is the version of what is compiled.
fn record_key(digest: &Digest, image: &str) -> String {
    json!(["compiled-1", digest, image]).to_string()
}

impl Run {
    /// What to serve in place of `verified`. Whatever goes wrong, the installer gets the whole file.
    pub(super) async fn skeleton(
        &self,
        name: &str,
        file: &RegistryFile,
        verified: &Verified,
    ) -> Option<Section> {
        let (fetcher, parcels) = (&self.install.fetcher, self.install.parcels.as_ref()?);
        // The installer can put the old version back only if it does the whole of an upgrade itself.
        if self.needs.vetting.before.versions(name).next().is_some() {
            return None;
        }
        // A file that was built, or has no strong hash, cannot be found again to be compiled.
        if file.archive.is_some()
            || file.hashes.is_empty()
            || lock(&parcels.files).len() >= MAX_PARCELS
        {
            return None;
        }
        let (unpacking, key, store) = (
            parcels.unpacking,
            parcels.key_prefix.chars().chain(new_key().chars()).take(KEY_BYTES).collect::<String>(),
            Arc::clone(&self.store),
        );
        let (filename, given) = (file.filename.clone(), key.clone());
        let mut reader = verified.content.reader(&fetcher.work.ended);
        let make = move || {
            let skeleton = unpacking.skeleton(&filename, &mut reader, &given)?;
            skeleton.map(|skeleton| store.add(&skeleton)).transpose()
        };
        let cost = fetcher.protocol.read_cost(file, verified.content.length)?;
        let skeleton = fetcher.work.read(cost, make).await.ok()??;
        lock(&parcels.files).insert(key.clone(), verified.clone());
        lock(&parcels.queue).extend(lock(&parcels.names).insert(name.to_owned()).then_some(key));
        parcels.has_more.notify_waiters();
        Some(skeleton)
    }
}

impl Install {
    /// The program that completes skeletons, once one has been served. `None` if the installer has `ended` with none.
    pub async fn unpacking(&self, ended: &CancellationToken) -> Option<&'static dyn Unpacking> {
        let parcels = self.parcels.as_ref()?;
        parcels
            .wait_for(ended, || (!lock(&parcels.files).is_empty()).then_some(parcels.unpacking))
            .await
    }

    /// What that program fetches from, in a sandbox of `image`.
    pub fn delivery(
        self: &Arc<Self>,
        image: Option<String>,
        installer_ended: CancellationToken,
    ) -> Delivery {
        Delivery { install: Arc::clone(self), image, installer_ended, uncompiled: Mutex::default() }
    }
}

/// Answers a key with its file, and then with what the store has of that. Each has its length before it.
pub struct Delivery {
    install: Arc<Install>,
    image: Option<String>,
    installer_ended: CancellationToken,
    uncompiled: Mutex<IndexSet<Digest>>,
}

impl Delivery {
    /// How all its keys start.
    pub fn key_prefix(&self) -> &str {
        self.install.parcels.as_ref().map_or("", |parcels| &parcels.key_prefix)
    }

    /// The files that were delivered with nothing from the store.
    pub fn uncompiled(&self) -> IndexSet<Digest> {
        lock(&self.uncompiled).clone()
    }

    async fn deliver(&self, mut connection: Connection) -> Option<()> {
        let (mut key, fetcher) = (read_key(&mut connection).await.ok()?, &self.install.fetcher);
        let parcels = self.install.parcels.as_ref()?;
        if key.starts_with(NEXT) {
            let next = parcels.wait_for(&self.installer_ended, || lock(&parcels.queue).pop_front());
            let Some(next) = next.await else { return Some(()) };
            connection.write_all(next.as_bytes()).await.ok()?;
            key = next;
        }
        let Verified { content, digest } = lock(&parcels.files).get(&key)?.clone();
        let (cache, ended) = (Arc::clone(&fetcher.cache), fetcher.work.ended.clone());
        let record = self.image.as_ref().map(|image| record_key(&digest, image));
        let find =
            move || Ok(record.and_then(|record| cache.find(&cache.record(&record)?, &ended)));
        let (sent, compiled) = tokio::join!(
            send(&mut connection, Some(&content), &fetcher.work.ended),
            fetcher.work.stream(find)
        );
        let compiled = sent.ok().and(compiled.ok())?;
        if compiled.is_none() {
            lock(&self.uncompiled).insert(digest);
        }
        send(&mut connection, compiled.as_ref(), &fetcher.work.ended).await.ok()
    }
}

impl Service for Delivery {
    fn serve(self: Arc<Self>, connection: Connection) -> BoxFuture<'static, io::Result<()>> {
        Box::pin(async move {
            self.deliver(connection).await.ok_or_else(|| io::ErrorKind::NotFound.into())
        })
    }
}

impl Loopback for Delivery {
    fn announce(&self, program: &mut Program, port: u16) {
        program.env.push((PORT_VARIABLE.into(), port.to_string()));
    }
}

/// One worker's turn to compile one file. It answers its key as a [`Delivery`] does, and then takes the result.
pub struct Compilation {
    /// What its program asks by.
    pub key: String,
    file: Verified,
    cache: Arc<Cache>,
    max_bytes: u64,
    result: Mutex<Option<NamedTempFile>>,
    _turn: FileLock,
}

impl Gateway {
    /// `None` if the store has the file for `image`, another worker is at it, or the file has left the cache. It blocks.
    pub fn compilation(&self, digest: Digest, image: &str) -> Option<Compilation> {
        let (cache, record, ended) =
            (&self.cache, record_key(&digest, image), CancellationToken::new());
        let turn = cache.try_lock(&record).ok()??;
        if cache.record(&record).is_some_and(|compiled| cache.find(&compiled, &ended).is_some()) {
            return None;
        }
        Some(Compilation {
            key: new_key(),
            file: Verified { content: cache.find(&digest, &ended)?, digest },
            cache: Arc::clone(cache),
            max_bytes: self.settings.max_package_bytes,
            result: Mutex::default(),
            _turn: turn,
        })
    }
}

impl Compilation {
    async fn exchange(&self, mut connection: Connection) -> io::Result<()> {
        if read_key(&mut connection).await? != self.key {
            return Ok(());
        }
        for section in [Some(&self.file.content), None] {
            send(&mut connection, section, &CancellationToken::new()).await?;
        }
        let length = connection.read_u64().await?;
        let result = self.cache.scratch(true, 0).ok_or(io::ErrorKind::StorageFull)??;
        let mut file = tokio::fs::File::from_std(result.reopen()?);
        if length > self.max_bytes
            || tokio::io::copy(&mut (&mut connection).take(length), &mut file).await? < length
        {
            return Ok(());
        }
        file.flush().await?;
        *lock(&self.result) = Some(result);
        connection.write_u8(1).await
    }

    /// Keeps the result as what `image` makes of the file. It blocks.
    pub fn keep(&self, image: &str) -> io::Result<()> {
        let result = lock(&self.result).take().ok_or(io::ErrorKind::UnexpectedEof)?;
        let (digest, size) =
            (Digest::sha256_of(result.reopen()?)?, result.as_file().metadata()?.len());
        match self.cache.keep(result, &digest, size) {
            true => self.cache.keep_record(&record_key(&self.file.digest, image), &digest),
            false => Err(io::ErrorKind::StorageFull.into()),
        }
    }
}

impl Service for Compilation {
    fn serve(self: Arc<Self>, connection: Connection) -> BoxFuture<'static, io::Result<()>> {
        Box::pin(async move { self.exchange(connection).await })
    }
}

impl Loopback for Compilation {
    fn announce(&self, program: &mut Program, port: u16) {
        program.env.push((PORT_VARIABLE.into(), port.to_string()));
    }
}

async fn read_key(connection: &mut Connection) -> io::Result<String> {
    let mut key = [0; KEY_BYTES];
    connection.read_exact(&mut key).await?;
    Ok(String::from_utf8_lossy(&key).into())
}

async fn send(
    connection: &mut Connection,
    section: Option<&Section>,
    ended: &CancellationToken,
) -> io::Result<()> {
    connection.write_u64(section.map_or(0, |section| section.length)).await?;
    let Some(section) = section else { return Ok(()) };
    let mut chunks = std::pin::pin!(section.reader(ended).chunks());
    while let Some(chunk) = chunks.next().await {
        connection.write_all(&chunk?).await?;
    }
    Ok(())
}

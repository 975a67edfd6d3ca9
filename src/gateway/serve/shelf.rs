//! What the store keeps of each file: its members unpacked, and their bytecode for each image.
//!
//! The worker unpacks a verified file itself. Bytecode comes only from a [`Compilation`], which serves a sandbox that no
//! agent has used and that sees no other file.

use std::io;
use std::sync::Arc;

use serde_json::json;

use super::handover::Handover;
use crate::ecosystems::Digest;
use crate::ecosystems::unpacking::{Members, Unpacking};
use crate::gateway::Gateway;
use crate::gateway::budget::Work;
use crate::gateway::refusal::Refusal;
use crate::gateway::upstream::cache::{Cache, FileLock};
use crate::gateway::upstream::packs::Pack;
use crate::gateway::upstream::store::Section;

/// The store's files of one ecosystem, for sandboxes of one image. Dropping it stops its work.
pub struct Shelf {
    unpacking: &'static dyn Unpacking,
    image: String,
    cache: Arc<Cache>,
    work: Work,
    max_bytes: u64,
}

/// One worker's turn to compile one file.
pub struct Compilation {
    /// What the compiler talks to.
    pub handover: Arc<Handover>,
    digest: Digest,
    _turn: FileLock,
}

fn files_key(digest: &Digest) -> String {
    json!(["files", digest]).to_string()
}

/// The key of what the compiler made, and of its pack. The number is the version of the former.
fn compiled_key(digest: &Digest, image: &str) -> String {
    json!(["compiled-1", digest, image]).to_string()
}

impl Gateway {
    /// The shelf for sandboxes of `image`.
    pub fn shelf(&self, unpacking: &'static dyn Unpacking, image: &str) -> Shelf {
        Shelf {
            unpacking,
            image: image.into(),
            cache: Arc::clone(&self.cache),
            work: Work::new(Arc::clone(&self.budget)),
            max_bytes: self.settings.max_install_bytes,
        }
    }
}

impl Shelf {
    /// How its files are read.
    pub fn unpacking(&self) -> &'static dyn Unpacking {
        self.unpacking
    }

    async fn pack(&self, key: String) -> Option<Pack> {
        let cache = Arc::clone(&self.cache);
        self.work.stream(move || Ok(Pack::find(&cache, &key))).await.ok()?
    }

    async fn content(&self, digest: &Digest) -> Result<Section, Refusal> {
        let (cache, digest, ended) =
            (Arc::clone(&self.cache), digest.clone(), self.work.ended.clone());
        self.work.stream(move || cache.find(&digest, &ended).ok_or(Refusal::NotFound)).await
    }

    /// The members of the file with this hash, if they have been unpacked.
    pub(super) async fn files(&self, digest: &Digest) -> Option<Pack> {
        self.pack(files_key(digest)).await
    }

    /// What the file with this hash has.
    pub(super) async fn members(&self, digest: &Digest) -> Result<Members, Refusal> {
        let (unpacking, content) = (self.unpacking, self.content(digest).await?);
        let mut reader = content.reader(&self.work.ended);
        self.work
            .read(unpacking.cost(content.length), move || Ok(unpacking.members(&mut reader)?))
            .await
    }

    /// Sees that the file with this hash is unpacked.
    pub(super) async fn unpack(&self, digest: &Digest) -> Result<(), Refusal> {
        if self.files(digest).await.is_some() {
            return Ok(());
        }
        let (unpacking, content) = (self.unpacking, self.content(digest).await?);
        let mut reader = content.reader(&self.work.ended);
        let fill = move |pack: &mut dyn io::Write| unpacking.pack_files(&mut reader, pack);
        self.make(files_key(digest), content.length, fill).await.map(drop)
    }

    async fn make(
        &self,
        key: String,
        read_bytes: u64,
        fill: impl FnOnce(&mut dyn io::Write) -> io::Result<()> + Send + 'static,
    ) -> Result<Pack, Refusal> {
        let (cache, max_bytes) = (Arc::clone(&self.cache), self.max_bytes);
        let make = move || Ok(Pack::make(&cache, &key, max_bytes, fill)?);
        self.work.read(self.unpacking.cost(read_bytes), make).await
    }

    /// The bytecode of the file with this hash, if it has been compiled.
    pub async fn bytecode(&self, digest: &Digest) -> Option<Pack> {
        let key = compiled_key(digest, &self.image);
        if let Some(pack) = self.pack(key.clone()).await {
            return Some(pack);
        }
        let (cache, record) = (Arc::clone(&self.cache), key.clone());
        let compiled =
            self.work.stream(move || Ok(cache.record::<Digest>(&record))).await.ok()??;
        let files = [self.content(digest).await.ok()?, self.content(&compiled).await.ok()?];
        let length = files.iter().map(|file| file.length).sum();
        let [mut content, mut compiled] = files.map(|file| file.reader(&self.work.ended));
        let unpacking = self.unpacking;
        let fill = move |pack: &mut dyn io::Write| {
            unpacking.pack_bytecode(&mut content, &mut compiled, pack)
        };
        self.make(key, length, fill).await.ok()
    }

    /// The same, read through first, for a reader that cannot take back what it has written.
    pub async fn checked_bytecode(&self, digest: &Digest) -> Option<Pack> {
        let pack = self.bytecode(digest).await?;
        self.work.stream(move || Ok(pack.is_whole().then_some(pack))).await.ok()?
    }

    /// `None` if there is nothing to compile, another worker is at it, or the file has left the cache.
    pub async fn compilation(&self, digest: &Digest) -> Option<Compilation> {
        let (cache, key) = (Arc::clone(&self.cache), compiled_key(digest, &self.image));
        let record = key.clone();
        let turn = self.work.stream(move || Ok(cache.try_lock(&record)?)).await.ok()??;
        if self.bytecode(digest).await.is_some() {
            return None;
        } else if !self.members(digest).await.ok()?.is_worth_compiling {
            // An empty pack says that nothing is missing.
            let _ = self.make(key, 0, |_| Ok(())).await;
            return None;
        }
        let handover = Handover::new(&self.cache, Some(self.content(digest).await.ok()?));
        Some(Compilation { handover, digest: digest.clone(), _turn: turn })
    }

    /// Keeps what `compilation` was handed, in a sandbox of this shelf's image.
    pub async fn keep(&self, compilation: &Compilation) -> io::Result<()> {
        let (cache, key) =
            (Arc::clone(&self.cache), compiled_key(&compilation.digest, &self.image));
        let result = compilation.handover.take()?;
        let keep = move || {
            let (digest, size) =
                (Digest::sha256_of(result.reopen()?)?, result.as_file().metadata()?.len());
            match cache.keep(result, &digest, size) {
                true => cache.keep_record(&key, &digest),
                false => Err(io::ErrorKind::StorageFull.into()),
            }
        };
        tokio::task::spawn_blocking(keep).await??;
        self.bytecode(&compilation.digest).await.map(drop).ok_or(io::ErrorKind::StorageFull.into())
    }
}

//! Installs that are remembered, so that the next need not run the installer.
//!
//! What is remembered is a rehearsal: the real installer's run in a sandbox that no agent has used. The cache has two
//! records of it. One, by the request and the sandbox's state, names the pages that the installer read. The other, by those
//! and the pages as the rules left them, has the files that it fetched and what it wrote. So a new release, a new advisory
//! or a changed rule finds no record. Each file is still vetted at every install, as if the installer had asked for it.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::handover::Handover;
use super::run::{Run, Vetted};
use super::shelf::Shelf;
use crate::ecosystems::registry::{Layout, Route};
use crate::ecosystems::unpacking::Members;
use crate::ecosystems::{Digest, pack};
use crate::gateway::refusal::Refusal;
use crate::gateway::upstream::cache::FileLock;
use crate::gateway::upstream::packs::Pack;
use crate::sync::lock;

const CONCURRENT_REQUESTS: usize = 16;
/// Each is held open while it is sent.
const MAX_UNPACKED_FILES: usize = 200;
const MAX_MEMBERS: usize = 200_000;

/// The files that an installer has been served, by their packages and names. One that it only read about has no hash.
pub(super) type Transcript = IndexMap<(String, String), Option<Digest>>;

/// The second record.
#[derive(Serialize, Deserialize)]
struct Remembered {
    files: Vec<RememberedFile>,
    /// The folder that the packs are staged in, which is on the file system of what they hold.
    staging: String,
    /// The key of the pack of all that the installer wrote and that is no file's plain member, by its whole path.
    rest: String,
    /// The key of the second half of that, if it is kept in two so that two programs can write it.
    #[serde(default)]
    second_half: Option<String>,
    stdout: String,
    stderr: String,
}

#[derive(Serialize, Deserialize)]
struct RememberedFile {
    name: String,
    filename: String,
    /// `None` if only its metadata was read.
    digest: Option<Digest>,
    is_installed: bool,
    /// The folder that has its plain members, if those are kept by themselves.
    root: Option<String>,
}

/// What `recording.py` says of a rehearsal.
#[derive(Deserialize)]
pub struct Recording {
    staging: String,
    /// Where each of the rehearsal's [`Rehearsal::members`] is, if it was installed.
    roots: Vec<Option<String>>,
}

/// A remembered install that today's rules permit.
pub struct Recalled {
    /// The folder to stage it in.
    pub staging: String,
    /// The packs of each file, with the folder that they go into.
    pub files: Vec<(String, Vec<Pack>)>,
    /// The packs that go over those, into the root of the file system, in any order.
    pub rest: Vec<Pack>,
    /// The files whose bytecode the store lacks.
    pub uncompiled: Vec<Digest>,
    /// What the installer printed.
    pub output: (String, String),
    vetted: Vec<Vetted>,
}

/// One worker's turn to remember a run that has succeeded.
pub struct Rehearsal {
    /// What each file that was fetched has, if the ecosystem's files are kept by themselves.
    pub members: Vec<Members>,
    /// What takes the pack of the rest.
    pub handover: Arc<Handover>,
    transcript: Transcript,
    _turn: FileLock,
}

impl Run {
    /// Notes a file that has been served. With no `digest`, only its metadata has.
    pub(super) fn transcribe(
        &self,
        name: &str,
        filename: &str,
        digest: Option<&Digest>,
    ) -> Result<(), Refusal> {
        let mut transcript = lock(&self.transcript);
        let Some(files) = transcript.as_mut() else { return Ok(()) };
        let key = (name.to_owned(), filename.to_owned());
        if !files.contains_key(&key) {
            self.allowance.charge(200 + name.len() + filename.len())?;
        }
        let known = files.entry(key).or_default();
        *known = digest.cloned().or(known.take());
        Ok(())
    }

    /// Whether a rehearsal of this run could be remembered. One that was refused anything, replaced a package, or had a file
    /// that no hash stands for, cannot.
    pub fn is_repeatable(&self) -> bool {
        lock(&self.refusals).is_empty()
            && lock(&self.transcript)
                .as_ref()
                .is_some_and(|files| files.values().any(Option::is_some))
    }

    /// `key`, with a hash of what the rules leave of each of the pages `names`.
    async fn with_pages(&self, key: &str, names: &BTreeSet<String>) -> Result<String, Refusal> {
        if matches!(self.install.fetcher.protocol.layout(), Layout::Catalogue(_)) {
            return self.with_closure(key).await;
        }
        let fingerprint = async |name: String| {
            let listing = self.permitted_listing(&name).await?;
            let ended = self.install.fetcher.work.ended.clone();
            let hash = move || {
                let bodies =
                    listing.bodies.iter().map(|(_, body)| Digest::sha256_of(body.reader(&ended)));
                Ok(json!([
                    name,
                    listing.index.base.as_str(),
                    bodies.collect::<io::Result<Vec<_>>>()?
                ]))
            };
            self.install.fetcher.work.stream(hash).await
        };
        let pages = stream::iter(names.clone()).map(fingerprint).buffered(CONCURRENT_REQUESTS);
        Ok(json!([key, pages.try_collect::<Vec<_>>().await?]).to_string())
    }

    /// The same for a catalogue, all of which the installer reads, and for any installer that is fetched.
    async fn with_closure(&self, key: &str) -> Result<String, Refusal> {
        let installer = match self.needs.vetting.rules.ecosystem.tooling().fetched_installer() {
            Some(installer) => Some(self.installer_file(installer).await?.1),
            None => None,
        };
        let bodies = self.closure().await?;
        let work = &self.install.fetcher.work;
        let ended = work.ended.clone();
        let hash = move || {
            let hashes = bodies.iter().map(|body| Digest::sha256_of(body.reader(&ended)));
            Ok(hashes.collect::<io::Result<Vec<_>>>()?)
        };
        let installer = installer.map(|file| (file.filename, file.hashes));
        Ok(json!([key, installer, work.stream(hash).await?]).to_string())
    }

    /// The pages that the rehearsal under `key` read, if there has been one.
    pub async fn remembered_pages(&self, key: &str) -> Option<BTreeSet<String>> {
        self.install.record(key.to_owned()).await
    }

    /// The install under `key`, if its `pages` are as they were, the store has its packs and the rules permit its files.
    pub async fn recall(
        &self,
        key: &str,
        pages: &BTreeSet<String>,
        shelf: Option<&Shelf>,
    ) -> Option<Recalled> {
        let (_, address) = self.install.addresses.told().next()?;
        self.answer_as(address);
        let Remembered { files, staging, rest, second_half, stdout, stderr } =
            self.install.record(self.with_pages(key, pages).await.ok()?).await?;
        let cache = Arc::clone(&self.install.fetcher.cache);
        let rest = self
            .install
            .fetcher
            .work
            .stream(move || {
                Ok([rest]
                    .iter()
                    .chain(&second_half)
                    .map(|key| Pack::find(&cache, key))
                    .collect::<Option<_>>())
            })
            .await
            .ok()??;
        let (mut packs, mut uncompiled) = (Vec::new(), Vec::new());
        for (digest, root) in
            files.iter().filter_map(|file| file.digest.as_ref().zip(file.root.as_ref()))
        {
            let (unpacked, bytecode) = tokio::join!(shelf?.files(digest), shelf?.bytecode(digest));
            uncompiled.extend(bytecode.is_none().then(|| digest.clone()));
            packs.push((root.clone(), Vec::from_iter([unpacked?].into_iter().chain(bytecode))));
        }
        let vetted =
            stream::iter(files).map(|file| self.vet_again(file)).buffered(CONCURRENT_REQUESTS);
        let vetted: Vec<_> = vetted.try_collect().await.ok()?;
        lock(&self.asked).extend(pages.iter().cloned());
        let vetted = vetted.into_iter().flatten().collect();
        Some(Recalled { staging, files: packs, rest, uncompiled, output: (stdout, stderr), vetted })
    }

    /// Gives the file if it is to be installed.
    async fn vet_again(&self, file: RememberedFile) -> Result<Option<Vetted>, Refusal> {
        let RememberedFile { name, filename, digest, is_installed, .. } = file;
        if digest.is_none() {
            let route = Route { name, filename: Some(filename), is_metadata: true };
            return self.answer(&route, "", false).await.map(|_| None);
        }
        let listing = self.permitted_listing(&name).await?;
        let file = self.unhidden_file(&name, &listing, &filename).await?;
        self.install.files.hold_if_unchanged(&name, &file).await?;
        let (vetted, verified) = self.vet_file(&name, &listing, file, false).await?;
        match Some(verified.digest) == digest {
            true => Ok(is_installed.then_some(vetted)),
            false => Err(Refusal::NotListed),
        }
    }

    /// Notes that the files of `recalled` are going into the sandbox. Says whether they may.
    pub fn hand_over(&self, recalled: &mut Recalled) -> bool {
        std::mem::take(&mut recalled.vetted)
            .into_iter()
            .all(|vetted| self.note_served(vetted).is_ok())
    }

    /// Starts to remember this run under `key`. `None` if it cannot be, or another worker is at it.
    pub async fn rehearsal(&self, key: &str, shelf: Option<&Shelf>) -> Option<Rehearsal> {
        let transcript =
            lock(&self.transcript).clone().filter(|_| lock(&self.refusals).is_empty())?;
        let (cache, key) = (Arc::clone(&self.install.fetcher.cache), key.to_owned());
        let handover = Handover::new(&cache, None);
        let turn =
            self.install.fetcher.work.stream(move || Ok(cache.try_lock(&key)?)).await.ok()??;
        // An install that would fill the cache would evict its own packs.
        let mut room = self.install.fetcher.cache.max_pack_bytes();
        let (mut members, mut count) = (Vec::new(), 0);
        for (shelf, digest) in transcript.values().filter_map(|digest| shelf.zip(digest.as_ref())) {
            let found = shelf.members(digest).await.ok()?;
            room = room.checked_sub(found.size)?;
            count += found.plain.len();
            members.push(found);
            if count > MAX_MEMBERS || members.len() > MAX_UNPACKED_FILES {
                return None;
            }
        }
        Some(Rehearsal { members, handover, transcript, _turn: turn })
    }

    /// Remembers `rehearsal` under `key`, with what the installer printed.
    pub async fn remember(
        &self,
        key: &str,
        rehearsal: &Rehearsal,
        recording: Recording,
        (stdout, stderr): (String, String),
        shelf: Option<&Shelf>,
    ) -> crate::error::Result<()> {
        let work = async {
            let (mut roots, mut files) = (recording.roots.into_iter(), Vec::new());
            for ((name, filename), digest) in rehearsal.transcript.clone() {
                let unpacked = shelf.zip(digest.as_ref());
                let root = unpacked.and_then(|_| roots.next().flatten());
                if let Some((shelf, digest)) = unpacked.filter(|_| root.is_some()) {
                    shelf.unpack(digest).await?;
                }
                let is_installed = digest.is_some() && (shelf.is_none() || root.is_some());
                files.push(RememberedFile { name, filename, digest, is_installed, root });
            }
            let mut pages = BTreeSet::from_iter(lock(&self.asked).iter().cloned());
            pages.extend(files.iter().map(|file| file.name.clone()));
            let (whole_key, key) = (self.with_pages(key, &pages).await?, key.to_owned());
            let new_key = || json!(["rest", uuid::Uuid::new_v4().to_string()]).to_string();
            // Another installer goes by the order of its files' times.
            let second_half = self.needs.vetting.rules.ecosystem.system().map(|_| new_key());
            let remembered = Remembered {
                files,
                staging: recording.staging,
                rest: new_key(),
                second_half,
                stdout,
                stderr,
            };
            let (cache, result) =
                (Arc::clone(&self.install.fetcher.cache), rehearsal.handover.take()?);
            let keep = move || {
                let first_bytes = match remembered.second_half {
                    Some(_) => pack::halfway(result.reopen()?)?,
                    None => u64::MAX,
                };
                let mut all = result.reopen()?;
                let second = remembered.second_half.iter().map(|key| (key, u64::MAX));
                for (key, bytes) in [(&remembered.rest, first_bytes)].into_iter().chain(second) {
                    let fill = |pack: &mut dyn io::Write| {
                        io::copy(&mut (&mut all).take(bytes), pack).map(drop)
                    };
                    Pack::make(&cache, key, u64::MAX, fill)?;
                }
                cache.keep_record(&whole_key, &remembered)?;
                Ok(cache.keep_record(&key, &pages)?)
            };
            self.install.fetcher.work.stream(keep).await
        };
        work.await.map_err(|refusal| refusal.into_error("the store"))
    }
}

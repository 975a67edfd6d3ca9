//! Files by their hash, in a directory that any number of workers may share.
//!
//! A file gets its name by a rename once it is verified, and is verified again before it is served, unless this worker has
//! done so since its last change. So no lock is needed, and neither a crash nor another writer can make a bad file be served.
//!
//! Only an eviction lists the directory. It runs in the background, at most once for each twentieth of
//! the bound that is added, so a file costs the same however many there are.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;
use tokio_util::sync::CancellationToken;

use super::store::Section;
use crate::ecosystems::Digest;
use crate::text::pattern;

const PARTIAL_PREFIX: &str = "partial-";
/// Of a build's records. The number is the version of their format.
const RECORD_PREFIX: &str = "build-1-";
/// Of the store's packs. The number is the version of their format.
const PACK_PREFIX: &str = "pack-2-";
/// Of the table of a catalogue's list. The number is the version of its format.
const TABLE_PREFIX: &str = "catalogue-1-";
/// Of the index of an export of advisories, which is never evicted. The number is the version of its format.
const INDEX_PREFIX: &str = "advisories-2-";
/// Its entries rate some malware as a vulnerability, so it is made again from the export, and removed.
const SUPERSEDED_INDEX_PREFIX: &str = "advisories-1-";
const MAX_HASHED: u64 = 10_000;
const MAX_RECORD_BYTES: u64 = 1024 * 1024;
/// A download that has not grown for this long belongs to a worker that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

/// Every method blocks.
pub struct Cache {
    directory: PathBuf,
    max_bytes: u64,
    /// The bytes that may still be added before the directory is listed again.
    until_listing: AtomicI64,
    is_evicting: AtomicBool,
    /// What each file was like when it was last found to have its hash.
    hashed: moka::sync::Cache<Digest, Identity>,
}

/// A file's inode, its length and the time of its last change, which no program can set.
type Identity = (u64, u64, i64, i64);

fn identity_of(file: &File) -> Option<Identity> {
    let found = file.metadata().ok()?;
    Some((found.ino(), found.len(), found.ctime(), found.ctime_nsec()))
}

/// A lock that is held until it is dropped.
pub struct FileLock {
    file: File,
    path: PathBuf,
}

impl Drop for FileLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // A forked child may still have the descriptor.
        let _ = self.file.unlock();
    }
}

fn make_directory(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Cache {
    pub fn new(directory: Option<PathBuf>, max_bytes: u64) -> Self {
        let default = || {
            let base = std::env::var_os("XDG_CACHE_HOME")
                .filter(|path| !path.is_empty())
                .map(PathBuf::from);
            let is_writable =
                |home: &PathBuf| rustix::fs::access(home, rustix::fs::Access::WRITE_OK).is_ok();
            match base.or_else(|| {
                std::env::home_dir().filter(is_writable).map(|home| home.join(".cache"))
            }) {
                Some(base) => base.join("ak-sandbox/packages"),
                None => std::env::temp_dir()
                    .join(format!("ak-packages-{}", rustix::process::getuid().as_raw())),
            }
        };
        Self {
            directory: directory.unwrap_or_else(default),
            max_bytes,
            until_listing: AtomicI64::new(0),
            hashed: moka::sync::Cache::new(MAX_HASHED),
            is_evicting: AtomicBool::new(false),
        }
    }

    /// The file with this hash, open so that an eviction cannot take it away.
    pub fn find(&self, digest: &Digest, ended: &CancellationToken) -> Option<Section> {
        let file = self.open(digest)?;
        let identity = Self::touch(&file)?;
        let file = Section::whole(file).ok()?;
        digest.matches(file.reader(ended)).ok().filter(|matches| *matches)?;
        self.hashed.insert(digest.clone(), identity);
        Some(file)
    }

    /// The same with no reading, if this worker has found it to have that hash and it has not changed since.
    pub fn find_unchanged(&self, digest: &Digest) -> Option<Section> {
        let file = self.open(digest)?;
        self.hashed.get(digest).filter(|hashed| Some(*hashed) == identity_of(&file))?;
        self.hashed.insert(digest.clone(), Self::touch(&file)?);
        Section::whole(file).ok()
    }

    fn open(&self, digest: &Digest) -> Option<File> {
        File::open(self.directory.join(digest.joined_by('-'))).ok()
    }

    /// The time orders evictions. Another user's file cannot be touched, which is no matter.
    fn touch(file: &File) -> Option<Identity> {
        let _ = file.set_modified(SystemTime::now());
        identity_of(file)
    }

    /// A file to write to, which is removed if it is dropped, or `None` when there is no place left to try.
    ///
    /// A file that `may_be_kept` is first tried in the cache, and any other in the temporary directory.
    /// Before the last attempt, half of the cache is evicted.
    pub fn scratch(&self, may_be_kept: bool, attempt: usize) -> Option<io::Result<NamedTempFile>> {
        let make = |directory: &Path| {
            make_directory(directory)?;
            tempfile::Builder::new().prefix(PARTIAL_PREFIX).tempfile_in(directory)
        };
        Some(match (attempt, may_be_kept) {
            (0, true) | (1, false) => make(&self.directory),
            (0, false) | (1, true) => make(&std::env::temp_dir()),
            (2, _) => self.evict(|total| total / 2).and_then(|()| make(&self.directory)),
            _ => return None,
        })
    }

    /// A scratch file that `fill` has written, in the first place that has room. Only a fault of the disk's is tried again.
    pub fn filled(
        &self,
        may_be_kept: bool,
        mut fill: impl FnMut(&File) -> io::Result<()>,
    ) -> io::Result<NamedTempFile> {
        let mut fault = io::ErrorKind::StorageFull.into();
        for scratch in (0..).map_while(|attempt| self.scratch(may_be_kept, attempt)) {
            match scratch.and_then(|scratch| fill(scratch.as_file()).map(|()| scratch)) {
                Err(error) if error.raw_os_error().is_some() => fault = error,
                filled => return filled,
            }
        }
        Err(fault)
    }

    /// Keeps a download that has been verified, if it is in the cache's directory and fits. Says whether it did.
    pub fn keep(self: &Arc<Self>, download: NamedTempFile, digest: &Digest, size: u64) -> bool {
        self.keep_at(download, &self.directory.join(digest.joined_by('-')), size)
    }

    fn keep_at(self: &Arc<Self>, download: NamedTempFile, path: &Path, size: u64) -> bool {
        let is_here =
            download.path().parent() == std::path::absolute(&self.directory).ok().as_deref();
        if !is_here {
            // The volume is full, so room is made for the next one.
            self.evict_in_background(|total| total / 2);
        }
        let is_kept = is_here && size <= self.max_bytes && download.persist(path).is_ok();
        if is_kept && self.until_listing.fetch_sub(size as i64, Ordering::Relaxed) <= size as i64 {
            self.evict_in_background(|total| total);
        }
        is_kept
    }

    fn path(&self, prefix: &str, key: &str) -> io::Result<PathBuf> {
        Ok(self.directory.join(format!("{prefix}{}", Digest::sha256_of(key.as_bytes())?.hex())))
    }

    /// Unlike a package's file, it has no hash to be checked against, so only the worker's own user is believed.
    fn open_own(&self, prefix: &str, key: &str) -> Option<File> {
        let file = File::open(self.path(prefix, key).ok()?).ok()?;
        (file.metadata().ok()?.uid() == rustix::process::geteuid().as_raw()).then_some(file)
    }

    /// Marks the file as used too, since eviction goes by the time of modification.
    fn use_own(&self, prefix: &str, key: &str) -> Option<File> {
        self.open_own(prefix, key).inspect(|file| drop(file.set_modified(SystemTime::now())))
    }

    fn keep_own(self: &Arc<Self>, prefix: &str, key: &str, file: NamedTempFile) -> io::Result<()> {
        let size = file.as_file().metadata()?.len();
        let is_kept = self.keep_at(file, &self.path(prefix, key)?, size);
        is_kept.then_some(()).ok_or(io::ErrorKind::StorageFull.into())
    }

    /// The index that was last kept under `key`.
    pub fn index(&self, key: &str) -> Option<File> {
        self.open_own(INDEX_PREFIX, key)
    }

    pub fn keep_index(&self, key: &str, index: NamedTempFile) -> io::Result<()> {
        let _ = fs::remove_file(self.path(SUPERSEDED_INDEX_PREFIX, key)?);
        Ok(index.persist(self.path(INDEX_PREFIX, key)?).map(drop)?)
    }

    /// The table that was last kept under `key`.
    pub fn table(&self, key: &str) -> Option<File> {
        self.use_own(TABLE_PREFIX, key)
    }

    pub fn keep_table(self: &Arc<Self>, key: &str, table: NamedTempFile) -> io::Result<()> {
        self.keep_own(TABLE_PREFIX, key, table)
    }

    pub fn remove_table(&self, key: &str) {
        let _ = self.path(TABLE_PREFIX, key).and_then(fs::remove_file);
    }

    /// The pack that was last kept under `key`.
    pub fn pack(&self, key: &str) -> Option<File> {
        self.use_own(PACK_PREFIX, key)
    }

    /// The most bytes in a pack. A larger one would evict most of what it is installed with.
    pub fn max_pack_bytes(&self) -> u64 {
        self.max_bytes / 2
    }

    pub fn keep_pack(self: &Arc<Self>, key: &str, pack: NamedTempFile) -> io::Result<()> {
        self.keep_own(PACK_PREFIX, key, pack)
    }

    pub fn remove_pack(&self, key: &str) {
        let _ = self.path(PACK_PREFIX, key).and_then(fs::remove_file);
    }

    /// What was last recorded under `key`.
    pub fn record<T: serde::de::DeserializeOwned>(&self, key: &str) -> Option<T> {
        let file = self.use_own(RECORD_PREFIX, key)?;
        serde_json::from_reader(io::BufReader::new(file.take(MAX_RECORD_BYTES))).ok()
    }

    pub fn keep_record(&self, key: &str, value: &impl serde::Serialize) -> io::Result<()> {
        let file = tempfile::Builder::new().prefix(PARTIAL_PREFIX).tempfile_in(&self.directory)?;
        let json = serde_json::to_vec(value)?;
        if json.len() as u64 > MAX_RECORD_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        fs::write(file.path(), json)?;
        Ok(file.persist(self.path(RECORD_PREFIX, key)?).map(drop)?)
    }

    /// The lock on making what `key` records, or `None` while another has it. A worker that dies gives it up.
    pub fn try_lock(&self, key: &str) -> io::Result<Option<FileLock>> {
        let path = self.path(RECORD_PREFIX, key)?.with_extension("turn");
        make_directory(&self.directory)?;
        let file = File::options().create(true).append(true).open(&path)?;
        match file.try_lock() {
            // The one before has removed the file that was opened.
            Ok(()) if file.metadata()?.nlink() == 0 => Ok(None),
            Ok(()) => Ok(Some(FileLock { file, path })),
            Err(fs::TryLockError::WouldBlock) => Ok(None),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    }

    fn evict_in_background(self: &Arc<Self>, target: fn(u64) -> u64) {
        if self.is_evicting.swap(true, Ordering::AcqRel) {
            return;
        }
        let cache = Arc::clone(self);
        tokio::task::spawn_blocking(move || {
            // Other workers add files too, so the next listing is due long before the bound is reached.
            let step = (cache.max_bytes / 20).max(1) as i64;
            loop {
                cache.until_listing.store(step, Ordering::Relaxed);
                if cache.evict(target).is_err() || cache.until_listing.load(Ordering::Relaxed) > 0 {
                    return cache.is_evicting.store(false, Ordering::Release);
                }
            }
        });
    }

    /// Removes the least recently used files, down to `target` of their size and to just under the bound.
    /// Only names that we make are touched.
    fn evict(&self, target: fn(u64) -> u64) -> io::Result<()> {
        let mut kept = Vec::new();
        for entry in fs::read_dir(&self.directory)?.flatten() {
            let (name, Ok(metadata)) =
                (entry.file_name().to_string_lossy().into_owned(), entry.metadata())
            else {
                continue;
            };
            let used = metadata.modified()?;
            if name
                .split_once('-')
                .is_some_and(|(algorithm, value)| Digest::from_hex(algorithm, value).is_some())
                // Records, packs and tables, of any version, so that those which no worker reads go too.
                || pattern!(r"^(build|pack|catalogue)-[0-9]+-[0-9a-f]{64}$").is_match(&name)
            {
                kept.push((used, metadata.len(), entry.path()));
            } else if name.starts_with(PARTIAL_PREFIX)
                && used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        kept.sort_unstable();
        let bound = target(kept.iter().map(|(_, size, _)| size).sum())
            .min(self.max_bytes - self.max_bytes / 20);
        let mut total = 0;
        for (_, size, path) in kept.into_iter().rev() {
            if total + size <= bound {
                total += size;
            } else {
                // Another worker may have been first.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn store(cache: &Arc<Cache>, content: &[u8]) -> Digest {
        let digest = Digest::sha256_of(content).unwrap();
        let mut download = cache.scratch(true, 0).unwrap().unwrap();
        download.write_all(content).unwrap();
        cache.keep(download, &digest, content.len() as u64);
        digest
    }

    #[tokio::test]
    async fn a_file_is_found_only_if_it_fitted_and_is_unchanged() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Arc::new(Cache::new(Some(directory.path().into()), 100));
        let has = |digest| cache.find(digest, &CancellationToken::new()).is_some();
        let small = store(&cache, b"small");
        let large = store(&cache, &[0; 101]);
        assert!(has(&small) && !has(&large));

        fs::write(directory.path().join(small.joined_by('-')), "other").unwrap();

        assert!(!has(&small));
    }

    #[tokio::test]
    async fn a_file_is_unchanged_only_from_its_hashing_until_a_write() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Arc::new(Cache::new(Some(directory.path().into()), 100));
        let digest = store(&cache, b"small");
        let is_unchanged = || cache.find_unchanged(&digest).is_some();
        assert!(!is_unchanged());
        cache.find(&digest, &CancellationToken::new()).unwrap();
        assert!(is_unchanged() && is_unchanged());

        // The file system's clock is coarse.
        std::thread::sleep(Duration::from_millis(20));
        fs::write(directory.path().join(digest.joined_by('-')), "other").unwrap();

        assert!(!is_unchanged());
    }

    #[tokio::test]
    async fn the_directory_is_not_listed_for_every_file() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Arc::new(Cache::new(Some(directory.path().into()), 1000));
        store(&cache, b"first");
        while cache.is_evicting.load(Ordering::Acquire) {
            tokio::task::yield_now().await;
        }

        store(&cache, b"second");

        assert_eq!(cache.until_listing.load(Ordering::Relaxed), 50 - 6);
    }
}

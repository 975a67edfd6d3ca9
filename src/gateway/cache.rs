//! Files by their hash, in a directory that any number of workers may share.
//!
//! A file gets its name by a rename once it is verified, and is verified again when it is read.
//! So no lock is needed, and neither a crash nor another writer can make a bad file be served.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;

use crate::ecosystems::Digest;

const PARTIAL_PREFIX: &str = "partial-";
/// A download that has not grown for this long belongs to a worker that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

/// Every method blocks.
pub(super) struct Cache {
    directory: PathBuf,
    max_bytes: u64,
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
        Self { directory: directory.unwrap_or_else(default), max_bytes }
    }

    /// The file with this hash, open so that an eviction cannot take it away.
    pub fn find(&self, digest: &Digest) -> Option<File> {
        let mut file = File::open(self.directory.join(digest.joined_by('-'))).ok()?;
        let (mut verifier, mut chunk) = (digest.verifier(), vec![0; 256 * 1024]);
        while let count @ 1.. = file.read(&mut chunk).ok()? {
            verifier.update(chunk.get(..count)?);
        }
        file.rewind().ok()?;
        // The time orders evictions. Another user's file cannot be touched, which is no matter.
        let _ = file.set_modified(SystemTime::now());
        verifier.matches().then_some(file)
    }

    /// A file to download into, which is removed if it is dropped.
    pub fn begin(&self) -> io::Result<NamedTempFile> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        tempfile::Builder::new().prefix(PARTIAL_PREFIX).tempfile_in(&self.directory)
    }

    /// Keeps a download that has been verified.
    pub fn keep(&self, download: NamedTempFile, digest: &Digest) -> io::Result<File> {
        let mut file = download.persist(self.directory.join(digest.joined_by('-')))?;
        file.rewind()?;
        self.evict()?;
        Ok(file)
    }

    /// Removes the least recently used files past the bound. Only names that we make are touched.
    fn evict(&self) -> io::Result<()> {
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
            {
                kept.push((used, metadata.len(), entry.path()));
            } else if name.starts_with(PARTIAL_PREFIX)
                && used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        kept.sort_unstable();
        let mut total = 0;
        for (_, size, path) in kept.into_iter().rev() {
            if total + size <= self.max_bytes {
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

    use sha2::Digest as _;

    use super::*;

    fn store(cache: &Cache, content: &[u8]) -> Digest {
        let digest =
            Digest::from_hex("sha256", &hex::encode(sha2::Sha256::digest(content))).unwrap();
        let mut download = cache.begin().unwrap();
        download.write_all(content).unwrap();
        cache.keep(download, &digest).unwrap();
        digest
    }

    #[test]
    fn a_file_that_was_changed_on_disk_is_not_found() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache::new(Some(directory.path().into()), 100);
        let digest = store(&cache, b"wheel");
        assert!(cache.find(&digest).is_some());

        fs::write(directory.path().join(digest.joined_by('-')), "other").unwrap();

        assert!(cache.find(&digest).is_none());
    }
}

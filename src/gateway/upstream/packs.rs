//! Packs in the cache. Each ends with the CRC-32 of the rest, which is checked as it is sent.

use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::sync::Arc;

use bytes::Bytes;
use flate2::{Crc, CrcWriter};
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio_util::sync::CancellationToken;

use super::cache::Cache;
use super::store::{Reader, Section};

const CHECKSUM_BYTES: u64 = 4;
const CHUNK_BYTES: u64 = 1024 * 1024;

/// One that is open, so that an eviction cannot take it away.
#[derive(Clone)]
pub struct Pack {
    pub(super) cache: Arc<Cache>,
    pub(super) key: String,
    file: Section,
}

/// A writer that fails after `left` bytes, since a small archive can hold any amount.
struct Bounded<W> {
    inner: W,
    left: u64,
}

impl<W: Write> Write for Bounded<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.left = self.left.checked_sub(bytes.len() as u64).ok_or(io::ErrorKind::FileTooLarge)?;
        self.inner.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl Pack {
    /// It blocks.
    pub(in crate::gateway) fn find(cache: &Arc<Cache>, key: &str) -> Option<Self> {
        let file = Section::whole(cache.pack(key)?).ok()?;
        (file.length >= CHECKSUM_BYTES).then(|| Self {
            cache: Arc::clone(cache),
            key: key.into(),
            file,
        })
    }

    /// Keeps what `fill` writes, unless that is over `max_bytes`. It blocks.
    pub(in crate::gateway) fn make(
        cache: &Arc<Cache>,
        key: &str,
        max_bytes: u64,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Self> {
        let scratch = cache.scratch(true, 0).ok_or(io::ErrorKind::StorageFull)??;
        let buffered = BufWriter::with_capacity(CHUNK_BYTES as usize, scratch);
        let mut writer = Bounded {
            inner: CrcWriter::new(buffered),
            left: max_bytes.min(cache.max_pack_bytes()),
        };
        fill(&mut writer)?;
        let checksum = writer.inner.crc().sum();
        let mut scratch =
            writer.inner.into_inner().into_inner().map_err(|error| error.into_error())?;
        scratch.write_all(&checksum.to_be_bytes())?;
        let file = Section::whole(scratch.as_file().try_clone()?)?;
        cache.keep_pack(key, scratch)?;
        Ok(Self { cache: Arc::clone(cache), key: key.into(), file })
    }

    /// How many bytes its records have.
    pub fn size(&self) -> u64 {
        self.file.length - CHECKSUM_BYTES
    }

    /// Whether it is as it was made. One that is not is removed. It blocks.
    pub(in crate::gateway) fn is_whole(&self) -> bool {
        self.read(&CancellationToken::new()).all(|chunk| chunk.is_ok())
    }

    /// As [`Self::chunks`], but it blocks.
    pub(super) fn read(&self, stop: &CancellationToken) -> impl Iterator<Item = io::Result<Bytes>> {
        let mut reading = self.reading(stop);
        std::iter::from_fn(move || reading.next().transpose())
    }

    /// Its records. If it is not as it was made, it is removed and an error takes the place of the end.
    pub fn chunks(&self) -> BoxStream<'static, io::Result<Bytes>> {
        let next = |mut reading: Reading| async move {
            let (chunk, reading) =
                tokio::task::spawn_blocking(move || (reading.next(), reading)).await?;
            Ok(chunk?.map(|chunk| (chunk, reading)))
        };
        stream::try_unfold(self.reading(&CancellationToken::new()), next).boxed()
    }

    fn reading(&self, stop: &CancellationToken) -> Reading {
        let reader = self.file.reader(stop);
        Reading { pack: self.clone(), reader, left: self.size(), checksum: Crc::new() }
    }
}

struct Reading {
    pack: Pack,
    reader: Reader,
    left: u64,
    checksum: Crc,
}

impl Reading {
    fn next(&mut self) -> io::Result<Option<Bytes>> {
        if self.left > 0 {
            let chunk = self.reader.read_up_to(self.left.min(CHUNK_BYTES))?;
            self.left -= chunk.len() as u64;
            self.checksum.update(&chunk);
            return Ok(Some(chunk.into()));
        }
        let mut kept = [0; CHECKSUM_BYTES as usize];
        self.reader.seek(SeekFrom::Start(self.pack.size()))?;
        self.reader.read_exact(&mut kept)?;
        if u32::from_be_bytes(kept) == self.checksum.sum() {
            return Ok(None);
        }
        self.pack.cache.remove_pack(&self.pack.key);
        Err(io::ErrorKind::InvalidData.into())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::TryStreamExt;

    use super::*;

    #[tokio::test]
    async fn a_pack_that_is_too_large_is_not_kept_and_one_that_has_changed_is_removed() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Arc::new(Cache::new(Some(directory.path().into()), 100));
        let make =
            |size| Pack::make(&cache, "key", u64::MAX, |pack| pack.write_all(&vec![7; size]));
        assert!(make(51).is_err() && Pack::find(&cache, "key").is_none());
        let chunks: Vec<_> = make(50).unwrap().chunks().try_collect().await.unwrap();
        assert_eq!(chunks.concat(), [7; 50]);

        let path = std::fs::read_dir(directory.path()).unwrap().next().unwrap().unwrap().path();
        std::fs::write(path, [8; 54]).unwrap();

        assert!(!Pack::find(&cache, "key").unwrap().is_whole());
        assert!(Pack::find(&cache, "key").is_none());
    }
}

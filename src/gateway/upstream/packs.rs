//! Packs in the cache.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio_util::sync::CancellationToken;

use super::blocks::{self, Encoding};
use super::cache::Cache;
use super::store::Section;

/// One that is open, so that an eviction cannot take it away.
#[derive(Clone)]
pub struct Pack {
    cache: Arc<Cache>,
    key: String,
    file: Section,
}

impl Pack {
    /// It blocks.
    pub(in crate::gateway) fn find(cache: &Arc<Cache>, key: &str) -> Option<Self> {
        let file = Section::whole(cache.pack(key)?).ok()?;
        Some(Self { cache: Arc::clone(cache), key: key.into(), file })
    }

    /// Keeps what `fill` writes, unless that is over `max_bytes`. It blocks.
    pub(in crate::gateway) fn make(
        cache: &Arc<Cache>,
        key: &str,
        max_bytes: u64,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Self> {
        let scratch = cache.scratch(true, 0).ok_or(io::ErrorKind::StorageFull)??;
        let mut writer = blocks::Writer::new(scratch, max_bytes.min(cache.max_pack_bytes()))?;
        fill(&mut writer)?;
        let scratch = writer.finish()?;
        let file = Section::whole(scratch.as_file().try_clone()?)?;
        cache.keep_pack(key, scratch)?;
        Ok(Self { cache: Arc::clone(cache), key: key.into(), file })
    }

    /// How many bytes it has as it is kept, which is none if it has no record.
    pub fn size(&self) -> u64 {
        self.file.length.saturating_sub(blocks::HEADER_BYTES as u64)
    }

    /// Whether it is as it was made. One that is not is removed. It blocks.
    pub(in crate::gateway) fn is_whole(&self) -> bool {
        self.read(Encoding::Zstd).all(|block| block.is_ok())
    }

    /// Its blocks. An error takes the place of one that is not as it was made, and the pack is then removed.
    pub fn blocks(&self, encoding: Encoding) -> BoxStream<'static, io::Result<Bytes>> {
        let next = |mut blocks: Blocks| async move {
            let (block, blocks) =
                tokio::task::spawn_blocking(move || (blocks.next(), blocks)).await?;
            Ok(block.transpose()?.map(|block| (block, blocks)))
        };
        stream::try_unfold(self.read(encoding), next).boxed()
    }

    fn read(&self, encoding: Encoding) -> Blocks {
        let (pack, mut reader) = (self.clone(), self.file.reader(&CancellationToken::new()));
        Box::new(std::iter::from_fn(move || {
            let block = blocks::read(&mut reader, encoding);
            block.inspect_err(|_| pack.cache.remove_pack(&pack.key)).transpose()
        }))
    }
}

/// Each step blocks.
type Blocks = Box<dyn Iterator<Item = io::Result<Bytes>> + Send>;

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
        let sent: Vec<_> =
            make(50).unwrap().blocks(Encoding::Identity).try_collect().await.unwrap();
        assert_eq!(sent, [blocks::uncompressed(&[7; 50])]);

        let path = std::fs::read_dir(directory.path()).unwrap().next().unwrap().unwrap().path();
        std::fs::write(path, []).unwrap();

        assert!(!Pack::find(&cache, "key").unwrap().is_whole());
        assert!(Pack::find(&cache, "key").is_none());
    }
}

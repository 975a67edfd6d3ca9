//! A compressed copy of each pack, for sandboxes whose input costs more to carry than to inflate.
//!
//! A copy is a pack of its own: one zlib stream of the records of the first. It is made in the background, and until then
//! the first is sent.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio_util::sync::CancellationToken;

use super::cache::Cache;
use super::packs::Pack;
use crate::ecosystems::Digest;
use crate::ecosystems::pack::Record;

/// The number is the version of a copy's format.
fn key_of_copy(key: &str) -> String {
    serde_json::json!(["deflated-1", key]).to_string()
}

impl Pack {
    /// Its records, as one [`Record::Deflated`] if it has a copy.
    pub fn deflated_chunks(self) -> BoxStream<'static, io::Result<Bytes>> {
        let choose = move || match Self::find(&self.cache, &key_of_copy(&self.key)) {
            Some(copy) => {
                let header = Record::Deflated.header(0, "", copy.size()).map(Bytes::from);
                stream::iter([header]).chain(copy.chunks()).boxed()
            }
            None => self.chunks(),
        };
        let chosen = async { io::Result::Ok(tokio::task::spawn_blocking(choose).await?) };
        stream::once(chosen).try_flatten().boxed()
    }
}

/// The copies that one install lacks. It holds no file open, since it may wait for long.
pub struct Deflation {
    cache: Arc<Cache>,
    keys: Vec<String>,
    /// What tells it from another.
    pub digest: Digest,
}

impl Deflation {
    /// `None` if all of `packs` have a copy, or if the copies might evict what the install needs. It blocks.
    pub fn of(packs: &[Pack]) -> Option<Self> {
        let cache = Arc::clone(&packs.first()?.cache);
        if packs.iter().map(Pack::size).sum::<u64>() > cache.max_pack_bytes() / 2 {
            return None;
        }
        let lacking =
            packs.iter().filter(|pack| Pack::find(&cache, &key_of_copy(&pack.key)).is_none());
        let keys = Vec::from_iter(lacking.map(|pack| pack.key.clone()));
        let digest = Digest::sha256_of(keys.concat().as_bytes()).ok()?;
        (!keys.is_empty()).then_some(Self { cache, keys, digest })
    }

    /// Makes the copies of the packs that are still there. It blocks.
    pub fn run(&self, stop: &CancellationToken) -> io::Result<()> {
        for pack in self.keys.iter().filter_map(|key| Pack::find(&self.cache, key)) {
            let fill = |copy: &mut dyn Write| {
                let mut encoder = ZlibEncoder::new(copy, Compression::default());
                for chunk in pack.read(stop) {
                    encoder.write_all(&chunk?)?;
                }
                encoder.finish().map(drop)
            };
            Pack::make(&self.cache, &key_of_copy(&pack.key), u64::MAX, fill)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn pack_of(size: usize) -> (tempfile::TempDir, [Pack; 1]) {
        let directory = tempfile::tempdir().unwrap();
        let cache = Arc::new(Cache::new(Some(directory.path().into()), 40_000));
        let pack = Pack::make(&cache, "key", u64::MAX, |pack| pack.write_all(&vec![7; size]));
        (directory, [pack.unwrap()])
    }

    async fn sent(pack: &Pack) -> Vec<u8> {
        pack.clone().deflated_chunks().try_collect::<Vec<_>>().await.unwrap().concat()
    }

    #[tokio::test]
    async fn a_pack_is_sent_as_it_is_until_it_has_a_copy() {
        let (_directory, packs) = pack_of(10_000);
        assert_eq!(sent(&packs[0]).await, [7; 10_000]);

        Deflation::of(&packs).unwrap().run(&CancellationToken::new()).unwrap();

        let sent = sent(&packs[0]).await;
        let (header, body) = sent.split_at(13);
        let mut records = Vec::new();
        flate2::read::ZlibDecoder::new(body).read_to_end(&mut records).unwrap();
        assert_eq!(header, Record::Deflated.header(0, "", body.len() as u64).unwrap());
        assert_eq!(records, [7; 10_000]);
        assert!(Deflation::of(&packs).is_none());
    }

    #[tokio::test]
    async fn an_install_of_over_a_quarter_of_the_cache_gets_no_copies() {
        assert!(Deflation::of(&pack_of(10_001).1).is_none());
    }

    #[tokio::test]
    async fn a_pack_that_is_damaged_or_cut_short_by_a_stop_gets_no_copy() {
        let (directory, packs) = pack_of(100);
        let (deflation, stop) = (Deflation::of(&packs).unwrap(), CancellationToken::new());
        stop.cancel();
        assert!(deflation.run(&stop).is_err());

        let path = std::fs::read_dir(directory.path()).unwrap().next().unwrap().unwrap().path();
        std::fs::write(path, [8; 104]).unwrap();

        assert!(deflation.run(&CancellationToken::new()).is_err());
        assert!(Deflation::of(&packs).is_some());
    }
}

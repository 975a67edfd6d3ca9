//! An install's pages, kept in one unnamed file so that they take no memory and one descriptor.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;

use super::cache::Cache;
use crate::gateway::refusal::Refusal;
use crate::sync::lock;

const CHUNK_BYTES: u64 = 256 * 1024;
const MAX_STORE_BYTES: u64 = 2 * 1024 * 1024 * 1024;

/// Part of an open file. Any number of readers may share it.
#[derive(Clone)]
pub struct Section {
    file: Arc<File>,
    start: u64,
    pub length: u64,
}

impl Section {
    pub fn whole(file: File) -> io::Result<Self> {
        Ok(Self { length: file.metadata()?.len(), file: Arc::new(file), start: 0 })
    }

    /// The file that it is the whole of, from its start. Readers go by their own positions, so this moves none.
    pub fn whole_file(&self) -> io::Result<File> {
        let mut file = self.file.try_clone()?;
        file.rewind().map(|()| file)
    }

    /// A reader that fails once `ended` is cancelled, so that no parser outlives its install.
    pub fn reader(&self, ended: &CancellationToken) -> Reader {
        Reader { section: self.clone(), position: 0, ended: ended.clone() }
    }
}

pub struct Reader {
    section: Section,
    position: u64,
    ended: CancellationToken,
}

impl Reader {
    /// What is left, read off the async threads.
    pub fn chunks(self) -> impl futures_util::Stream<Item = io::Result<bytes::Bytes>> {
        futures_util::stream::try_unfold(self, |mut reader| async move {
            let (chunk, reader) =
                tokio::task::spawn_blocking(move || (reader.read_up_to(CHUNK_BYTES), reader))
                    .await?;
            chunk.map(|chunk| (!chunk.is_empty()).then(|| (chunk.into(), reader)))
        })
    }

    /// The next `count` bytes, or as many as are left.
    pub fn read_up_to(&mut self, count: u64) -> io::Result<Vec<u8>> {
        let mut bytes =
            vec![0; count.min(self.section.length.saturating_sub(self.position)) as usize];
        self.read_exact(&mut bytes).map(|()| bytes)
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ended.is_cancelled() {
            return Err(io::Error::other("the install has ended"));
        }
        let left = self.section.length.saturating_sub(self.position).min(buffer.len() as u64);
        let buffer = buffer.split_at_mut(left as usize).0;
        let count =
            self.section.file.read_at(buffer, self.section.start.saturating_add(self.position))?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.section.length.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// Its methods block.
pub struct PageFile {
    cache: Arc<Cache>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The file that is being filled, and its length. If its disk fills, another takes over.
    current: Option<(Arc<File>, u64)>,
    total: u64,
}

impl PageFile {
    pub fn new(cache: Arc<Cache>) -> Self {
        Self { cache, state: Mutex::default() }
    }

    pub fn add(&self, bytes: &[u8]) -> Result<Section, Refusal> {
        let State { current, total } = &mut *lock(&self.state);
        let length = bytes.len() as u64;
        *total += length;
        if *total > MAX_STORE_BYTES {
            return Err(Refusal::Limit(
                "the install's pages are over the limit of 2 GiB; install fewer packages at once"
                    .into(),
            ));
        }
        let mut fault = io::ErrorKind::StorageFull.into();
        for attempt in 0.. {
            if let Some((file, end)) = current {
                match file.write_all_at(bytes, *end) {
                    Ok(()) => {
                        *end += length;
                        return Ok(Section {
                            file: Arc::clone(file),
                            start: *end - length,
                            length,
                        });
                    }
                    Err(error) => fault = error,
                }
            }
            let Some(scratch) = self.cache.scratch(false, attempt) else { break };
            *current = scratch
                .map(|scratch| (Arc::new(scratch.into_file()), 0))
                .map_err(|error| fault = error)
                .ok();
        }
        Err(fault.into())
    }
}

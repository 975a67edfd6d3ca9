//! One state of a catalogue's list, as a table of its entries by name. Workers that share a cache share that.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::cache::Cache;
use super::table::{Fingerprint, Table, Writer};
use crate::ecosystems::registry::Catalogue;
use crate::gateway::refusal::Refusal;

/// Entries of one name that follow each other are written together, up to this size.
const BATCH_BYTES: usize = 1024 * 1024;
/// Thirty times as many as the largest real list makes.
const MAX_BATCHES: usize = 1_000_000;
/// The most memory that a table takes as it is written.
pub const WRITING_COST: u64 = 40 * 1024 * 1024;

/// What a list was when its registry was last asked.
#[derive(Clone, Serialize, Deserialize)]
pub struct Facts {
    pub at: Timestamp,
    /// Which of the list's paths the registry has.
    pub path: String,
    pub etag: Option<String>,
    /// Of the bytes that it sent.
    pub fingerprint: Fingerprint,
}

/// Its methods block.
#[derive(Clone)]
pub struct Edition {
    pub facts: Facts,
    pub table: Arc<Table>,
}

impl Edition {
    /// The one that any worker last kept under `key`.
    pub fn kept(cache: &Cache, key: &str) -> Option<Self> {
        Self::kept_as(cache, key, cache.record(key)?)
    }

    /// The same, if it is of the bytes that `facts` describe.
    pub fn kept_as(cache: &Cache, key: &str, facts: Facts) -> Option<Self> {
        let table = Table::open(cache.table(key)?, facts.fingerprint).ok()?;
        Some(Self { facts, table: Arc::new(table) })
    }

    /// Parses the list that `open` reads. If the table cannot be kept, it still serves this worker.
    pub fn parse(
        cache: &Arc<Cache>,
        key: &str,
        catalogue: &dyn Catalogue,
        facts: Facts,
        open: impl Fn() -> Box<dyn Read>,
    ) -> Result<Self, Refusal> {
        let scratch = cache.filled(true, |file| write(catalogue, &facts, &mut open(), file));
        let subject = format!("the registry's {}", facts.path);
        let scratch = scratch.map_err(|error| Refusal::of_reading(&subject, error))?;
        let table = Table::open(scratch.as_file().try_clone()?, facts.fingerprint)?;
        drop(cache.keep_table(key, scratch));
        Ok(Self { facts, table: Arc::new(table) })
    }
}

fn write(
    catalogue: &dyn Catalogue,
    facts: &Facts,
    list: &mut dyn Read,
    file: &File,
) -> io::Result<()> {
    let mut writer = Writer::new(file);
    let mut name = String::new();
    let mut batch = Vec::new();
    catalogue.split(&facts.path, list, &mut |next, entry| {
        if writer.rows() >= MAX_BATCHES {
            return Err(io::Error::other("it is over the limit of a million names"));
        }
        if !batch.is_empty() && (next != name || batch.len() > BATCH_BYTES) {
            writer.add(&name, &batch)?;
            batch.clear();
        }
        next.clone_into(&mut name);
        batch.extend(entry);
        Ok(())
    })?;
    if !batch.is_empty() {
        writer.add(&name, &batch)?;
    }
    writer.finish(facts.fingerprint)
}

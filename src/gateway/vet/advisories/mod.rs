//! What advisories in the OSV format say of a package's releases.

mod matching;
mod nearest;
mod range;
pub mod record;

use std::sync::Arc;

use bytes::Bytes;

pub use self::matching::{Advisories, Match};
pub use self::nearest::note_clean_releases;
use crate::config::AdvisoryPolicy;
use crate::ecosystems::Ecosystem;
use crate::gateway::refusal::Refusal;

/// What entries take in memory once they are read, for each of their bytes.
const ENTRY_COST: u64 = 16;

/// A package's entries, before they are read.
#[derive(Clone)]
pub struct Unread {
    pub entries: Bytes,
    pub ecosystem: &'static dyn Ecosystem,
    pub policy: Arc<AdvisoryPolicy>,
}

impl Unread {
    /// The most memory that [`Self::read`] takes.
    pub fn cost(&self) -> u64 {
        ENTRY_COST * self.entries.len() as u64
    }

    /// It blocks.
    pub fn read(&self) -> Result<Advisories, Refusal> {
        Advisories::new(&self.entries, self.ecosystem, &self.policy)
            .map_err(|_| Refusal::Advisories("what was kept of it cannot be read".into()))
    }
}

//! Every sandbox that `state_dir` knows, live or saved.

use std::io;
use std::path::Path;

use super::files::Folder;
use super::{Content, Locker, SandboxRecord, unless_absent};

/// What was found.
#[derive(Default)]
pub struct Inventory {
    /// The records of live sandboxes.
    pub live: Vec<SandboxRecord>,
    /// Those of sandboxes whose work is kept under `retain`.
    pub saved: Vec<SandboxRecord>,
    /// How many could not be read.
    pub unreadable: usize,
}

impl Inventory {
    /// Reads all of `state_dir`. It blocks, and takes no lock, since a record is replaced in one step.
    pub fn read(state_dir: &Path) -> io::Result<Self> {
        let (mut found, folder) = (Self::default(), Folder::new(state_dir));
        for entry in unless_absent(std::fs::read_dir(folder.path()))?.into_iter().flatten() {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            match name.ends_with(".json").then(|| folder.read(&name)) {
                Some(Ok(Some(record))) if record.is_throwaway => {}
                Some(Ok(Some(record))) => found.live.push(record),
                // A sandbox may have been removed meanwhile.
                Some(_) if entry.path().exists() => found.unreadable += 1,
                _ => {}
            }
        }
        for locker in Locker::all(state_dir)? {
            match locker.read().map(|work| work.map(|work| work.content)) {
                Ok(Some(Content::Saved { record, .. })) => found.saved.push(record),
                Ok(_) => {}
                Err(_) => found.unreadable += 1,
            }
        }
        Ok(found)
    }
}

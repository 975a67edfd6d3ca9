//! The releases that an operator has revoked, in a file that every worker reads.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{PAUSE, TIMEOUT, unless_absent};
use crate::config::PackageList;
use crate::ecosystems::{self, Ecosystem};
use crate::error::{Error, ErrorCode, Result};
use crate::text;

const FORMAT: u32 = 1;
const FILE: &str = "revoked-1.json";
/// How long a worker goes by what it has last read.
pub const REVOCATIONS_INTERVAL: Duration = Duration::from_millis(200);

/// One entry of the list.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocation {
    /// Its ecosystem.
    pub ecosystem: String,
    /// Its name and versions, as `deny` would have them.
    pub spec: String,
    /// When it was revoked.
    pub at: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    v: u32,
    revoked: Vec<Revocation>,
}

fn failed(state_dir: &Path, cause: impl std::fmt::Display) -> Error {
    let path = state_dir.join(FILE);
    ErrorCode::StateDir
        .error(format!(
            "the list of revoked packages at {} cannot be used ({cause})",
            path.display()
        ))
        .with_hint("the operator must mend it, or its permissions")
}

impl Revocation {
    /// The list in `state_dir`. It blocks.
    pub fn all(state_dir: &Path) -> Result<Vec<Self>> {
        let read = unless_absent(fs::read(state_dir.join(FILE)));
        let Some(json) = read.map_err(|error| failed(state_dir, error))? else {
            return Ok(Vec::new());
        };
        match serde_json::from_slice(&json) {
            Ok(Stored { v: FORMAT, revoked }) => Ok(revoked),
            _ => Err(failed(state_dir, "it is spoilt, or is of a later release of ak-sandbox")),
        }
    }

    /// Adds `specs` to the list, or with `is_undo` takes them off it: all of them, or none. It blocks.
    pub fn change(
        state_dir: &Path,
        ecosystem: &dyn Ecosystem,
        specs: &[String],
        is_undo: bool,
    ) -> Result<()> {
        let name = ecosystem.name();
        PackageList::try_from(BTreeMap::from([(name.to_owned(), specs.to_vec())]))?;
        // Two spellings of one name and range are one entry.
        let meaning = |spec: &str| format!("{:?}", ecosystem.parse_pattern(spec));
        let lock = || {
            fs::create_dir_all(state_dir)?;
            let folder = File::open(state_dir)?;
            folder.lock().map(|()| folder)
        };
        let folder = lock().map_err(|error| failed(state_dir, error))?;
        let mut revoked = Self::all(state_dir)?;
        for spec in specs {
            let place = revoked
                .iter()
                .position(|one| one.ecosystem == name && meaning(&one.spec) == meaning(spec));
            match (place, is_undo) {
                (Some(place), true) => drop(revoked.remove(place)),
                (None, true) => {
                    return Err(ErrorCode::BadRequest
                        .error(format!(
                            "{} is not among the revoked {name} packages",
                            text::name(spec)
                        ))
                        .with_hint("write it as revoke --list shows it"));
                }
                (None, false) => revoked.push(Self {
                    ecosystem: name.into(),
                    spec: spec.clone(),
                    at: Timestamp::now(),
                }),
                (Some(_), false) => {}
            }
        }
        let write = || -> io::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(state_dir)?;
            // Whoever revokes may not be the workers' user.
            file.as_file().set_permissions(Permissions::from_mode(0o644))?;
            file.write_all(&serde_json::to_vec_pretty(&Stored { v: FORMAT, revoked })?)?;
            file.as_file().sync_data()?;
            file.persist(state_dir.join(FILE))?;
            folder.sync_all()
        };
        write().map_err(|error| failed(state_dir, error))
    }

    /// `all` as a denylist. Those of an ecosystem that a later release has added are left out.
    pub fn as_list(all: &[Self]) -> Result<PackageList> {
        let mut lists = BTreeMap::<_, Vec<_>>::new();
        for one in all.iter().filter(|one| ecosystems::named(&one.ecosystem).is_some()) {
            lists.entry(one.ecosystem.clone()).or_default().push(one.spec.clone());
        }
        lists.try_into()
    }
}

/// The list, as one provider last read it.
#[derive(Default)]
pub struct Revocations {
    find_folder: Option<Box<dyn Fn() -> Option<PathBuf> + Send + Sync>>,
    last: tokio::sync::Mutex<Reading>,
}

#[derive(Default)]
struct Reading {
    entries: Vec<Revocation>,
    known: Revoked,
    fresh_until: Option<Instant>,
}

/// What is revoked now.
#[derive(Clone, Default)]
pub struct Revoked {
    /// The list. If it could not be read, this is the last that could.
    pub list: Arc<PackageList>,
    /// A number that changes when the list does.
    pub generation: u64,
    /// Why it could not be read, if it could not.
    pub failure: Option<Error>,
}

impl Revocations {
    /// Those in the `state_dir` that `find_folder` gives.
    pub fn new(find_folder: impl Fn() -> Option<PathBuf> + Send + Sync + 'static) -> Self {
        Self { find_folder: Some(Box::new(find_folder)), ..Self::default() }
    }

    /// The list as it was at most [`REVOCATIONS_INTERVAL`] ago.
    pub async fn now(&self) -> Revoked {
        let mut last = self.last.lock().await;
        let began = Instant::now();
        let folder = self
            .find_folder
            .as_ref()
            .filter(|_| last.fresh_until.is_none_or(|until| until < began));
        let Some(state_dir) = folder.and_then(|find| find()) else { return last.known.clone() };
        let folder = state_dir.clone();
        let read = tokio::task::spawn_blocking(move || Revocation::all(&folder));
        let (read, pause) = match tokio::time::timeout(TIMEOUT, read).await {
            Ok(Ok(read)) => (read, REVOCATIONS_INTERVAL),
            _ => (Err(failed(&state_dir, "the folder does not answer")), PAUSE),
        };
        last.fresh_until = Some(began + pause);
        let failure = read.and_then(|entries| last.take(entries)).err();
        if let Some(failure) = failure.as_ref().filter(|_| last.known.failure.is_none()) {
            tracing::error!(target: "ak.sandbox.installs", "Nothing can be installed, since {failure}");
        }
        last.known.failure = failure;
        last.known.clone()
    }
}

impl Reading {
    fn take(&mut self, entries: Vec<Revocation>) -> Result<()> {
        if entries != self.entries {
            self.known.list = Arc::new(Revocation::as_list(&entries)?);
            self.known.generation += 1;
            self.entries = entries;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(state_dir: &Path, specs: &[&str], is_undo: bool) -> Result<Vec<String>> {
        let specs = Vec::from_iter(specs.iter().map(ToString::to_string));
        Revocation::change(state_dir, ecosystems::named("python").unwrap(), &specs, is_undo)?;
        Ok(Revocation::all(state_dir)?.into_iter().map(|one| one.spec).collect())
    }

    #[test]
    fn a_change_is_whole_and_takes_any_spelling_of_an_entry() {
        let state = tempfile::tempdir().unwrap();
        let change = |specs: &[&str], is_undo| change(state.path(), specs, is_undo);

        assert_eq!(change(&["A_b==1.0", "c", "a-b==1.0"], false).unwrap(), ["A_b==1.0", "c"]);
        assert!(change(&["d", "e@1"], false).is_err() && change(&["c", "d"], true).is_err());
        assert_eq!(change(&["a.B==1.0"], true).unwrap(), ["c"]);
    }

    #[test]
    fn a_list_that_is_spoilt_is_not_taken_for_an_empty_one() {
        let state = tempfile::tempdir().unwrap();
        fs::write(state.path().join(FILE), r#"{"v": 2, "revoked": []}"#).unwrap();

        assert!(
            Revocation::all(state.path()).is_err() && change(state.path(), &["a"], false).is_err()
        );
    }
}

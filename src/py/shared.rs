//! The files that agents have shared, for Python.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use super::convert;
use super::runtime::Pythonized;
use crate::error::{ErrorCode, Result};
use crate::state::{self, SharedFile};

const PRUNE_INTERVAL: Duration = Duration::from_secs(600);
/// An agent on a queue searches for no idle sandboxes, which is when a worker prunes.
static PRUNED_AT: Mutex<Option<Instant>> = Mutex::new(None);

/// A file's name that means only itself in a path, a command, a URL and a prompt.
#[pyfunction]
pub(super) fn safe_name(name: &Bound<'_, PyAny>) -> String {
    state::safe_name(&convert::name(name))
}

/// The files that agents have shared. Its methods block.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct SharedFiles(state::SharedFiles);

#[pymethods]
impl SharedFiles {
    #[new]
    fn new(state_dir: Option<PathBuf>) -> Result<Self> {
        let state_dir = state_dir.or_else(state::default_dir).ok_or_else(|| {
            ErrorCode::StateDir
                .error("this user has no home folder to keep shared files in")
                .with_hint("set sandbox.state_dir")
        })?;
        Ok(Self(state::SharedFiles::new(&state_dir)))
    }

    /// Keeps `content` for `seconds`.
    fn add(
        &self,
        py: Python<'_>,
        conversation: &str,
        name: &str,
        content: &[u8],
        seconds: u64,
    ) -> Result<Pythonized<SharedFile>> {
        let is_due = PRUNED_AT.try_lock().is_ok_and(|mut pruned_at| {
            pruned_at.take_if(|then| then.elapsed() > PRUNE_INTERVAL);
            let is_due = pruned_at.is_none();
            pruned_at.get_or_insert_with(Instant::now);
            is_due
        });
        py.detach(|| {
            is_due.then(|| self.0.prune());
            self.0.add(conversation, name, content, Duration::from_secs(seconds)).map(Pythonized)
        })
    }

    /// The file that has `token`, unless it has expired.
    fn find(&self, py: Python<'_>, token: &str) -> Pythonized<Option<SharedFile>> {
        Pythonized(py.detach(|| self.0.find(token)))
    }

    /// The files of one conversation, the oldest first.
    fn of_conversation(&self, py: Python<'_>, conversation: &str) -> Pythonized<Vec<SharedFile>> {
        Pythonized(py.detach(|| self.0.of_conversation(conversation)))
    }
}

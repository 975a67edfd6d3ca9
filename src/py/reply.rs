//! What a model reads, for the host's tools.

use pyo3::prelude::*;
use pyo3::types::PyString;

use super::convert::{self, Model};
use super::runtime::Pythonized;
use crate::reply::{self, Excerpt, FileView, Page, Parts, Window};

/// From a `SandboxResult`.
impl FromPyObject<'_, '_> for Parts {
    type Error = PyErr;

    fn extract(result: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let lines: Option<Vec<Model<reply::Line>>> = result.getattr("installed")?.extract()?;
        Ok(Self {
            stdout: convert::name(&result.getattr("stdout")?),
            stderr: convert::name(&result.getattr("stderr")?),
            notice: convert::optional_name(&result.getattr("notice")?)
                .filter(|notice| !notice.is_empty()),
            installed: lines.map(|lines| lines.into_iter().map(|Model(line)| line).collect()),
        })
    }
}

/// The start and the end of `text`, in at most `limit` characters of a reply.
#[pyfunction]
pub(super) fn clip_reply(text: &Bound<'_, PyString>, limit: isize) -> String {
    reply::clip(&text.to_string_lossy(), convert::count(limit))
}

/// The long fields of `result`, cut for where it is kept.
#[pyfunction]
pub(super) fn fit_storage(result: Parts, limit: isize, why: &str) -> Pythonized<Parts> {
    Pythonized(result.for_storage(convert::count(limit), why))
}

/// The same, for a model.
#[pyfunction]
pub(super) fn fit_reply(result: Parts, limit: isize) -> Pythonized<Parts> {
    Pythonized(result.for_model(convert::count(limit)))
}

/// `text` less a terminal's colours.
#[pyfunction]
pub(super) fn without_colours(text: &str) -> String {
    crate::reply::without_colours(text)
}

/// [`fit_reply`], for an install that succeeded.
#[pyfunction]
pub(super) fn fit_install(
    result: Parts,
    requested: Vec<String>,
    limit: isize,
    other_chars: usize,
) -> Pythonized<Parts> {
    Pythonized(result.for_install(&requested, convert::count(limit), other_chars))
}

/// The fields of the reply that shows a file.
#[pyfunction]
pub(super) fn view_file(
    py: Python<'_>,
    content: &[u8],
    media_type: &str,
    offset: isize,
    limit: isize,
) -> Pythonized<FileView> {
    Pythonized(py.detach(|| FileView::new(content, media_type, offset, convert::count(limit))))
}

/// The part of a call's output that `window` asks for. `kept` is the end of that output, and begins at `start`.
#[pyfunction]
pub(super) fn page_output(
    window: Model<Window>,
    start: u64,
    kept: &[u8],
    has_ended: bool,
) -> Pythonized<Page> {
    let total = start.saturating_add(kept.len() as u64);
    Pythonized(window.0.page(&Excerpt { start, bytes: kept, total, has_ended }))
}

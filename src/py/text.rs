//! Names and text from requests, for Python.

use pyo3::prelude::*;
use pyo3::types::PyString;

use super::convert;
use crate::{ecosystems, text};

/// Shortens `text` to `limit` characters, keeping its head and its tail.
#[pyfunction]
pub(super) fn clip(text: &Bound<'_, PyString>, limit: isize) -> String {
    text::clip(&text.to_string_lossy(), convert::count(limit)).into_owned()
}

/// A name from a request, made safe for a message or a log line.
#[pyfunction]
pub(super) fn printable(name: &Bound<'_, PyAny>) -> String {
    text::name(&convert::name(name))
}

/// The built-in ecosystem that `name` means, if any.
#[pyfunction]
pub(super) fn canonical_ecosystem(name: &Bound<'_, PyAny>) -> Option<&'static str> {
    ecosystems::canonical_ecosystem(&convert::name(name))
}

/// The language of a built-in ecosystem that `name` means, if any.
#[pyfunction]
pub(super) fn canonical_language(name: &Bound<'_, PyAny>) -> Option<&'static str> {
    ecosystems::canonical_language(&convert::name(name))
}

/// The name that agents know the sandbox session of `key` by.
#[pyfunction]
pub(super) fn session_name(key: &Bound<'_, PyAny>) -> String {
    crate::engine::SandboxSession::name(&convert::name(key)).to_owned()
}

/// The `content` of the file at `path` with `old` replaced by `new`, and the line of each replacement.
#[pyfunction]
pub(super) fn edit_text<'py>(
    py: Python<'py>,
    path: &str,
    content: &[u8],
    old: &str,
    new: &str,
    replace_all: bool,
) -> crate::error::Result<(Bound<'py, pyo3::types::PyBytes>, Vec<usize>)> {
    let edited = py.detach(|| crate::edit::Edit { path, old, new, replace_all }.apply(content))?;
    Ok((pyo3::types::PyBytes::new(py, &edited.content), edited.lines))
}

//! Reads Python values strictly. Models arrive as JSON, so nothing is coerced on the way.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::packages::{baseline, rejected};

/// Parses a model's JSON.
pub(super) fn model<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| {
        // The position is in JSON that the operator never saw.
        let message = error.to_string();
        Error::Config(message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause).into())
    })
}

/// A request's package list. A string is not taken for a list of its characters.
pub(super) fn specs(packages: &Bound<'_, PyAny>) -> Result<Vec<String>> {
    let list = packages.cast::<PyList>().map_err(|_| rejected(0, baseline::NOT_A_LIST))?;
    baseline::check_count(list.len())?;
    let spec =
        |entry: Bound<'_, PyAny>| Some(entry.cast::<PyString>().ok()?.to_str().ok()?.to_owned());
    list.iter()
        .enumerate()
        .map(|(index, entry)| spec(entry).ok_or_else(|| rejected(index, baseline::NOT_A_SPEC)))
        .collect()
}

/// A name from a request. Anything but a string becomes one that nothing is called.
pub(super) fn name(value: &Bound<'_, PyAny>) -> String {
    match value.cast::<PyString>() {
        Ok(text) => text.to_string_lossy().into_owned(),
        Err(_) => "<not a string>".into(),
    }
}

//! Reads Python values strictly. pythonize would take `"abc"` for a list and `True` for a number,
//! so models come in through their JSON, and values from a request are checked by type.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};
use serde::de::DeserializeOwned;

use crate::config;
use crate::ecosystems::{BadSpec, baseline};
use crate::policy::{Operation, Requester};

/// An argument that is a pydantic model.
pub(super) struct Model<T>(pub T);

impl<T: DeserializeOwned> FromPyObject<'_, '_> for Model<T> {
    type Error = PyErr;

    fn extract(model: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let json = model.call_method0(intern!(model.py(), "model_dump_json"))?;
        Ok(Self(config::from_json(json.cast::<PyString>()?.to_str()?)?))
    }
}

/// From a `PermissionAuditContext`.
impl FromPyObject<'_, '_> for Requester {
    type Error = PyErr;

    fn extract(context: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let field =
            |key| context.getattr(key).map(|value| optional_name(&value).unwrap_or_default());
        Ok(Self {
            profile: field("profile")?,
            agent: field("agent")?,
            ak_session_id: field("ak_session_id")?,
            sandbox_session_id: field("sandbox_session_id")?,
        })
    }
}

/// The operation that the host calls `operation`, with the arguments in its `payload`.
pub(super) fn operation(
    operation: &Bound<'_, PyAny>,
    payload: &Bound<'_, PyAny>,
) -> PyResult<Operation> {
    let argument = |key| payload.call_method1(intern!(payload.py(), "get"), (key,));
    let (language, ecosystem, packages) =
        (argument("language")?, argument("ecosystem")?, argument("packages")?);
    Ok(Operation::new(
        &name(operation),
        optional_name(&language),
        optional_name(&ecosystem),
        || specs(&packages),
    ))
}

/// A request's package list.
pub(super) fn specs(packages: &Bound<'_, PyAny>) -> Result<Vec<String>, BadSpec> {
    let list =
        packages.cast::<PyList>().map_err(|_| baseline::rejected(0, baseline::NOT_A_LIST))?;
    baseline::check_count(list.len())?;
    let spec =
        |entry: Bound<'_, PyAny>| Some(entry.cast::<PyString>().ok()?.to_str().ok()?.to_owned());
    list.iter()
        .enumerate()
        .map(|(index, entry)| {
            spec(entry).ok_or_else(|| baseline::rejected(index, baseline::NOT_A_SPEC))
        })
        .collect()
}

/// A name from a request. Anything but a string becomes a name that nothing has.
pub(super) fn name(value: &Bound<'_, PyAny>) -> String {
    match value.cast::<PyString>() {
        Ok(text) => text.to_string_lossy().into_owned(),
        Err(_) => "<not a string>".into(),
    }
}

fn optional_name(value: &Bound<'_, PyAny>) -> Option<String> {
    (!value.is_none()).then(|| name(value))
}

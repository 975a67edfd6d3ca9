//! Reads Python values strictly. pythonize would take `"abc"` for a list and `True` for a number,
//! so models come in through their JSON, and values from a request are checked by type.

use std::sync::Arc;

use bytes::Bytes;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyList, PyString};
use serde::de::DeserializeOwned;

use super::errors::raised;
use crate::admission::{ApprovalRequest, Call, Clearance, JobId, ProjectCall};
use crate::config;
use crate::ecosystems::project::MAX_GROUPS;
use crate::ecosystems::{BadSpec, baseline};
use crate::policy::{Operation, Requester};
use crate::text::pattern;

/// An argument that is a pydantic model.
pub(super) struct Model<T>(pub T);

impl<T: DeserializeOwned> FromPyObject<'_, '_> for Model<T> {
    type Error = PyErr;

    fn extract(model: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let json = model.call_method0(intern!(model.py(), "model_dump_json"))?;
        Ok(Self(config::from_json(json.cast::<PyString>()?.to_str()?)?))
    }
}

/// From a `Requester` or a `PermissionAuditContext`.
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
            acting_user: field("acting_user").unwrap_or_default(),
        })
    }
}

/// The operation that the host calls `operation`, with the arguments in its `payload`.
pub(super) fn operation(
    operation: &Bound<'_, PyAny>,
    payload: &Bound<'_, PyAny>,
) -> PyResult<Operation> {
    let argument = |key| payload.call_method1(intern!(payload.py(), "get"), (key,));
    let language = argument("language")?;
    let ecosystem = argument("ecosystem")?;
    let packages = argument("packages")?;
    match Operation::new(
        &name(operation),
        optional_name(&language),
        optional_name(&ecosystem),
        || specs(&packages),
    ) {
        Operation::InstallProject { .. } => Ok(Call::InstallProject(project(payload)?).operation()),
        operation => Ok(operation),
    }
}

/// The same, with all its arguments.
pub(super) fn call(
    operation: &Bound<'_, PyAny>,
    payload: &Bound<'_, PyAny>,
) -> PyResult<Arc<Call>> {
    let operation = self::operation(operation, payload)?;
    let text = |key| payload.get_item(key)?.extract::<String>();
    let read = || {
        Ok(match operation.clone() {
            Operation::ExecuteCode { language } => {
                Call::ExecuteCode { language, source: text("code")? }
            }
            Operation::ExecuteCommand if payload.contains("job")? => {
                let id = JobId::new(text("job")?)?;
                match payload.contains("watch")? {
                    true => Call::WatchJob(id, config::from_json(&text("watch")?)?),
                    false => Call::StartJob(id, text("command")?),
                }
            }
            Operation::ExecuteCommand => Call::ExecuteCommand(text("command")?),
            Operation::InstallPackages { ecosystem, specs } => {
                let path =
                    payload.call_method1(intern!(payload.py(), "get"), ("path",))?.extract()?;
                Call::InstallPackages { ecosystem, specs, path }
            }
            Operation::InstallProject { .. } => Call::InstallProject(project(payload)?),
            Operation::UploadFile if payload.contains("edit")? => {
                let edit = payload.get_item("edit")?;
                let (old, new) =
                    (edit.get_item("old")?.extract()?, edit.get_item("new")?.extract()?);
                Call::EditFile { path: text("path")?, old, new }
            }
            Operation::UploadFile => {
                let content =
                    Bytes::from_owner(payload.get_item("content")?.extract::<PyBackedBytes>()?);
                match payload.contains("is_folder")? {
                    true => Call::UploadFolder { path: text("path")?, archive: content },
                    false => Call::UploadFile { path: text("path")?, content },
                }
            }
            Operation::DownloadFile if payload.contains("is_folder")? => Call::DownloadFolder {
                path: text("path")?,
                exclude: payload.get_item("exclude")?.extract()?,
            },
            Operation::DownloadFile => Call::DownloadFile(text("path")?),
            Operation::Destroy => Call::Destroy,
            Operation::Unknown(_) => {
                return Err(PyValueError::new_err("unknown sandbox operation"));
            }
        })
    };
    Ok(Arc::new(
        read().unwrap_or_else(|error| Call::Unreadable(operation, raised(payload.py(), error))),
    ))
}

/// What the sender of `payload` has had approved. Without that key, the worker asks the approver.
pub(super) fn clearance(payload: &Bound<'_, PyAny>) -> Clearance {
    let Ok(approved) = payload.get_item(intern!(payload.py(), "approved")) else {
        return Clearance::default();
    };
    let read =
        || PyResult::Ok((approved.get_item(0)?.extract()?, approved.get_item(1)?.extract()?));
    Clearance::from_sender(read().ok().map(|(ecosystem, packages)| ApprovalRequest {
        ecosystem,
        packages,
        is_partial: false,
    }))
}

/// What a result says must be approved before its call is made again, if anything.
pub(super) fn needs_approval(result: &Bound<'_, PyAny>) -> Option<ApprovalRequest> {
    result
        .getattr("needs_approval")
        .ok()?
        .extract::<Option<Model<_>>>()
        .ok()?
        .map(|Model(needed)| needed)
}

/// The arguments of `install_project` in its `payload`.
fn project(payload: &Bound<'_, PyAny>) -> PyResult<ProjectCall> {
    let argument = |key| payload.call_method1(intern!(payload.py(), "get"), (key,));
    let path = argument("path")?.extract::<String>().ok();
    let groups = argument("groups")?;
    let is_name = |group: &String| pattern!(r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$").is_match(group);
    let groups = match groups.cast::<PyList>() {
        Ok(list) if list.len() <= MAX_GROUPS => {
            list.extract::<Vec<String>>().ok().filter(|groups| groups.iter().all(is_name))
        }
        _ => groups.is_none().then(Vec::new),
    };
    let malformed = match (&path, &groups) {
        (None, _) => Some("path must be a string: a folder or a manifest in the workspace"),
        (_, None) => Some(
            "groups must be a list of at most 64 names, one in each entry, as in [\"dev\", \"test\"]",
        ),
        _ => None,
    };
    let path = path.unwrap_or_default();
    let groups = groups.unwrap_or_default();
    let ecosystem = optional_name(&argument("ecosystem")?);
    Ok(ProjectCall { path, ecosystem, groups, malformed })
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

pub(super) fn optional_name(value: &Bound<'_, PyAny>) -> Option<String> {
    (!value.is_none()).then(|| name(value))
}

/// A number of characters. One below zero is none.
pub(super) fn count(limit: isize) -> usize {
    limit.try_into().unwrap_or(0)
}

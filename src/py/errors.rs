//! Turns the crate's errors into the host's own exceptions.

use pyo3::exceptions::{PyFileNotFoundError, PyIsADirectoryError, PyValueError};
use pyo3::prelude::*;

use crate::error::Error;

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        Python::attach(|py| exception(py, error).unwrap_or_else(|failure| failure))
    }
}

fn exception(py: Python<'_>, error: Error) -> PyResult<PyErr> {
    let class = |name: &str| py.import("ak_sandbox.errors")?.getattr(name);
    let message = (error.to_string(),);
    Ok(PyErr::from_value(match error {
        Error::Invalid(_) => return Ok(PyValueError::new_err(message)),
        Error::FileNotFound(_) => return Ok(PyFileNotFoundError::new_err(message)),
        Error::IsADirectory(_) => return Ok(PyIsADirectoryError::new_err(message)),
        Error::Config(_) => class("SandboxConfigError")?.call1(message)?,
        Error::Policy(_) => class("SandboxPolicyError")?.call1(message)?,
        Error::Denied(_) => class("SandboxPermissionDeniedError")?.call1(message)?,
        Error::Provision(_) => class("SandboxProvisionError")?.call1(message)?,
        Error::Gone(_) => class("SandboxGoneError")?.call1(message)?,
        Error::Backend(_) | Error::Cancelled => class("SandboxError")?.call1(message)?,
        Error::Capability { subject, capability } => {
            class("SandboxCapabilityError")?.call1((subject, capability))?
        }
        Error::Timeout { stdout, stderr, cause, .. } => {
            let timeout = class("SandboxTimeoutError")?.call1(message)?;
            timeout.setattr("stdout", stdout)?;
            timeout.setattr("stderr", stderr)?;
            timeout
                .setattr("__cause__", cause.and_then(|cause| super::adapter::object(py, &cause)))?;
            timeout
        }
    }))
}

//! Turns the crate's errors into the host's own exceptions, and back.

use std::sync::Arc;

use pyo3::exceptions::asyncio::CancelledError;
use pyo3::exceptions::{PyFileNotFoundError, PyValueError};
use pyo3::prelude::*;

use super::adapter::object;
use crate::error::{Error, ErrorCode, Source};

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        Python::attach(|py| exception(py, &error).map_or_else(|failure| failure, Self::from_value))
    }
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let ours = |name: &str| py.import("ak_sandbox.errors")?.getattr(name);
    let problem = error.problem();
    let source = problem.and_then(|problem| problem.source.as_ref());
    if let Some(Source::Raised { exception, .. }) = source
        && let Some(raised) = object(py, exception)
    {
        if problem.is_none_or(|problem| problem.notices.is_empty()) {
            return Ok(raised);
        } else if raised.getattr("args")?.len()? == 1 {
            raised.setattr("args", (error.to_string(),))?;
            return Ok(raised);
        }
        // Its text is made from several arguments, so another exception has to carry the notices.
        let cause = Some(Source::Cause(Arc::clone(exception)));
        return self::exception(py, &error.clone().changed(|problem| problem.source = cause));
    }
    let message = (error.to_string(),);
    let made = match error {
        Error::Invalid(_) | Error::FileNotFound(_) | Error::IsADirectory(_) => {
            py.import("builtins")?.getattr(error.class())?.call1(message)?
        }
        // The task that awaits the call raises its own cancellation.
        Error::Cancelled => ours("SandboxError")?.call1(message)?,
        Error::Capability { subject, capability } => {
            ours(error.class())?.call1((subject, capability))?
        }
        _ => ours(error.class())?.call1(message)?,
    };
    made.setattr("code", error.code())?;
    made.setattr("hint", problem.and_then(|problem| problem.hint.as_ref()))?;
    if let Error::Timeout(problem) = error {
        let (stdout, stderr) = problem.output.clone().unwrap_or_default();
        made.setattr("stdout", stdout)?;
        made.setattr("stderr", stderr)?;
    }
    if let Some(Source::Cause(cause)) = source {
        made.setattr("__cause__", object(py, cause))?;
    }
    Ok(made)
}

/// An exception of Python code's, as an error of the kind that the core would have given.
pub(super) fn raised(py: Python<'_>, error: PyErr) -> Error {
    let exception = error.into_value(py).into_bound(py);
    let is = |name: &str| {
        let class = py.import("ak_sandbox.errors").and_then(|errors| errors.getattr(name));
        class.and_then(|class| exception.is_instance(&class)).unwrap_or(false)
    };
    let code = match () {
        () if exception.is_instance_of::<CancelledError>() => return Error::Cancelled,
        () if is("SandboxPermissionDeniedError") => ErrorCode::NotPermitted,
        () if is("SandboxTimeoutError") => ErrorCode::TimedOut,
        () if is("SandboxGoneError") => ErrorCode::Gone,
        () if is("CallInterruptedError") => ErrorCode::Interrupted,
        () if exception.is_instance_of::<PyValueError>() => ErrorCode::BadRequest,
        () if exception.is_instance_of::<PyFileNotFoundError>() => ErrorCode::FileNotFound,
        () => ErrorCode::BackendFailed,
    };
    let class = exception.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    let message =
        exception.str().map(|text| text.to_string_lossy().into_owned()).unwrap_or_default();
    let source = Source::Raised { class, exception: Arc::new(exception.into_any().unbind()) };
    code.error(message).changed(|problem| problem.source = Some(source))
}

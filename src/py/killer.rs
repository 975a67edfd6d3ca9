//! The killer's command lines, for providers written in Python.

use pyo3::prelude::*;

use crate::error::Result;
use crate::exec::killer::{self, KillScope};
use crate::exec::{KILL_TIMEOUT, MARKER_ENV, Marker};

/// Marks a call's processes, and kills them by that mark. The sandbox needs /bin/sh and /proc.
#[pyclass(frozen, subclass, module = "ak_sandbox")]
pub(super) struct ProcessKiller;

#[pymethods]
impl ProcessKiller {
    #[classattr]
    const MARKER_ENV: &'static str = MARKER_ENV;
    #[classattr]
    const KILL_TIMEOUT_SECONDS: f64 = KILL_TIMEOUT.as_secs_f64();

    #[new]
    fn new() -> Self {
        Self
    }

    /// A marker that no other call has.
    #[staticmethod]
    fn new_marker() -> String {
        Marker::fresh().as_str().to_owned()
    }

    /// The variables that mark a call. `wrap` also sets a mark that is harder to shed.
    #[staticmethod]
    fn environment(marker: &str) -> Result<std::collections::HashMap<&'static str, String>> {
        Ok([(MARKER_ENV, Marker::parse(marker)?.as_str().to_owned())].into())
    }

    /// The command line that runs `argv` with `marker`.
    #[staticmethod]
    fn wrap(argv: Vec<String>, marker: &str) -> Result<Vec<String>> {
        Ok(killer::launch("", &argv, &Marker::parse(marker)?))
    }

    /// The command line that kills what carries `marker`. It exits with 0 if none of it is left.
    #[staticmethod]
    fn argv(marker: &str) -> Result<Vec<String>> {
        Ok(killer::kill(&[Marker::parse(marker)?], KillScope::Marked))
    }
}

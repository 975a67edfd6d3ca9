//! The pure decisions. They run on the calling thread, so their log records do too.

use pyo3::prelude::*;
use pyo3::types::PyString;

use super::convert;
use crate::error::Result;
use crate::policy::{Policy, guard};
use crate::profile::{Profile, Settings};
use crate::text;

type Value<'py> = Bound<'py, PyAny>;

/// Raises, and writes the audit record, if `policy` does not permit the request.
#[pyfunction]
pub(super) fn check_permission(
    operation: Value<'_>,
    language: Option<Value<'_>>,
    ecosystem: Option<Value<'_>>,
    packages: Value<'_>,
    policy: &str,
    requester: [Value<'_>; 4],
) -> Result<()> {
    let [profile, agent, ak_session_id, sandbox_session_id] =
        requester.each_ref().map(convert::name);
    let (language, ecosystem) =
        (language.as_ref().map(convert::name), ecosystem.as_ref().map(convert::name));
    guard::check(
        &guard::Request {
            operation: &convert::name(&operation),
            language: language.as_deref(),
            ecosystem: ecosystem.as_deref(),
            packages: &convert::specs(&packages).unwrap_or_default(),
        },
        &convert::model(policy)?,
        &guard::Requester { profile, agent, ak_session_id, sandbox_session_id },
    )
}

/// Raises if the provider of `profile` cannot hold an install to `policy`.
#[pyfunction]
pub(super) fn check_install(
    profile: &str,
    policy: &str,
    packages: Value<'_>,
    ecosystem: &str,
) -> Result<()> {
    let install = convert::model::<Policy>(policy)?.package_install.unwrap_or_default();
    convert::model::<Profile>(profile)?.settings.check_install(
        &install,
        &convert::specs(&packages)?,
        ecosystem,
    )
}

/// The seconds that `operation` may take under `policy`.
#[pyfunction]
pub(super) fn effective_timeout(policy: &str, operation: &str) -> Result<f64> {
    Ok(convert::model::<Policy>(policy)?.effective_timeout(operation))
}

/// Raises if a provider block's keys are malformed or contradict each other.
#[pyfunction]
pub(super) fn check_settings(settings: &str) -> Result<()> {
    convert::model::<Settings>(settings)?.check()
}

/// Raises if a profile asks for something that cannot be honoured.
#[pyfunction]
pub(super) fn check_profile(profile: &str) -> Result<()> {
    convert::model::<Profile>(profile)?.check()
}

/// What to warn the operator of at start-up.
#[pyfunction]
pub(super) fn profile_warnings(profile: &str) -> Result<Vec<String>> {
    Ok(convert::model::<Profile>(profile)?.warnings())
}

/// What a stock worker would get wrong about a request, if anything.
#[pyfunction]
pub(super) fn needs_our_worker(
    profile: &str,
    operation: &str,
    ecosystem: &str,
) -> Result<Option<&'static str>> {
    Ok(convert::model::<Profile>(profile)?.needs_our_worker(operation, ecosystem))
}

/// Shortens `text` to `limit` characters, keeping its head and its tail.
#[pyfunction]
pub(super) fn clip(text: &Bound<'_, PyString>, limit: isize) -> String {
    text::clip(&text.to_string_lossy(), limit.try_into().unwrap_or(0)).into_owned()
}

/// A name from a request, made safe for a message or a log line.
#[pyfunction]
pub(super) fn printable(name: Value<'_>) -> String {
    text::name(&convert::name(&name))
}

//! Spec validation and installer command lines.

use pyo3::prelude::*;

use super::convert;
use crate::error::{Error, Result};
use crate::{config, ecosystems};

type Files = std::collections::BTreeMap<String, Vec<u8>>;

const SUBJECT: &str = "PackageInstaller";

/// Raises `ValueError` unless `packages` passes the baseline and any built-in rule.
#[pyfunction]
pub(super) fn validate_specs(
    packages: &Bound<'_, PyAny>,
    ecosystem: &Bound<'_, PyAny>,
) -> Result<()> {
    Ok(ecosystems::validate(&convert::specs(packages)?, &convert::name(ecosystem))?)
}

/// The normalised names that accepted specs ask for. Another ecosystem's specs are left as they are.
#[pyfunction]
pub(super) fn package_names(packages: Vec<String>, ecosystem: &str) -> Vec<String> {
    let Some(ecosystem) = ecosystems::named(ecosystem) else { return packages };
    packages
        .iter()
        .filter_map(|spec| Some(ecosystem.normalise(ecosystem.parse_spec(spec).ok()?.name)))
        .collect()
}

/// A tiny package's name, code that loads it, and the files of a registry at `url` that has it.
#[pyfunction]
pub(super) fn sample_registry(
    ecosystem: &str,
    url: &str,
) -> PyResult<(&'static str, &'static str, Files)> {
    let ecosystem =
        ecosystems::named(ecosystem).ok_or_else(|| Error::capability(SUBJECT, ecosystem))?;
    let sample = ecosystem.tooling().sample(url)?;
    Ok((sample.name, sample.code, sample.files))
}

/// The operator's installers.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Installer(ecosystems::Installer);

#[pymethods]
impl Installer {
    #[new]
    fn new(installers: &str) -> Result<Self> {
        let installer: ecosystems::Installer = config::from_json(installers)?;
        installer.check()?;
        Ok(Self(installer))
    }

    /// The declared ecosystems.
    #[getter]
    fn ecosystems(&self) -> Vec<&str> {
        self.0.ecosystems().collect()
    }

    /// Raises unless `ecosystem` is declared.
    fn require(&self, ecosystem: &Bound<'_, PyAny>) -> Result<()> {
        self.0.prefix(&convert::name(ecosystem), SUBJECT).map(drop)
    }

    /// The installer and one argument for each spec.
    fn argv(&self, packages: &Bound<'_, PyAny>, ecosystem: &str) -> Result<Vec<String>> {
        self.0.argv(&convert::specs(packages)?, ecosystem, SUBJECT)
    }

    /// `argv`, quoted for a POSIX shell.
    fn command(&self, packages: &Bound<'_, PyAny>, ecosystem: &str) -> Result<String> {
        ecosystems::shell_command(&self.argv(packages, ecosystem)?)
    }
}

//! The `ak_sandbox._native` module. Nothing outside this folder knows of Python.

mod adapter;
mod audit;
mod convert;
mod decisions;
mod errors;
mod installer;
mod killer;
mod logging;
mod profile;
mod provider;
mod rule;
mod runtime;
mod sandbox;
mod spans;
mod text;

use pyo3::prelude::*;

#[pymodule(name = "_native", gil_used = true)]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::audit::{AuditContext, AuditLog};
    #[pymodule_export]
    use super::decisions::{Decision, authorize, time_limit};
    #[pymodule_export]
    use super::installer::{Installer, package_names, sample_registry, validate_specs};
    #[pymodule_export]
    use super::killer::ProcessKiller;
    #[pymodule_export]
    use super::profile::{
        Enforcement, Profile, bubblewrap_programs, can_limit_resources, check_export,
        check_install_policy, check_settings, defaults,
    };
    #[pymodule_export]
    use super::provider::Provider;
    #[pymodule_export]
    use super::rule::RuleAnswer;
    #[pymodule_export]
    use super::runtime::{Cancellation, shut_down};
    #[pymodule_export]
    use super::sandbox::Sandbox;
    #[pymodule_export]
    use super::text::{canonical_ecosystem, canonical_language, clip, printable};

    #[pymodule_export]
    use super::adapter::Answers;

    #[pymodule_export]
    const E2B_TEMPLATE_WITHOUT_KERNEL: &str = crate::providers::cloud::e2b::TEMPLATE_WITHOUT_KERNEL;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::logging::install();
        module.add(
            "ECOSYSTEMS",
            Vec::from_iter(crate::ecosystems::ALL.iter().map(|known| known.name())),
        )?;
        module.add(
            "OSV_ECOSYSTEMS",
            std::collections::BTreeMap::from_iter(
                crate::ecosystems::ALL.iter().map(|known| (known.name(), known.osv_name())),
            ),
        )?;
        let atexit = module.py().import("atexit")?;
        atexit.call_method1("register", (module.getattr("shut_down")?,)).map(drop)
    }
}

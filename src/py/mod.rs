//! The `ak_sandbox._native` module. Nothing outside this folder knows of Python.

mod adapter;
mod audit;
mod convert;
mod decisions;
mod engine;
mod errors;
mod hooks;
mod installer;
mod inventory;
mod killer;
mod logging;
mod profile;
mod provider;
mod reply;
mod runtime;
mod sandbox;
mod shared;
mod spans;
mod submit;
mod suppliers;
mod text;
mod wakeups;
mod work;

use pyo3::prelude::*;

#[pymodule(name = "_native", gil_used = true)]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::audit::{AuditContext, AuditLog};
    #[pymodule_export]
    use super::decisions::{Decision, authorize, is_idle, search_interval, time_limit};
    #[pymodule_export]
    use super::engine::{Engine, raise_destroyed};
    #[pymodule_export]
    use super::hooks::RuleAnswer;
    #[pymodule_export]
    use super::installer::{Installer, package_names, sample_registry, validate_specs};
    #[pymodule_export]
    use super::inventory::{inventory, revocations, revoke};
    #[pymodule_export]
    use super::killer::ProcessKiller;
    #[pymodule_export]
    use super::profile::{
        Enforcement, Profile, bubblewrap_programs, capabilities, check_export,
        check_install_policy, check_settings, default_state_dir, defaults, require_state_dir,
        seconds_in,
    };
    #[pymodule_export]
    use super::provider::Provider;
    #[pymodule_export]
    use super::reply::{
        clip_reply, fit_install, fit_reply, fit_storage, page_output, view_file, without_colours,
    };
    #[pymodule_export]
    use super::runtime::{Cancellation, shut_down};
    #[pymodule_export]
    use super::sandbox::{Admitted, Sandbox};
    #[pymodule_export]
    use super::shared::{SharedFiles, safe_name};
    #[pymodule_export]
    use super::submit::submit;
    #[pymodule_export]
    use super::text::{
        canonical_ecosystem, canonical_language, clip, edit_text, printable, session_name,
    };
    #[pymodule_export]
    use super::wakeups::Wakeups;
    #[pymodule_export]
    use super::work::Work;

    #[pymodule_export]
    use super::adapter::Answers;

    #[pymodule_export]
    const BACKSTOP_GRACE_SECONDS: f64 = crate::engine::BACKSTOP_GRACE_SECONDS;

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
                (crate::ecosystems::ALL.iter())
                    .filter_map(|known| Some((known.name(), known.osv_name()?))),
            ),
        )?;
        let atexit = module.py().import("atexit")?;
        atexit.call_method1("register", (module.getattr("shut_down")?,)).map(drop)
    }
}

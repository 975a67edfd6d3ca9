//! Which requests a stock queue worker would carry out differently from what the profile says.

use serde::Serialize;
use serde_json::json;

use super::Operation;
use crate::config::{Callers, InstallPolicy, Profile, Settings, Shell};
use crate::ecosystems;

/// The keys of `package_install` that a stock worker honours. Any other that is set needs our worker.
const HONOURED_POLICY_KEYS: [&str; 2] = ["ecosystems", "timeout"];
/// Provider keys that a stock worker may ignore: they are tuning, or only installs depend on them.
/// Any other that is set needs our worker, so a new key is safe until it is listed here.
const IGNORABLE_SETTINGS: [&str; 20] = [
    "inherit_env",
    "package_store",
    "warm_pool",
    "package_installers",
    "package_rules",
    "package_registries",
    "package_advisories",
    "package_cache_dir",
    "package_cache_bytes",
    "max_package_bytes",
    "max_install_bytes",
    "language_runtimes",
    "shell",
    "resident_runner",
    "runner_idle_timeout",
    "runner_max_age",
    "max_output_bytes",
    "max_file_bytes",
    "max_jobs",
    "job_timeout",
];

/// What a stock worker would get wrong about `operation`, or `None` if it may serve it.
///
/// `stock` is the default block of the profile's provider, which is how a stock worker behaves.
pub fn needs_our_worker(
    operation: &Operation,
    profile: &Profile,
    stock: &Settings,
) -> Option<String> {
    let by_setting =
        || required_keys(profile, stock).first().map(|key| format!("a profile with {key}"));
    match operation {
        Operation::Destroy => None,
        Operation::ExecuteCode { .. }
        | Operation::ExecuteCommand
        | Operation::UploadFile
        | Operation::DownloadFile => by_setting(),
        Operation::InstallPackages { ecosystem, .. } => {
            by_setting().or_else(|| about_install(ecosystem, profile, stock).map(String::from))
        }
        Operation::InstallProject { .. } => Some("install_project".into()),
        Operation::Unknown(_) => Some("this operation".into()),
    }
}

/// The keys of a profile and of its provider's block that a worker must not ignore.
pub fn required_keys(profile: &Profile, stock: &Settings) -> Vec<String> {
    let mut settings = Settings::clone(&profile.settings);
    // A stock worker mounts the token too.
    settings.automount_service_account_token.take_if(|is_mounted| *is_mounted);
    let mut keys = changed_keys(&settings, stock, &IGNORABLE_SETTINGS);
    keys.extend(matches!(settings.shell, Shell::Argv(_)).then(|| "shell".into()));
    keys.extend(profile.retain.iter().map(|_| "retain".into()));
    keys.extend(changed_keys(&profile.callers, &Callers::default(), &[]));
    keys
}

fn about_install(ecosystem: &str, profile: &Profile, stock: &Settings) -> Option<&'static str> {
    let settings = &profile.settings;
    let stock_installer = stock.package_installers.get(ecosystem);
    let has_rules = |install: &InstallPolicy| {
        let idle = install
            .keys_by_ecosystem(ecosystem)
            .map(|(key, has_effect)| if has_effect { "" } else { key });
        !changed_keys(install, &InstallPolicy::default(), &[HONOURED_POLICY_KEYS, idle].concat())
            .is_empty()
    };
    if ecosystem != ecosystems::DEFAULT {
        Some("an install outside the python ecosystem")
    } else if stock_installer.is_none()
        || settings.package_installers.get(ecosystem) != stock_installer
    {
        Some("an install with the profile's own installer")
    } else if settings.has_gateway(ecosystem) {
        Some("an install through the registry gateway")
    } else if settings.package_rules.contains_key(ecosystem)
        || profile.policy.package_install.iter().any(has_rules)
    {
        Some("an install under the profile's package rules")
    } else {
        None
    }
}

fn changed_keys<T: Serialize>(block: &T, defaults: &T, except: &[&str]) -> Vec<String> {
    let block = json!(block);
    let defaults = json!(defaults);
    let is_changed = |(key, value): &(&String, _)| {
        !except.contains(&key.as_str()) && defaults.get(key) != Some(*value)
    };
    block.as_object().into_iter().flatten().filter(is_changed).map(|(key, _)| key.clone()).collect()
}

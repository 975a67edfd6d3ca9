//! Keeps a local sandbox's installs inside its directory, away from the application's interpreter.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::process::Command;
use wildmatch::WildMatch;

use crate::config::{Policy, Registries, Settings};
use crate::ecosystems::python;
use crate::exec::Program;
use crate::guest::GuestProgram;
use crate::policy::{Claim, Standing};

/// Names the sandbox that a process belongs to, so that destroying it can end the process.
pub(super) const SANDBOX_ENV: &str = "AK_SANDBOX_DIRECTORY";

/// In the environment, since the home folder is the application's. `places.py` has it too.
const OWN_FOLDER: &str = "ak-sandbox";

/// What programs get of the application's variables, beside `inherit_env`: the paths, the locale, proxies and certificates.
const INHERITED: &str = "PATH HOME LANG LANGUAGE LC_* TZ http_proxy https_proxy all_proxy no_proxy HTTP_PROXY HTTPS_PROXY \
    ALL_PROXY NO_PROXY SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS PIP_CERT";
/// An installer with no gateway also gets its own settings. Without the one that names a private index, it would take a
/// public package of the same name.
const INSTALLER_SETTINGS: &str = "PIP_* UV_* npm_config_* NPM_CONFIG_*";

/// Inherited, these would send an install or an import somewhere else.
const REDIRECTING_VARIABLES: [&str; 18] = [
    "PYTHONHOME",
    "PYTHONPATH",
    "PIP_PREFIX",
    "PIP_PYTHON",
    "PIP_ROOT",
    "PIP_TARGET",
    "PIP_USER",
    "UV_PROJECT_ENVIRONMENT",
    "UV_PYTHON",
    "UV_SYSTEM_PYTHON",
    "NPM_CONFIG_GLOBAL",
    "NPM_CONFIG_LOCATION",
    "NPM_CONFIG_PREFIX",
    "npm_config_global",
    "npm_config_local_prefix",
    "npm_config_location",
    "npm_config_prefix",
    "NODE_PATH",
];

/// Where, and with which interpreter, a sandbox's programs run.
#[derive(Debug, Clone)]
pub(super) struct Environment {
    directory: PathBuf,
    interpreter: String,
    git_config: Option<String>,
    /// Set once the operator declares an installer.
    venv: Option<PathBuf>,
    settings: Arc<Settings>,
}

impl Environment {
    pub(super) fn new(directory: &Path, config: &super::Config, settings: Arc<Settings>) -> Self {
        let installs = settings.package_installers.ecosystems().next().is_some();
        Self {
            directory: directory.to_owned(),
            interpreter: config.interpreter.clone(),
            git_config: config.git_config.clone(),
            venv: installs.then(|| directory.join(".venv")),
            settings,
        }
    }

    pub(super) fn directory(&self) -> &Path {
        &self.directory
    }

    /// The sandbox's own interpreter.
    pub(super) fn python(&self) -> String {
        match &self.venv {
            Some(venv) => venv.join("bin/python").to_string_lossy().into_owned(),
            None => self.interpreter.clone(),
        }
    }

    /// The environment of the last project that was installed, if it is still there.
    fn project(&self) -> Option<PathBuf> {
        let project =
            std::fs::read_link(self.venv.as_ref()?.join(OWN_FOLDER).join("project")).ok()?;
        project.join("bin/python").exists().then_some(project)
    }

    /// The interpreter that runs the agent's Python code.
    pub(super) fn agents_python(&self) -> String {
        self.project().map_or_else(
            || self.python(),
            |project| project.join("bin/python").to_string_lossy().into_owned(),
        )
    }

    /// The program that makes the environment, if that is missing or the agent has broken it.
    ///
    /// Without this check, `pip` would be the next one on `PATH`: the application's.
    pub(super) fn repair(&self) -> Option<Program> {
        let venv = self.venv.as_ref()?;
        let parts = ["bin/python", "bin/pip", "pyvenv.cfg", "../node_modules"];
        (!parts.iter().all(|part| venv.join(part).exists())).then(|| {
            let script = GuestProgram("local_environment").source();
            Program::new([&self.interpreter, "-I", "-c", &script, &venv.to_string_lossy()])
        })
    }

    /// An installer, aimed at the sandbox even if it is the application's own pip or uv.
    pub(super) fn installer(&self, mut program: Program) -> Program {
        if !program.needs_runner {
            let patterns = Vec::from_iter(INSTALLER_SETTINGS.split_whitespace());
            let settings = variables_like(&patterns).filter_map(|(name, value)| {
                Some((name.into_string().ok()?, value.into_string().ok()?))
            });
            program.env.splice(
                ..0,
                settings.filter(|(name, _)| !REDIRECTING_VARIABLES.contains(&name.as_str())),
            );
        }
        // First, since an install into a project's environment has its own.
        let own =
            [("PIP_PYTHON", self.python()), ("UV_PYTHON", self.python()), ("PIP_USER", "0".into())];
        program.env.splice(..0, own.map(|(name, value)| (name.into(), value)));
        python::without_working_directory(&mut program.argv);
        program
    }

    /// Sets the directory and the variables that `command` runs with.
    pub(super) fn apply(&self, command: &mut Command, program: &Program) {
        let listed = self.settings.inherit_env.iter().map(String::as_str);
        let patterns = Vec::from_iter(INHERITED.split_whitespace().chain(listed));
        let git = self.git_config.iter().map(|path| ("GIT_CONFIG_SYSTEM", path));
        command.env_clear().envs(git).envs(variables_like(&patterns));
        command.current_dir(self.directory.join(&program.folder)).env(SANDBOX_ENV, &self.directory);
        let Some(venv) = &self.venv else { return };
        for variable in REDIRECTING_VARIABLES {
            command.env_remove(variable);
        }
        // A pattern may cover a login, in a variable that the config names or in the config's own.
        let registries = &self.settings.package_registries;
        for variable in registries
            .values()
            .flat_map(Registries::as_slice)
            .filter_map(|registry| registry.credentials_env.as_ref())
        {
            command.env_remove(variable);
        }
        let advisories = self.settings.package_advisories.as_ref().and_then(|source| source.api());
        if let Some(variable) = advisories.and_then(|api| api.credentials_env) {
            command.env_remove(variable);
        }
        for (variable, _) in std::env::vars_os().filter(|_| !registries.is_empty()) {
            let name = variable.to_string_lossy().to_uppercase();
            if name == "AK_SANDBOX" || name.starts_with("AK_SANDBOX__") {
                command.env_remove(variable);
            }
        }
        let mut path = OsString::new();
        let tools = Some(venv.join(OWN_FOLDER)).filter(|own| own.join("bin").is_dir());
        for first in tools.into_iter().chain(self.project()).filter(|_| program.is_agents) {
            path.push(first.join("bin"));
            path.push(":");
        }
        path.push(venv.join("bin"));
        path.push(":");
        path.push(std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into()));
        path.push(":");
        path.push(self.directory.join("node_modules/.bin"));
        command.env("VIRTUAL_ENV", venv).env("PATH", path);
    }
}

/// The application's variables whose names match one of `patterns`.
fn variables_like(patterns: &[&str]) -> impl Iterator<Item = (OsString, OsString)> + use<> {
    let patterns = Vec::from_iter(patterns.iter().map(|pattern| WildMatch::new(pattern)));
    std::env::vars_os().filter(move |(name, _)| {
        name.to_str().is_some_and(|name| patterns.iter().any(|pattern| pattern.matches(name)))
    })
}

/// What `check` says of `inherit_env`.
pub(super) fn claims(settings: &Settings, _: &Policy) -> Vec<Claim> {
    let listed =
        Vec::from_iter(settings.inherit_env.iter().map(|name| crate::text::name(name))).join(", ");
    let text = format!("inherit_env: programs get the application's [{listed}]");
    Vec::from_iter((!listed.is_empty()).then(|| Claim::new(Standing::Open, text)))
}

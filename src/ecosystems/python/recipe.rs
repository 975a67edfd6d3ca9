//! Builds a source archive into a wheel, by PEP 517. `python_build.py` calls the backend.

use serde::Deserialize;
use serde_json::json;

use super::{normalise, spec, versions};
use crate::ecosystems::recipe::Recipe;
use crate::ecosystems::registry::{Dependency, Platform};
use crate::ecosystems::system::RUNTIME;
use crate::guest::GuestProgram;
use crate::text::pattern;

pub(super) struct Pep517;

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Document {
    build_system: Option<BuildSystem>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct BuildSystem {
    requires: Option<Vec<String>>,
    build_backend: Option<String>,
    backend_path: Vec<String>,
}

impl Recipe for Pep517 {
    fn driver_program(&self) -> GuestProgram {
        GuestProgram("python_build")
    }

    fn target(&self, platform: &Platform) -> Platform {
        let keys = ["python_full_version", "abi_tag", "platform_machine", "glibc", RUNTIME];
        keys.iter()
            .filter_map(|key| platform.get_key_value(*key))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    fn prepare(&self, manifest: &str) -> Result<(Vec<String>, serde_json::Value), &'static str> {
        let document: Document =
            toml::from_str(manifest).map_err(|_| "its pyproject.toml cannot be read")?;
        let BuildSystem { requires, build_backend, backend_path } =
            document.build_system.unwrap_or_default();
        let name = build_backend.unwrap_or_else(|| "setuptools.build_meta:__legacy__".into());
        Ok((
            requires.unwrap_or_else(|| vec!["setuptools>=40.8.0".into()]),
            json!({"name": name, "path": backend_path}),
        ))
    }

    fn spec(&self, tool: &Dependency) -> String {
        spec::write(&tool.name, &tool.extras, tool.range.trim_end_matches(','))
    }

    /// The operator's options say where the agent's packages go, which would contradict `--target`.
    fn installer(&self, prefix: &[String], folder: &str) -> Vec<String> {
        let end = prefix
            .iter()
            .position(|token| token == "install")
            .map_or(prefix.len(), |verb| verb + 1);
        prefix.iter().take(end).cloned().chain([format!("--target={folder}")]).collect()
    }

    fn is_release(&self, filename: &str, name: &str, version: &str) -> bool {
        let mut parts = filename.split('-');
        parts.next().is_some_and(|built| normalise(built) == name)
            && parts.next().is_some_and(|built| versions::key(built) == versions::key(version))
    }

    fn cause(&self, output: &str) -> &'static str {
        let causes = [
            (
                pattern!(r"No space left on device"),
                "it needs more room than a build has; the operator can raise workspace_mb",
            ),
            (
                pattern!(
                    r"(?i)(gcc|g\+\+|\bcc|c\+\+|clang|gfortran|cargo|rustc|cmake)\W.{0,60}(no such file|not found|not installed)|no such file or directory: '\S*(cc|\+\+|cargo|cmake)'|unknown compiler|(find|no) .{0,20}compiler"
                ),
                "the image has no compiler for it; the operator can add one",
            ),
            (
                pattern!(r"\.h(pp)?: No such file|pkg-config|pg_config|cannot find -l"),
                "the image lacks a library or its headers; the operator can add them",
            ),
            (
                pattern!(
                    r"name resolution|Name or service not known|Network is unreachable|URLError|Could not resolve host"
                ),
                "it tries to download something, and a build has no network",
            ),
            (pattern!(r"SyntaxError|use_2to3"), "it was written for another version of Python"),
            (
                pattern!(r"ModuleNotFoundError|ImportError"),
                "it imports something that it does not declare as needed to build",
            ),
        ];
        causes
            .into_iter()
            .find(|(sign, _)| sign.is_match(output))
            .map_or("its own build script reported an error", |(_, cause)| cause)
    }
}

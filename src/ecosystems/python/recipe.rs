//! Builds a source archive into a wheel, by PEP 517. `python_build.py` calls the backend.

use serde::Deserialize;
use serde_json::json;
use url::Url;

use super::{index, normalise, spec, versions};
use crate::ecosystems::recipe::{Recipe, Source};
use crate::ecosystems::registry::{Dependency, Platform, RegistryFile};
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

    fn lock_program(&self) -> GuestProgram {
        GuestProgram("python_locks")
    }

    fn package_of(&self, filename: &str) -> String {
        normalise(filename.split('-').next().unwrap_or_default())
    }

    fn source(&self, file: &RegistryFile, base: &Url) -> Option<Source> {
        Some(Source {
            file: file.archive.clone()?,
            url: index::plain_address(file, base),
            hash: file.hashes.first()?.joined_by(':'),
        })
    }

    fn cause(&self, output: &str, system: Option<&str>) -> String {
        let remedy = system.map_or("the operator can add that".into(), |name| {
            format!("install that with install_packages and ecosystem={name:?}, and try again")
        });
        let causes = [
            (
                pattern!(r"No space left on device"),
                "it needs more room than a build has; the operator can raise workspace_mb",
            ),
            (
                pattern!(
                    r"(?i)(gcc|g\+\+|\bcc|c\+\+|clang|gfortran|cargo|rustc|cmake)\W.{0,60}(no such file|not found|not installed)|no such file or directory: '\S*(cc|\+\+|cargo|cmake)'|unknown compiler|(find|no) .{0,20}compiler"
                ),
                &format!("the image has no compiler for it; {remedy}"),
            ),
            (
                pattern!(r"\.h(pp)?: No such file|pkg-config|pg_config|cannot find -l"),
                &format!("the image lacks a library or its headers; {remedy}"),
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
            .into()
    }
}

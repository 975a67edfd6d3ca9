//! How an ecosystem's source archives are built, in a sandbox that is then thrown away.

use serde::{Deserialize, Serialize};
use url::Url;

use super::registry::{Dependency, Platform, RegistryFile};
use crate::guest::GuestProgram;

/// One ecosystem's builds.
pub trait Recipe: Send + Sync {
    /// A Python program that reads a `runtime` and a [`Phase`] as its `request` on its input, and prints a [`Progress`]. The build's own output is its errors.
    fn driver_program(&self) -> GuestProgram;

    /// The facts of `platform` that decide whether what was built on it works on another.
    fn target(&self, platform: &Platform) -> Platform;

    /// What the archive's `manifest` says is needed to build it, and what the driver must be told.
    fn prepare(&self, manifest: &str) -> Result<(Vec<String>, serde_json::Value), &'static str>;

    /// The spec that asks for `tool`.
    fn spec(&self, tool: &Dependency) -> String;

    /// The installer that puts build tools in `folder`, given the operator's.
    fn installer(&self, prefix: &[String], folder: &str) -> Vec<String>;

    /// Whether the file that was built, by its name, is that release.
    fn is_release(&self, filename: &str, name: &str, version: &str) -> bool;

    /// A Python program that puts source archives in the place of built files in the workspace's lock files, and prints
    /// the names of the built files that those still have. It reads `sources`, a [`Source`] by each built file's name,
    /// and `hashes`, which pairs a built file's with its archive's.
    fn lock_program(&self) -> GuestProgram;

    /// The package that the built file called `filename` is of.
    fn package_of(&self, filename: &str) -> String;

    /// What `file` is built from, whose page is at `base`.
    fn source(&self, file: &RegistryFile, base: &Url) -> Option<Source>;

    /// The likely cause of a failure, by the end of the build's `output`. The agent may install tools from the ecosystem `system`.
    fn cause(&self, output: &str, system: Option<&str>) -> String;
}

/// A source archive, as a lock file names it.
#[derive(Debug, Serialize)]
pub struct Source {
    /// Its name.
    pub file: String,
    /// Its address, unless that is beside its page.
    pub url: Option<String>,
    /// Its hash, after the algorithm and a colon.
    pub hash: String,
}

/// What the driver is told to do. Files travel in numbered parts, so that neither side holds a whole one.
#[derive(Debug, Serialize)]
#[serde(tag = "phase", rename_all = "snake_case")]
pub enum Phase<'a> {
    /// Unpack `in/0`, `in/1` and so on, and give the `manifest`.
    Unpack {
        /// The archive's name.
        filename: &'a str,
    },
    /// Give what the build `requires` beyond its manifest.
    Ask {
        /// From [`Recipe::prepare`].
        backend: &'a serde_json::Value,
    },
    /// Build, write the result as `out/0`, `out/1` and so on, and give its `filename` and its `parts`.
    Build {
        /// From [`Recipe::prepare`].
        backend: &'a serde_json::Value,
        /// The size of a part.
        part_bytes: usize,
    },
}

/// The driver's answer. The package's code may have written it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The archive's manifest, or nothing.
    pub manifest: String,
    /// More build tools.
    pub requires: Vec<String>,
    /// The name of what was built.
    pub filename: String,
    /// How many parts it is in.
    pub parts: usize,
}

//! `bubblewrap`: a directory for each sandbox, and namespaces round its processes. It needs no daemon.

mod attachments;
mod cgroup;
mod diagnosis;
mod directory;
mod exec;
mod launch;
mod mounts;
mod provider;
mod seccomp;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use serde::Deserialize;

use self::provider::BubblewrapProvider;
use super::Backend;
use super::container::Limits;
use crate::config::{Policy, Settings};
use crate::error::{ErrorCode, Result};
use crate::guest::GuestProgram;
use crate::policy::Capabilities;
use crate::policy::{Claim, Gap, Standing};

/// The `bubblewrap` backend.
pub static BACKEND: Backend = Backend {
    name: "bubblewrap",
    default_settings: || Settings {
        hardened: true,
        proxies_open_egress: true,
        ..Settings::default()
    },
    declares: |settings| Capabilities::of_containers("os_policy", settings),
    can_limit_resources,
    has_own_env: false,
    has_builds: true,
    has_jobs: true,
    has_proxy: true,
    gaps: Gap::without_proxy,
    claims,
    build: |parts| {
        let config: Config = parts.config()?;
        config.check()?;
        Ok(Arc::new(BubblewrapProvider::new(Arc::new(config), Arc::clone(&parts.settings))))
    },
};

/// The `bubblewrap` block, less the keys in [`Settings`], and what the application tells the provider about itself.
#[derive(Debug, Deserialize)]
struct Config {
    /// Where sandboxes' directories are.
    workdir: Option<PathBuf>,
    /// More of the machine that sandboxes may read.
    read_only_paths: Vec<PathBuf>,
    python: Python,
    /// The application's own folders, which are hidden even if they lie among the system's.
    private_paths: Vec<PathBuf>,
    /// The profile's `idle_timeout`.
    #[serde(default)]
    idle_timeout: i64,
    /// What tells this profile's directories from other deployments'.
    #[serde(default)]
    identity_labels: BTreeMap<String, String>,
}

/// The interpreter that the application's environment was made from.
#[derive(Debug, Deserialize)]
struct Python {
    executable: PathBuf,
    prefix: PathBuf,
    /// Its standard library.
    library: PathBuf,
    /// The folder of its packages, where the sandbox has only pip.
    packages: Option<PathBuf>,
    /// pip's folders, or its wheel.
    pip: Vec<PathBuf>,
    /// Each of [`PROGRAMS`] as this Python compiled it: its magic number, and then the marshalled code.
    #[serde(rename = "bubblewrap_init", deserialize_with = "from_hex")]
    init: Bytes,
    #[serde(deserialize_with = "from_hex")]
    runner: Bytes,
    #[serde(deserialize_with = "from_hex")]
    link: Bytes,
}

/// The programs that every sandbox starts with. To compile them there would take a fifth of its start.
pub const PROGRAMS: [GuestProgram; 3] =
    [GuestProgram("bubblewrap_init"), crate::runner::LINK, crate::runner::RUNNER];

fn from_hex<'de, D: serde::Deserializer<'de>>(field: D) -> Result<Bytes, D::Error> {
    hex::decode(String::deserialize(field)?).map(Bytes::from).map_err(serde::de::Error::custom)
}

impl Config {
    fn check(&self) -> Result<()> {
        for path in &self.read_only_paths {
            if !path.is_absolute() || path.parent().is_none() {
                return Err(ErrorCode::BadConfig.error(format!(
                    "read_only_paths takes absolute paths below the root, and {path:?} is not one"
                )));
            }
            if let Some(own) = mounts::covered_by(path) {
                return Err(ErrorCode::BadConfig.error(format!(
                    "{path:?}, under read_only_paths, would cover the sandbox's own {}, so list only \
                     the other files or folders that it needs",
                    own.display()
                )));
            }
        }
        Ok(())
    }

    /// Not the temporary directory, which a restart or a service's private one would empty.
    fn workdir(&self) -> PathBuf {
        let default = || match crate::state::default_dir() {
            Some(state) => state.join("sandboxes"),
            None => format!("/var/tmp/ak-sandboxes-{}", rustix::process::geteuid().as_raw()).into(),
        };
        let workdir = self.workdir.clone().unwrap_or_else(default);
        std::path::absolute(&workdir).unwrap_or(workdir)
    }
}

/// Whether this process can limit a sandbox's memory and CPU.
pub fn can_limit_resources() -> bool {
    cgroup::Parents::find().is_some()
}

fn claims(settings: &Settings, policy: &Policy) -> Vec<Claim> {
    let limits = Limits::new(settings, policy);
    let variables =
        Vec::from_iter(settings.env.keys().map(|name| crate::text::name(name))).join(", ");
    let enforced = [
        Some("a user that is not root, no capabilities, a seccomp filter, and of this machine only its programs and any read_only_paths".into()),
        Some(format!("pids_limit: {}", limits.pids.unwrap_or(Settings::DEFAULT_PIDS))),
        (!limits.has_network).then(|| "a network of its own, apart from this machine's and from other sandboxes".into()),
        Some("a reserve on the disk of workdir, which a sandbox is stopped from writing into".into()),
        (!variables.is_empty()).then(|| format!("env, in new sandboxes: {variables}")),
    ];
    let open = [
        limits.has_network
            .then_some("network: host lets a sandbox reach this machine's loopback, and every server that another sandbox starts"),
        match can_limit_resources() {
            true => limits.memory_mb.is_none().then_some("memory is not limited; set policy.memory_mb"),
            false => Some("memory and CPU cannot be limited, since this user has no control group to make others in"),
        },
    ];
    let enforced =
        enforced.into_iter().flatten().map(|text: String| Claim::new(Standing::Enforced, text));
    enforced
        .chain(open.into_iter().flatten().map(|text| Claim::new(Standing::Open, text)))
        .collect()
}

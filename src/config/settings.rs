//! The keys that provider blocks have in common.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Deserializer, Serialize};

use super::{AdvisorySource, Registries, Secret, range};
use crate::ecosystems::{Installer, check_prefixes};
use crate::error::{ErrorCode, Result};
use crate::text::{self, pattern};

const MEBIBYTE: u64 = 1024 * 1024;
const MAX_WARM_POOL: u64 = 256;
const BUILD_WORKSPACE_MB: i64 = 2048;

/// The `shell` key.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, Serialize)]
#[serde(untagged)]
pub enum Shell {
    /// Whether the image has /bin/sh.
    Present(bool),
    /// It has, and commands are appended to this argv.
    Argv(Vec<String>),
}

/// Models write for bash. The runner's `surroundings.py` makes the same choice, and so saves a process.
/// With no `SHELL`, bash looks the user's login shell up, which takes an eighth of its start and may give `nologin`.
const BASH_OR_SH: &str = r#"[ -x /bin/bash ] && set -- "$1" /bin/bash || set -- "$1" /bin/sh; export SHELL="${SHELL:-$2}"; exec "$2" -c "$1""#;

impl Shell {
    /// Whether the image has /bin/sh.
    pub fn is_present(&self) -> bool {
        *self != Self::Present(false)
    }

    /// What a command is appended to.
    pub fn argv(&self) -> Vec<String> {
        match self {
            Self::Present(_) => ["/bin/sh", "-c", BASH_OR_SH, "ak-shell"].map(String::from).into(),
            Self::Argv(argv) => argv.clone(),
        }
    }
}

/// The `network_policy` key of a Kubernetes block.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(from = "Option<bool>")]
pub enum NetworkPolicies {
    /// `true`: the operator says that the cluster enforces them, so they can hold `network_egress`.
    Enforced,
    /// Not set: each pod gets one that keeps it apart, but nothing relies on its being enforced.
    Unconfirmed,
    /// `false`: none is made.
    Off,
}

impl From<Option<bool>> for NetworkPolicies {
    fn from(key: Option<bool>) -> Self {
        match key {
            Some(true) => Self::Enforced,
            None => Self::Unconfirmed,
            Some(false) => Self::Off,
        }
    }
}

/// Reads a key whose `null` means something other than its absence.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(key: D) -> Result<Option<T>, D::Error> {
    T::deserialize(key).map(Some)
}

/// The keys that ak-sandbox adds to provider blocks, and the two of the host's that all providers read.
#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(default)]
pub struct Settings {
    /// The installer of each ecosystem.
    pub package_installers: Installer,
    /// The dotted path of the operator's rule for each ecosystem.
    pub package_rules: IndexMap<String, String>,
    /// The indexes of each ecosystem that goes through the gateway.
    pub package_registries: IndexMap<String, Registries>,
    /// Where the gateway learns of advisories.
    pub package_advisories: Option<AdvisorySource>,
    /// Where the gateway keeps files. `None` is the user's cache directory.
    pub package_cache_dir: Option<PathBuf>,
    /// The most bytes that it keeps.
    #[serde(deserialize_with = "range::count")]
    pub package_cache_bytes: u64,
    /// The most bytes in one file of a package.
    #[serde(deserialize_with = "range::positive")]
    pub max_package_bytes: u64,
    /// The most bytes of files in one install.
    #[serde(deserialize_with = "range::positive")]
    pub max_install_bytes: u64,
    /// Whether what is compiled from a package is kept, for other sandboxes.
    pub package_store: bool,
    /// The specs of each ecosystem that are installed in every new sandbox.
    pub preinstall: IndexMap<String, Vec<String>>,
    /// How many sandboxes wait to be claimed.
    #[serde(deserialize_with = "range::count")]
    pub warm_pool: u64,
    /// The argv prefix of each language, in a container.
    pub language_runtimes: IndexMap<String, Vec<String>>,
    /// What runs a container's commands.
    pub shell: Shell,
    /// Whether a container's Python code runs in one interpreter that stays.
    pub stateful: bool,
    /// Whether a container's calls go through a runner that stays in it.
    pub resident_runner: bool,
    /// The seconds after which an unused runner's channel is closed.
    #[serde(deserialize_with = "range::up_to_a_day")]
    pub runner_idle_timeout: f64,
    /// The seconds after which a runner's channel takes no more calls.
    #[serde(deserialize_with = "range::up_to_a_day")]
    pub runner_max_age: f64,
    /// Whether a container runs as a user that is not root, with no privileges and a read-only root.
    pub hardened: bool,
    /// The `user` or `user:group` that a container runs as. `None` is the image's.
    pub user: Option<String>,
    /// Variables for a container's programs.
    pub env: BTreeMap<String, String>,
    /// The variables that hold a placeholder, which the proxy changes for a value in requests.
    pub secrets: IndexMap<String, Secret>,
    /// The RuntimeClass of a pod.
    pub runtime_class: Option<String>,
    /// The most processes in a container. `None` is [`Settings::DEFAULT_PIDS`].
    #[serde(deserialize_with = "range::optional_positive")]
    pub pids_limit: Option<i64>,
    /// The size of a container's workspace, in MiB.
    #[serde(deserialize_with = "range::optional_positive")]
    pub workspace_mb: Option<i64>,
    /// The operator's network that sandboxes join, in place of being kept apart.
    pub network: Option<String>,
    /// The application's variables that local programs get, with `*` and `?`.
    pub inherit_env: Vec<String>,
    /// Whether a pod gets its service account's token. `None` mounts it only for an account that the block names.
    pub automount_service_account_token: Option<bool>,
    /// The most bytes kept of each output stream.
    #[serde(deserialize_with = "range::positive")]
    pub max_output_bytes: usize,
    /// The most bytes in a file that is uploaded or downloaded.
    #[serde(deserialize_with = "range::positive")]
    pub max_file_bytes: usize,
    /// The most jobs that run at once in a sandbox. At 0 none may.
    #[serde(deserialize_with = "range::count")]
    pub max_jobs: usize,
    /// The seconds after which a job is ended.
    #[serde(deserialize_with = "range::up_to_a_day")]
    pub job_timeout: f64,
    /// The host's key: the existing environment to use.
    #[serde(skip_serializing)]
    pub attach_to: Option<String>,
    /// The host's key: the image of new sandboxes, where a provider has one.
    #[serde(skip_serializing)]
    pub image: Option<String>,
    /// The host's key: E2B's template.
    #[serde(skip_serializing)]
    pub template: Option<String>,
    /// The host's key: the seconds that a sandbox may take to start.
    #[serde(skip_serializing)]
    pub create_timeout: Option<f64>,
    /// The host's key, which only a Kubernetes block has.
    #[serde(skip_serializing, deserialize_with = "present")]
    pub network_policy: Option<NetworkPolicies>,
    /// Whether open egress goes through the proxy too, since the provider has no other way to keep sandboxes from the application.
    /// It is a fact of the backend, and no key.
    #[serde(skip)]
    pub proxies_open_egress: bool,
    /// Whether `hardened` puts the workspace in memory. It is a fact of the backend, and no key.
    #[serde(skip)]
    pub hardens_in_memory: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            package_installers: Installer::stock(),
            package_rules: IndexMap::new(),
            package_registries: IndexMap::new(),
            package_advisories: None,
            package_cache_dir: None,
            package_cache_bytes: 5120 * MEBIBYTE,
            max_package_bytes: 1024 * MEBIBYTE,
            max_install_bytes: 4096 * MEBIBYTE,
            package_store: true,
            preinstall: IndexMap::new(),
            warm_pool: 0,
            language_runtimes: [("python".into(), vec!["python".into(), "-c".into()])].into(),
            shell: Shell::Present(true),
            stateful: false,
            resident_runner: true,
            runner_idle_timeout: 60.0,
            runner_max_age: 300.0,
            hardened: false,
            user: None,
            env: BTreeMap::new(),
            secrets: IndexMap::new(),
            runtime_class: None,
            pids_limit: None,
            workspace_mb: None,
            network: None,
            inherit_env: Vec::new(),
            automount_service_account_token: None,
            max_output_bytes: 8 * MEBIBYTE as usize,
            max_file_bytes: 256 * MEBIBYTE as usize,
            max_jobs: 16,
            job_timeout: 3600.0,
            attach_to: None,
            image: None,
            template: None,
            create_timeout: None,
            network_policy: None,
            proxies_open_egress: false,
            hardens_in_memory: false,
        }
    }
}

impl Settings {
    /// Whether jobs may be started, if the provider has them.
    pub fn has_jobs(&self) -> bool {
        self.max_jobs > 0 && self.shell.is_present() && self.attach_to().is_none()
    }

    /// Far above what a build or a test run starts.
    pub const DEFAULT_PIDS: i64 = 4096;

    /// The Docker network that the worker makes, which carries nothing from one container to another.
    pub const OWN_NETWORK: &str = "ak-sandbox";

    /// How long a sandbox waits in the pool before it is made again, under the advisories and the image of that time.
    pub const MAX_WARM_AGE: Duration = Duration::from_secs(600);

    /// Whether `user`, as an image or a container gives it, is root.
    pub fn is_root(user: &str) -> bool {
        pattern!(r"^(root|0*)(:|$)").is_match(user)
    }

    /// The existing environment to use, in place of making sandboxes.
    pub fn attach_to(&self) -> Option<&str> {
        self.attach_to.as_deref().filter(|target| !target.is_empty())
    }

    /// Whether a sandbox's egress can be limited, as far as its block says.
    pub fn can_limit_egress(&self) -> bool {
        self.network_policy.is_none_or(|policies| policies == NetworkPolicies::Enforced)
    }

    /// The block of the sandboxes that stock the store, which have the room of an agent's. Any variable but `PATH` may be a secret.
    pub fn for_store(&self) -> Self {
        let mut settings = self.clone();
        settings.env.retain(|name, _| name == "PATH");
        settings.secrets.clear();
        settings.automount_service_account_token = Some(false);
        (settings.preinstall, settings.warm_pool) = Default::default();
        settings.network = None;
        settings
    }

    /// The block of the sandboxes that source archives are built in. They run a package's code, so their room is bounded.
    pub fn for_builds(&self) -> Self {
        let mut settings = self.for_store();
        // That size would leave no room in `/tmp` for the compiler that a build is given.
        let usual = self.system_ecosystem().is_none().then_some(BUILD_WORKSPACE_MB);
        settings.workspace_mb = settings.workspace_mb.or(usual);
        settings
    }

    /// Runs Python source out of reach of the workspace, the environment and installed packages.
    pub fn isolated_python(&self) -> Vec<String> {
        let runtime = self.language_runtimes.get("python").into_iter().flatten();
        runtime
            .map(String::as_str)
            .filter(|token| *token != "-c")
            .chain(["-I", "-S", "-c"])
            .map(String::from)
            .collect()
    }

    /// Refuses keys that are malformed or contradict each other.
    pub fn check(&self) -> Result<()> {
        self.package_installers.check()?;
        check_prefixes("language_runtimes", &self.language_runtimes)?;
        if !self.language_runtimes.contains_key("python") {
            return Err(ErrorCode::BadConfig
                .error("language_runtimes lacks python, which the host requires of every provider")
                .with_hint("add python: [python, -c]"));
        }
        for ecosystem in self.package_rules.keys() {
            if self.installers().get(ecosystem).is_none() {
                return Err(ErrorCode::BadConfig
                    .error(format!("package_rules.{0} has no installer", text::name(ecosystem)))
                    .with_hint(format!(
                        "add package_installers.{0}, or remove the rule",
                        text::name(ecosystem)
                    )));
            }
        }
        self.package_advisories.iter().try_for_each(AdvisorySource::check)?;
        self.check_container_keys()?;
        self.check_secrets()?;
        self.check_registries()
    }

    fn check_container_keys(&self) -> Result<()> {
        let is_bad_variable = |(name, value): (&String, &String)| {
            name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
        };
        let user = self.user.as_deref();
        let problem = if user.is_some_and(|user| {
            !pattern!(r"^[A-Za-z0-9_][\w.-]*(:[A-Za-z0-9_][\w.-]*)?$").is_match(user)
        }) {
            "user is a name or a number, with a group if you wish, as in \"1000:1000\""
        } else if self.hardened && user.is_some_and(Self::is_root) {
            "hardened runs as a user that is not root; change user, or remove it"
        } else if self.hardened && self.automount_service_account_token == Some(true) {
            "hardened mounts no token; remove automount_service_account_token"
        } else if self.env.iter().any(is_bad_variable) {
            "env has a name that is empty or has =, or holds a NUL character"
        } else if self.shell.argv().len() < 2
            || self.shell.argv().iter().any(|word| word.trim().is_empty() || word.contains('\0'))
        {
            "shell is true, false, or a program and the option that takes a command, as in [bash, -lc]"
        } else if self.stateful && (self.attach_to().is_some() || !self.resident_runner) {
            "stateful needs the runner, which attach_to and resident_runner: false go without; remove one of them"
        } else if self.stateful
            && self
                .language_runtimes
                .get("python")
                .and_then(|argv| argv.last())
                .is_none_or(|last| last != "-c")
        {
            "stateful needs language_runtimes.python to end with -c"
        } else if self.attach_to().is_some() && self.network.is_some() {
            "network is for new sandboxes, and attach_to makes none; remove one of them"
        } else if self.package_advisories.is_some() && self.package_registries.is_empty() {
            "package_advisories is read by the registry gateway; set package_registries beside it, or remove it"
        } else if self
            .runtime_class
            .as_ref()
            .is_some_and(|name| !pattern!(r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$").is_match(name))
        {
            "runtime_class is the name of a RuntimeClass, in lower case, as in gvisor"
        } else if self.warm_pool > MAX_WARM_POOL {
            "warm_pool is at most 256"
        } else if self.attach_to().is_some() && (self.warm_pool > 0 || !self.preinstall.is_empty())
        {
            "warm_pool and preinstall are for new sandboxes, and attach_to makes none; remove one of them"
        } else {
            return Ok(());
        };
        Err(ErrorCode::BadConfig.error(problem))
    }
}

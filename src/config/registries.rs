//! `package_registries`, and the policy keys that depend on it.

use serde::{Deserialize, Serialize};
use url::Url;
use wildmatch::WildMatch;

use super::{InstallPolicy, Settings};
use crate::ecosystems::system::SystemPackages;
use crate::ecosystems::{self, Ecosystem, Installer, Pattern};
use crate::error::{ErrorCode, Result};
use crate::text::{self, pattern};

/// One index of an ecosystem. Its URLs and its command may hold a password, so it is never printed.
#[derive(Clone, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    #[serde(skip_serializing)]
    url: String,
    /// The variable that holds `user:password`, or a token.
    pub credentials_env: Option<String>,
    /// The command that prints one of those.
    pub credentials_command: Option<Vec<String>>,
    /// The names, which may have `*` and `?`, that come from here and from nowhere else.
    pub packages: Option<Vec<String>>,
    /// Whether a file that is listed with no strong hash is hidden.
    pub require_hashes: bool,
    dates_from: Option<String>,
    /// Further addresses that it answers for, such as those that lock files have.
    mirror_of: Option<Vec<String>>,
}

impl Default for Registry {
    fn default() -> Self {
        Self {
            url: String::new(),
            credentials_env: None,
            credentials_command: None,
            packages: None,
            require_hashes: true,
            dates_from: None,
            mirror_of: None,
        }
    }
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Registry")
    }
}

impl Registry {
    pub(super) fn at(url: String, credentials_env: Option<String>) -> Self {
        Self { url, credentials_env, ..Self::default() }
    }

    /// The URL that packages' names are joined to.
    pub fn url(&self) -> Result<Url> {
        index_url(&self.url)
    }

    /// The index whose dates are borrowed for files that have none here.
    pub fn dates_from(&self) -> Option<Self> {
        self.dates_from.clone().map(|url| Self { url, ..Self::default() })
    }

    /// The addresses that it answers for, the one that installers are told first.
    pub fn addresses(&self) -> Result<Vec<Url>> {
        self.mirror_of.iter().flatten().chain([&self.url]).map(|url| index_url(url)).collect()
    }

    /// The entries of `packages`, which is `None` for an index that may have any name.
    pub fn patterns(&self, ecosystem: &dyn Ecosystem) -> Result<Option<Vec<WildMatch>>> {
        let parse = |entry: &String| match ecosystem.parse_pattern(entry) {
            Some(Pattern { name, versions: None }) => Ok(WildMatch::new(&name.to_lowercase())),
            _ => Err(ErrorCode::BadConfig.error(format!(
                "packages takes names, which may have * and ?, and '{}' is not one",
                text::name(entry)
            ))),
        };
        self.packages.as_ref().map(|entries| entries.iter().map(parse).collect()).transpose()
    }

    fn check(&self, ecosystem: &dyn Ecosystem) -> Result<()> {
        let refuse = |why: &str| Err(ErrorCode::BadConfig.error(why));
        self.addresses()?;
        self.dates_from().map(|dates| dates.url()).transpose()?;
        match (&self.credentials_command, self.patterns(ecosystem)?) {
            (Some(_), _) if self.credentials_env.is_some() => {
                refuse("a registry takes credentials_env or credentials_command, not both")
            }
            (Some(argv), _) if argv.first().is_none_or(|program| program.trim().is_empty()) => {
                refuse(
                    "credentials_command needs a program and its arguments, as in [print-token, --short]",
                )
            }
            (_, Some(patterns)) if patterns.is_empty() => {
                refuse("packages is empty, so nothing would come from that index; remove the key")
            }
            _ => Ok(()),
        }
    }
}

fn index_url(written: &str) -> Result<Url> {
    Url::parse(&format!("{}/", written.trim().trim_end_matches('/')))
        .ok()
        .filter(|url| {
            matches!(url.scheme(), "http" | "https")
                && url.query().is_none()
                && url.fragment().is_none()
        })
        .ok_or_else(|| {
            ErrorCode::BadConfig.error("a package registry is an http or https URL with no query, as in https://mirror.example.com/simple/").with_hint("percent-encode a password in it")
        })
}

/// An ecosystem's indexes: one, or a list in the order that they are asked.
#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(untagged)]
pub enum Registries {
    /// A list. It comes first, since serde would also read an empty list as an entry.
    Several(Vec<Registry>),
    /// A single entry.
    One(Registry),
}

impl Registries {
    /// The entries.
    pub fn as_slice(&self) -> &[Registry] {
        match self {
            Self::Several(entries) => entries,
            Self::One(entry) => std::slice::from_ref(entry),
        }
    }
}

/// The program of `prefix` that would run the installer without the gateway's variables, if any.
fn drops_variables(prefix: &[String]) -> Option<&str> {
    let has = |option: &dyn Fn(&str) -> bool| prefix.iter().any(|token| option(token));
    prefix.iter().filter_map(|token| token.rsplit('/').next()).find(|program| match *program {
        "sudo" => {
            !has(&|token| token == "--preserve-env" || pattern!(r"^-[a-zA-Z]*E").is_match(token))
        }
        "env" => has(&|token| matches!(token, "-" | "-i" | "--ignore-environment")),
        "doas" | "pkexec" => true,
        _ => false,
    })
}

impl Settings {
    pub(super) fn check_registries(&self) -> Result<()> {
        let installers = self.installers();
        for (ecosystem, registries) in &self.package_registries {
            let refuse = |why: &str| {
                Err(ErrorCode::BadConfig
                    .error(format!("package_registries.{} {why}", text::name(ecosystem))))
            };
            let Some(prefix) = installers.get(ecosystem) else {
                return refuse("has no installer; add one under package_installers");
            };
            let Some(ecosystem) = ecosystems::named(ecosystem) else {
                return refuse(&format!(
                    "cannot be served; the gateway knows {}",
                    ecosystems::names()
                ));
            };
            let is_declared = self.package_installers.get(ecosystem.name()).is_some();
            if is_declared && ecosystem.tooling().fetched_installer().is_some() {
                return refuse(&format!(
                    "brings its own installer; remove package_installers.{}",
                    ecosystem.name()
                ));
            } else if let Some(program) = drops_variables(prefix) {
                return refuse(&format!(
                    "would be bypassed, since {program} drops the variables that point its installer at the gateway; remove it, or use sudo -E"
                ));
            } else if let Some(option) = ecosystem.tooling().bypass(prefix) {
                // Only the option's name, since its value may hold a password.
                let name =
                    pattern!(r"^(--[^=]*|-.|[^=]*)").find(option).map_or("", |name| name.as_str());
                return refuse(&format!(
                    "would be bypassed by its installer's {}; remove that option",
                    text::name(name)
                ));
            } else if registries.as_slice().is_empty() {
                return refuse("is an empty list; give it a URL");
            } else if !self.resident_runner {
                return refuse("is reached through the runner; remove resident_runner: false");
            }
            registries.as_slice().iter().try_for_each(|registry| registry.check(ecosystem))?;
        }
        Ok(())
    }

    /// The operator's installers, and those that are fetched from their own registries.
    pub fn installers(&self) -> Installer {
        let fetched = |name: &String| {
            Some((name.clone(), ecosystems::named(name)?.tooling().fetched_installer()?.prefix()))
        };
        self.package_installers.clone().with(self.package_registries.keys().filter_map(fetched))
    }

    /// The ecosystem of programs and libraries that it has a registry for, if any.
    pub fn system_ecosystem(
        &self,
    ) -> Option<(&'static dyn Ecosystem, &'static dyn SystemPackages)> {
        let mut served = ecosystems::ALL.iter().filter(|known| self.has_gateway(known.name()));
        served.find_map(|known| Some((*known, known.system()?)))
    }

    /// Fails if it has such a registry, for a provider whose sandboxes share their `/tmp`.
    pub fn refuse_system_ecosystem(&self) -> Result<()> {
        self.system_ecosystem().map_or(Ok(()), |(ecosystem, _)| {
            Err(ErrorCode::BadConfig
                .error(format!(
                    "package_registries.{} needs bubblewrap, docker or kubernetes, since its packages have the same path in every sandbox",
                    ecosystem.name()
                ))
                .with_hint("use one of those, or remove it"))
        })
    }

    /// Whether installs from `ecosystem` go through the gateway.
    pub fn has_gateway(&self, ecosystem: &str) -> bool {
        self.package_registries.contains_key(ecosystem)
    }

    pub(super) fn check_gateway_keys(
        &self,
        install: &InstallPolicy,
        is_strict: bool,
    ) -> Result<()> {
        for ecosystem in &install.ecosystems {
            let key = install
                .key_that_needs_the_gateway(ecosystem)
                .or(install.install_scripts.map(|_| "install_scripts"));
            let lacks_scripts = || {
                let (named, prefix) =
                    ecosystems::named(ecosystem).zip(self.package_installers.get(ecosystem))?;
                install.allow_scripts.as_ref()?.entries(ecosystem)?.first()?;
                Some(named.tooling().script_commands(prefix, &[]).is_none())
            };
            if let Some(key) = key.filter(|_| !self.has_gateway(ecosystem)) {
                return Err(ErrorCode::BadConfig.error(format!("{key} is enforced by the registry gateway")).with_hint(format!("set package_registries.{} in the block of a bubblewrap, docker, kubernetes or local_subprocess provider, or remove the key", text::name(ecosystem))));
            } else if is_strict && install.has_denials(ecosystem) && !self.has_gateway(ecosystem) {
                return Err(ErrorCode::BadConfig.error("deny holds for dependencies only through the registry gateway").with_hint(format!("set package_registries.{} in the block of a bubblewrap, docker, kubernetes or local_subprocess provider, or set policy.strict: false to check only what is asked for", text::name(ecosystem))));
            } else if install.advisories.is_some() && self.package_advisories.is_none() {
                return Err(ErrorCode::BadConfig.error("advisories has no built-in source").with_hint("set package_advisories beside package_registries, as {url: ...} or {path: ...}, or remove the key"));
            } else if lacks_scripts() == Some(true) {
                return Err(ErrorCode::BadConfig.error(format!("allow_scripts needs package_installers.{ecosystem} to be npm, with no --global or --prefix")).with_hint("change it, or remove the key"));
            }
        }
        Ok(())
    }
}

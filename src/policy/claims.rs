//! Each setting of a profile in words, with how far it holds against an agent.

use serde::Serialize;

use super::Enforcement;
use super::egress::EgressRules;
use crate::config::{Choice, Egress, InstallPolicy, Policy, Settings, Shell};

/// How far something holds against an agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    /// It is set, and an agent cannot get round it.
    Enforced,
    /// It is set, and an agent can.
    Advice,
    /// It is not set, and the operator should know.
    Open,
}

/// One setting, in words.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Claim {
    /// How far it holds.
    pub standing: Standing,
    /// The setting, and the way round it if there is one.
    pub text: String,
}

impl Claim {
    /// A claim of `text`.
    pub fn new(standing: Standing, text: impl Into<String>) -> Self {
        Self { standing, text: text.into() }
    }
}

/// Gives what a backend says of a block and a policy.
pub type Claims = fn(&Settings, &Policy) -> Vec<Claim>;

impl Enforcement {
    /// Each setting, and whether it is enforced or only advice. Empty until capabilities are known.
    pub fn claims(&self) -> Vec<Claim> {
        let Some(declared) = &self.capabilities else { return Vec::new() };
        let policy = &self.profile.policy;
        let holds_egress = declared.policy_network
            && match &self.gaps {
                Some(gaps) => gaps.is_empty(),
                // With strict off, a provider may widen an allowlist that it cannot enforce.
                None => policy.strict || policy.network_egress == Egress::Deny,
            };
        let is_target = self.profile.is_attached;
        // A pod reaches its listed networks with no proxy between, and a registry may be in one.
        let is_proxied = self.proxy.as_ref().is_some_and(|rules| !rules.has_every_address())
            && (self.profile.settings.network_policy.is_none()
                || policy.allowlist().networks.is_empty());
        let is_sealed =
            holds_egress && !is_target && (policy.network_egress == Egress::Deny || is_proxied);
        let gap = self.gaps.iter().flatten().next().map(|gap| format!(", but {}", gap.problem));
        let mut claims = vec![
            claim(
                declared.isolation != "none",
                format!("isolation: {}", declared.isolation),
                ", so code can reach all that its user can",
            ),
            claim(
                self.gaps.is_some(),
                format!("calls end after {} s", policy.call_limit().seconds),
                ", if the provider stops them",
            ),
        ];
        claims.extend(
            [
                (policy.network_egress != Egress::Allow).then(|| {
                    let mode =
                        if policy.network_egress == Egress::Deny { "deny" } else { "allowlist" };
                    claim(holds_egress, format!("network_egress: {mode}"), &gap.unwrap_or_default())
                }),
                policy
                    .restricts_filesystem()
                    .then(|| claim(declared.policy_filesystem, "a read-only root".into(), "")),
                // To the engines, 0 is no limit.
                policy
                    .cpu
                    .filter(|cores| *cores > 0.0)
                    .map(|cores| claim(declared.policy_resources, format!("cpu: {cores:?}"), "")),
                policy
                    .memory_mb
                    .filter(|size| *size > 0)
                    .map(|size| claim(declared.policy_resources, format!("memory_mb: {size}"), "")),
                policy.languages.as_ref().map(|_| {
                    claim(
                        false,
                        "languages holds for run_code".into(),
                        ", but a command can start any interpreter in the sandbox",
                    )
                }),
            ]
            .into_iter()
            .flatten()
            .map(|limit| if is_target { self.about_target(limit) } else { limit }),
        );
        if policy.restricts_filesystem() && self.gaps.is_some() {
            claims.push(Claim::new(
                Standing::Open,
                "as in the host, the paths under fs_allow_read and fs_allow_write are not used: every file can be read, \
                 and all of the workspace and /tmp can be written",
            ));
        }
        match &policy.package_install {
            Some(install) => claims.extend(
                install
                    .ecosystems
                    .iter()
                    .map(|ecosystem| self.install_claim(install, ecosystem, is_sealed)),
            ),
            None => claims.push(claim(
                is_sealed && self.proxy.as_ref().is_none_or(EgressRules::is_empty),
                "installs are denied".into(),
                INSTALL_BY_COMMAND,
            )),
        }
        claims.extend(policy.package_install.iter().flat_map(missing_rules));
        claims.extend(policy.serves_commands().then(|| {
            Claim::new(Standing::Open, "commands: any process in the sandbox can fetch what the rules permit, at any time, and can run a package's install scripts")
        }))
        ;
        claims.extend(self.proxy.iter().flat_map(EgressRules::claims));
        claims.extend(self.caller_claims());
        let settings = &self.profile.settings;
        let preinstalled = (settings.preinstall.iter()).map(|(ecosystem, specs)| {
            format!("preinstall, in new sandboxes: {ecosystem} [{}]", specs.join(", "))
        });
        let pool = (settings.warm_pool > 0)
            .then(|| format!("warm_pool: {} in each worker", settings.warm_pool));
        let stateful = settings.stateful.then(|| "stateful: python keeps its variables".into());
        let shell = matches!(settings.shell, Shell::Argv(_))
            .then(|| format!("shell: {}", settings.shell.argv().join(" ")));
        let usual = Settings::default();
        let jobs = ((settings.max_jobs, settings.job_timeout)
            != (usual.max_jobs, usual.job_timeout))
            .then(|| {
                format!(
                    "jobs: at most {} at once, each for {} s",
                    settings.max_jobs, settings.job_timeout
                )
            });
        let retain = self.profile.retain.iter().map(|age| {
            format!(
                "retain: an idle sandbox's workspace and packages are kept in state_dir for {}",
                age.written
            )
        });
        claims.extend(
            preinstalled
                .chain(retain)
                .chain(pool)
                .chain(stateful)
                .chain(shell)
                .chain(jobs)
                .map(|text| Claim::new(Standing::Enforced, text)),
        );
        claims.extend(
            self.backend_claims
                .iter()
                .flat_map(|claims| claims(&self.profile.settings, policy))
                .map(|own| if is_target { self.about_target(own) } else { own }),
        );
        claims
    }

    /// A target is never changed, so a limit holds only if it already has it.
    fn about_target(&self, limit: Claim) -> Claim {
        let otherwise = match (&self.gaps, self.profile.policy.strict) {
            _ if limit.standing != Standing::Enforced => return limit,
            (None, _) => "",
            (_, true) => "; every attach compares them, and a looser target is an error",
            (_, false) => {
                "; every attach compares them, and with strict: false a looser target is only a warning"
            }
        };
        Claim::new(
            Standing::Advice,
            format!("{}, if the attach_to target has that{otherwise}", limit.text),
        )
    }

    fn install_claim(&self, install: &InstallPolicy, ecosystem: &str, is_sealed: bool) -> Claim {
        let mut rules: Vec<_> = [("allow", &install.allow), ("deny", &install.deny)]
            .into_iter()
            .filter_map(|(key, list)| {
                Some(format!("{key}: {}", list.as_ref()?.written(ecosystem)?))
            })
            .collect();
        rules.extend(install.approver.iter().map(|path| format!("approver: {path}")));
        if !self.profile.settings.has_gateway(ecosystem) {
            let rules =
                if rules.is_empty() { "by the spec rules".into() } else { rules.join("; ") };
            return claim(
                false,
                format!("{ecosystem} specs are checked ({rules})"),
                ", but not their dependencies",
            );
        }
        for (key, age) in [
            ("min_release_age", &install.min_release_age),
            ("min_project_age", &install.min_project_age),
        ] {
            rules.extend(age.iter().map(|age| format!("{key}: {}", age.written)));
        }
        let exempt = install.min_release_age_exempt.iter().filter(|_| install.needs_dates());
        rules.extend(exempt.filter_map(|list| {
            Some(format!("min_release_age_exempt: {}", list.written(ecosystem)?))
        }));
        let known = crate::ecosystems::named(ecosystem);
        let is_covered = known.is_none_or(|known| known.osv_name().is_some());
        rules.extend(install.advisories.iter().filter(|_| is_covered).map(|advisories| {
            advisories.describe() + &self.names_without_advisories(ecosystem).unwrap_or_default()
        }));
        let scripts = known.map_or(&[][..], |known| known.tooling().known_scripts());
        rules.push(match install.install_scripts {
            Some(true) => "install_scripts: true".into(),
            _ if scripts.is_empty() => "install_scripts: false".into(),
            _ => format!("install_scripts: false, but for those of [{}]", scripts.join(", ")),
        });
        for (key, _) in
            install.keys_by_ecosystem(ecosystem).into_iter().filter(|(_, has_effect)| *has_effect)
        {
            let list = match (key, &install.build_from_source) {
                ("allow_scripts", _) => install.allow_scripts.as_ref(),
                (_, Some(Choice::Listed(list))) => Some(list),
                _ => None,
            };
            rules.push(format!(
                "{key}: {}",
                list.and_then(|list| list.written(ecosystem)).unwrap_or_else(|| "true".into())
            ));
        }
        let has_hosts = is_sealed && self.proxy.as_ref().is_some_and(|proxy| !proxy.is_empty());
        let proviso =
            if has_hosts { ", unless a host in network_allow serves packages" } else { "" };
        claim(
            is_sealed,
            format!("{ecosystem} installs go through the gateway ({}){proviso}", rules.join("; ")),
            INSTALL_BY_COMMAND,
        )
    }

    /// Names that are pinned to an index are never sent to an API, so nothing is known of them.
    fn names_without_advisories(&self, ecosystem: &str) -> Option<String> {
        let settings = &self.profile.settings;
        settings.package_advisories.as_ref()?.api()?;
        let indexes = settings.package_registries.get(ecosystem)?.as_slice();
        let pinned =
            Vec::from_iter(indexes.iter().flat_map(|index| index.packages.clone()).flatten());
        (!pinned.is_empty()).then(|| format!(", not asked of [{}]", pinned.join(", ")))
    }
}

/// The protections against a harmful release that `install` goes without.
fn missing_rules(install: &InstallPolicy) -> impl Iterator<Item = Claim> {
    let (uncovered, others): (Vec<_>, Vec<_>) = install.ecosystems.iter().partition(|name| {
        crate::ecosystems::named(name).is_some_and(|known| known.osv_name().is_none())
    });
    let advisories = (install.advisories.is_none() && !others.is_empty()).then_some(
        "known malware installs, since no advisories are checked; set package_advisories beside package_registries",
    );
    let uncovered = uncovered.into_iter().map(|name| {
        format!("no advisories cover {name} packages, so only deny, revoke and the age rules keep a harmful one out")
    });
    let has_age = |rules: &InstallPolicy| rules.min_release_age.is_some();
    let age = (!has_age(install) && !install.on_trial.as_deref().is_some_and(has_age)).then_some(
        "a release installs as soon as it is published, before an advisory can cover it; set package_install.min_release_age",
    );
    let on_trial = install.on_trial.as_ref().map(|_| {
        let rules = Vec::from_iter(install.rules_on_trial()).join(", ");
        format!("report_only: [{rules}] log what they would hide, and hide nothing")
    });
    let missing = advisories.into_iter().chain(age).map(String::from);
    missing.chain(uncovered).chain(on_trial).map(|text| Claim::new(Standing::Open, text))
}

const INSTALL_BY_COMMAND: &str = ", but a command can run an installer over the network";

/// `caveat` is added if the setting is not enforced.
fn claim(is_enforced: bool, setting: String, caveat: &str) -> Claim {
    if is_enforced {
        Claim::new(Standing::Enforced, setting)
    } else {
        Claim::new(Standing::Advice, setting + caveat)
    }
}

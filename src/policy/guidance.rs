//! What the model is told of a profile, beside its languages and ecosystems.

use super::Enforcement;
use crate::config::{Egress, InstallPolicy, Scope};
use crate::text;

/// Of each list, since the model is sent this with every turn.
const MAX_LIST_CHARS: usize = 400;

fn short(list: &str) -> String {
    text::detail(&text::clip(list, MAX_LIST_CHARS))
}

impl Enforcement {
    /// Short statements, of only what is known to hold. `workspace` is where programs run, if that is fixed.
    pub fn guidance(&self, workspace: Option<&str>, has_jobs: bool) -> Vec<String> {
        let policy = &self.profile.policy;
        let settings = &self.profile.settings;
        let is_held = self.capabilities.as_ref().is_none_or(|declared| declared.policy_network)
            && self.gaps.as_ref().is_none_or(Vec::is_empty);
        let image = settings.image.as_deref().filter(|_| !self.profile.is_attached);
        let network = match policy.network_egress {
            Egress::Allow => self
                .proxy
                .is_some()
                .then(|| "network: public hosts, through the proxy in $https_proxy".into()),
            _ if !is_held => None,
            Egress::Allowlist if !policy.network_allow.is_empty() => {
                let how =
                    if self.proxy.is_some() { ", through the proxy in $https_proxy" } else { "" };
                Some(format!("network: only {}{how}", short(&policy.network_allow.join(", "))))
            }
            _ => Some("no network".into()),
        };
        let variables = self.capabilities.as_ref().map(|declared| match declared.stateful {
            true => {
                "python variables and imports last between calls, and a last expression is shown"
                    .into()
            }
            false => "variables do not last between calls, but files do".into(),
        });
        let is_kept = self.profile.scope != Scope::PerCall;
        let place = match self.profile.scope {
            _ if self.profile.is_attached => {
                Some("it is an existing system, which is never made or destroyed for you".into())
            }
            Scope::PerCall => Some("each call gets a new, empty sandbox".into()),
            Scope::PerRuntime => Some("other conversations share its sandbox".into()),
            Scope::PerSession => None,
        };
        let limits = [
            place,
            image.map(|image| format!("its programs are those of the image {}", short(image))),
            policy.timeout.map(|seconds| format!("a call is stopped after {seconds} s")),
            (is_kept && has_jobs && settings.has_jobs()).then(|| {
                format!(
                    "run a server or longer work with run_command(background=true), for up to {} s",
                    settings.job_timeout
                )
            }),
            workspace.map(|workspace| {
                format!("programs run in {workspace}, and plt.show() saves figures there")
            }),
        ];
        let installs =
            policy.package_install.iter().flat_map(|install| self.about_installs(install));
        let preinstalled = (settings.preinstall.iter()).map(|(ecosystem, specs)| {
            format!("already installed for {ecosystem}: {}", short(&specs.join(", ")))
        });
        let secrets = super::egress::SecretRule::all(settings).map(|rule| {
            format!("${} stands for a key that you cannot read, and works as that key in the headers or the Basic auth of {}", rule.name, short(&rule.scope()))
        });
        let variables = variables.filter(|_| is_kept);
        [network, variables]
            .into_iter()
            .chain(limits)
            .flatten()
            .chain(secrets)
            .chain(installs)
            .chain(preinstalled)
            .collect()
    }

    fn about_installs(&self, install: &InstallPolicy) -> Vec<String> {
        let mut said = Vec::new();
        for name in self.ecosystems() {
            let allowed = install.allow.as_ref().and_then(|allow| allow.written(name));
            said.extend(allowed.map(|names| {
                format!("only these {name} packages may be asked for: {}", short(&names))
            }));
            let has_sources = crate::ecosystems::named(name)
                .is_some_and(|ecosystem| ecosystem.recipe().is_some());
            let builds = install.has_builds() || install.install_scripts == Some(true);
            let is_wheels_only = has_sources && self.profile.settings.has_gateway(name) && !builds;
            said.extend(
                is_wheels_only.then(|| format!("{name} packages install only from wheels")),
            );
        }
        let system = self.profile.settings.system_ecosystem().map(|(known, _)| known.name());
        let system = system.filter(|name| self.permitted_ecosystems().any(|one| one == name));
        said.extend(system.map(|name| {
            format!("for a program, a C library or a compiler, use install_packages with ecosystem={name}, and not apt")
        }));
        let policy = &self.profile.policy;
        if policy.serves_commands() {
            said.push("installers such as pip and npm work in commands too".into());
        } else if policy.network_egress != Egress::Allow && !self.ecosystems().is_empty() {
            said.push("install only with the tools, and not with pip or npm in a command".into());
        }
        said
    }
}

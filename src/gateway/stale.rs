//! Releases that were installed before a rule came to hide them, and that an install would be satisfied with.

use super::notice::Finding;
use super::receipt::Receipt;
use super::run::Run;
use super::{Install, lock};
use crate::ecosystems::registry::Hide;

/// An installed release that today's rules hide.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct StaleRelease {
    /// Its normalised name.
    pub name: String,
    /// Its version.
    pub version: String,
    why: Hide,
}

impl Run {
    /// Those that this run relied on. If the source of advisories fails, the install is marked as failed.
    pub async fn stale_releases(&self) -> Vec<StaleRelease> {
        let install = &self.install;
        let mut stale = Vec::new();
        let ecosystem = install.rules.ecosystem;
        let is_whole_tree = ecosystem.tooling().keeps_whole_tree();
        let relied_on = Vec::from_iter(install.survey().installed.iter().filter_map(|package| {
            let (name, version) = package
                .recorded_as
                .clone()
                .unwrap_or_else(|| (package.name.clone(), package.version.clone()));
            let name = ecosystem.normalise(&name);
            // The names are the sandbox's word, and may go on to the source of advisories.
            let is_name = ecosystem.parse_spec(&name).is_ok_and(|spec| spec.name == name);
            let is_needed = is_whole_tree || lock(&self.wanted).needs(&name, Some(&version));
            (is_name && is_needed && package.folder.is_none()).then_some((name, version))
        }));
        if let Some(lookup) = &install.advisories {
            lookup.prefetch(relied_on.iter().map(|(name, _)| name.clone()));
        }
        for (name, version) in relied_on {
            let why = install.hiding_rule(&name, &version).await;
            stale.extend(why.map(|why| StaleRelease { name, version, why }));
        }
        stale
    }
}

impl Install {
    async fn hiding_rule(&self, name: &str, version: &str) -> Option<Hide> {
        if let Some(entry) = self.rules.denial(name, Some(version)) {
            return Some(Hide::Denied(entry));
        }
        let version = version.to_owned();
        let flagged = self.advisories.as_ref()?.with(name, move |all| all.against(&version)).await;
        flagged.ok()?.map(Hide::Advisory)
    }

    /// What to say of `release` once the install has ended, and whether it is still in the sandbox.
    pub fn stale_finding(
        &self,
        release: &StaleRelease,
        receipt: Option<&Receipt>,
    ) -> (Finding, bool) {
        let StaleRelease { name, version, why } = release;
        let key = self.fetcher.protocol.version_key(version);
        let is_present = receipt.is_none_or(|receipt| {
            receipt.present.get(name).is_some_and(|versions| versions.contains(&key))
        });
        let finding = match is_present {
            true => Finding {
                remedy: Some(
                    "do not use it; install another release of it or uninstall it, and tell the user",
                ),
                ..Finding::release_alone(
                    name,
                    version,
                    why,
                    ", and it is still in the sandbox from an earlier install",
                )
            },
            false => Finding {
                remedy: None,
                ..Finding::release_alone(
                    name,
                    version,
                    why,
                    ", so the copy from an earlier install was replaced",
                )
            },
        };
        (finding, is_present)
    }
}

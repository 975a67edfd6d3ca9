//! Releases that were installed before a rule came to hide them, and that an install would be satisfied with.

use super::needs::{Needs, View};
use super::notice::Finding;
use super::receipt::Receipt;
use super::vetting::Vetting;
use crate::ecosystems::registry::Hide;

/// An installed release that today's rules hide.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct StaleRelease {
    /// Its normalised name.
    pub name: String,
    /// Its version.
    pub version: String,
    pub(crate) why: Hide,
}

impl Needs {
    /// The name and the version of each installed release that this run relies on.
    pub fn relied_on(&self) -> Vec<(String, String)> {
        let ecosystem = self.vetting.rules.ecosystem;
        let is_whole_tree = ecosystem.tooling().keeps_whole_tree();
        Vec::from_iter(self.vetting.survey().installed.iter().filter_map(|package| {
            let (name, version) = package
                .recorded_as
                .clone()
                .unwrap_or_else(|| (package.name.clone(), package.version.clone()));
            let name = ecosystem.normalise(&name);
            // The names are the sandbox's word, and may go on to the source of advisories.
            let is_name = ecosystem.parse_spec(&name).is_ok_and(|spec| spec.name == name);
            let is_needed = is_whole_tree || self.graph(View::Wanted).needs(&name, Some(&version));
            (is_name && is_needed && package.folder.is_none()).then_some((name, version))
        }))
    }
}

impl Vetting {
    /// What to say of `release` once the install has ended, and whether it is still in the sandbox.
    pub fn stale_finding(
        &self,
        release: &StaleRelease,
        receipt: Option<&Receipt>,
    ) -> (Finding, bool) {
        let StaleRelease { name, version, why } = release;
        let is_present =
            receipt.is_none_or(|receipt| receipt.has_release(self.rules.ecosystem, name, version));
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

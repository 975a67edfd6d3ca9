//! Which releases must be read from the registry for a graph to be whole.
//!
//! What is installed or locked only says which releases to look up. Their dependencies are read from
//! the registry, and count only if something permitted needs that release.

use std::collections::HashSet;

use super::graph::{Lookup, Owner};
use super::needs::{Needs, View};
use crate::ecosystems::registry::{Dependency, Release};
use crate::gateway::refusal::Refusal;

/// The most ranges that a release which stands in for another is held to.
const MAX_RANGES: usize = 64;

impl Needs {
    /// The releases of needed packages that `view` has not looked up.
    ///
    /// One whose own metadata the installer goes by is left out unless it leads to the package `towards`.
    pub fn lookups(&self, view: View, towards: Option<&str>) -> Vec<Lookup> {
        let dependents =
            towards.map(|name| self.graph(View::Wanted).dependents(name)).unwrap_or_default();
        let (vetting, graph) = (&self.vetting, self.graph(view));
        let protocol = vetting.protocol();
        // Where pages give dependencies, or a lock file does, an installer asks for files in any order.
        let may_have_lock = vetting.plan.is_command
            || vetting.plan.resolves_for_all
            || !vetting.plan.lock.releases.is_empty();
        let is_unordered = protocol.lists_dependencies() || (may_have_lock && view == View::Scope);
        let mut lookups = Vec::new();
        for name in graph.needed() {
            let mut add = |selector: &String, is_version| {
                let lookup = Lookup { name: name.clone(), selector: selector.clone(), is_version };
                if !graph.followed.contains(&lookup) {
                    lookups.push(lookup);
                }
            };
            let present = vetting.before.versions.get(name).into_iter().flatten();
            let present = present.filter(|(_, is_claimed)| {
                !**is_claimed || is_unordered || dependents.contains(name)
            });
            let chosen = vetting.chosen(name);
            let chosen = chosen.iter().filter(|_| is_unordered);
            for version in present.map(|(version, _)| version).chain(chosen) {
                if graph.needs(name, Some(version)) {
                    add(version, true);
                }
            }
            let mut ranges = HashSet::new();
            for edge in graph.edges(name).filter(|_| is_unordered) {
                let is_met = || {
                    vetting
                        .before
                        .versions(name)
                        .any(|version| protocol.satisfies(&edge.range, version))
                };
                let is_requested = edge.owner.is_none() && vetting.is_requested(name);
                if (is_requested || !is_met()) && ranges.insert(&edge.range) {
                    add(&edge.range, false);
                }
            }
        }
        lookups
    }

    /// The one of a page's `releases` that `lookup` means.
    pub fn release_for<'a>(
        &self,
        view: View,
        lookup: &Lookup,
        releases: &'a [Release],
    ) -> Option<&'a Release> {
        let (protocol, wanted) = (self.vetting.protocol(), &lookup.selector);
        let mut kept = releases.iter().filter(|release| release.hidden.is_none());
        let usable = Vec::from_iter(kept.clone().filter(|release| release.is_usable));
        if !lookup.is_version {
            return protocol.pick(&usable, &[wanted]);
        }
        let key = protocol.version_key(wanted);
        // The agent could not have had a hidden release, so the nearest that it could stands in.
        kept.find(|release| protocol.version_key(&release.version) == key).or_else(|| {
            let graph = self.graph(view);
            let ranges = graph.edges(&lookup.name).map(|edge| edge.range.as_str());
            let ranges = ranges.filter(|range| protocol.satisfies(range, wanted));
            protocol.pick(&usable, &Vec::from_iter(ranges.take(MAX_RANGES)))
        })
    }

    /// Notes that `lookup` is done, with the version and the dependencies that it `found`.
    pub fn learn(
        &self,
        view: View,
        lookup: Lookup,
        found: Option<(String, Vec<Dependency>)>,
    ) -> Result<(), Refusal> {
        let mut graph = self.graph(view);
        let name = lookup.name.clone();
        graph.followed.insert(lookup);
        let Some((version, dependencies)) = found else { return Ok(()) };
        graph.describe(Owner { name, version, is_claimed: false }, dependencies, false).map(drop)
    }
}

//! Which names an install is served where `allow`, the operator's rule or the approver limits them: those
//! that they permit, and the true dependencies of those.
//!
//! What is installed or locked only says which releases to look up. Their dependencies are read from
//! the registry, and count only if something permitted needs that release.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, stream};

use super::graph::{EVERY_EXTRA, Graph, Owner};
use super::refusal::Refusal;
use super::{Install, Run, lock};
use crate::ecosystems::registry::Release;
use crate::ecosystems::validate;

const CONCURRENT_LOOKUPS: usize = 8;
/// The most specs that the operator's rule is asked about in one install, beyond the request.
const MAX_QUESTIONS: usize = 1000;
const MAX_PINS: usize = 4;

/// A release to look up in the registry.
pub(super) struct Lookup {
    name: String,
    /// A version, or else a range in which the installer's own choice is meant.
    selector: String,
    is_version: bool,
}

impl Install {
    pub(super) fn limits_names(&self) -> bool {
        let allow = self.rules.policy.allow.as_ref();
        self.rule.is_some()
            || self.rules.policy.approver.is_some()
            || allow.is_some_and(|allow| allow.entries(self.rules.ecosystem.name()).is_some())
    }

    /// A spec of `name` that the agent could have asked for: the name alone, or pinned to one of `versions`.
    ///
    /// An approver's yes covers any version of a name that `is_dependency` of what it approved, as an override needs.
    async fn permitted_spec(
        &self,
        name: &str,
        versions: Vec<&str>,
        is_dependency: bool,
    ) -> Option<String> {
        let ecosystem = self.rules.ecosystem;
        let is_approved = || {
            let mut others =
                self.plan.others_to_approve().filter_map(|spec| ecosystem.parse_spec(spec).ok());
            is_dependency || others.any(|spec| ecosystem.normalise(spec.name) == name)
        };
        if self.rules.policy.allow.iter().any(|allow| !allow.allows(ecosystem, name))
            || (self.rules.policy.approver.is_some() && !is_approved())
        {
            return None;
        }
        let Some(rule) = &self.rule else { return Some(name.to_owned()) };
        let mut specs = vec![name.to_owned()];
        specs.extend(versions.iter().take(MAX_PINS).map(|version| ecosystem.pin(name, version)));
        specs.retain(|spec| validate(&[spec], ecosystem.name()).is_ok());
        let mut answers = self.answers.lock().await;
        for spec in specs {
            if !answers.contains_key(&spec) && answers.len() < MAX_QUESTIONS {
                let is_accepted = rule.check(vec![spec.clone()]).await.is_ok();
                answers.insert(spec.clone(), is_accepted);
            }
            if answers.get(&spec) == Some(&true) {
                return Some(spec);
            }
        }
        None
    }

    /// The releases of needed packages that `graph` has not looked up.
    ///
    /// One whose own metadata the installer goes by is left out unless it is among `dependents`.
    pub(super) fn lookups(&self, graph: &Graph, dependents: &HashSet<String>) -> Vec<Lookup> {
        let protocol = self.fetcher.protocol;
        let chosen = lock(&self.chosen).clone();
        let mut lookups = Vec::new();
        for name in graph.needed() {
            let mut add = |selector: &String, is_version| {
                if !graph.followed.contains(&(name.clone(), selector.clone(), is_version)) {
                    lookups.push(Lookup {
                        name: name.clone(),
                        selector: selector.clone(),
                        is_version,
                    });
                }
            };
            let present = self.before.versions.get(name).into_iter().flatten();
            let present = present
                .filter(|(_, is_claimed)| !**is_claimed || dependents.contains(name))
                .map(|(version, _)| version);
            for version in present.chain(
                chosen.get(name).into_iter().flatten().filter(|_| protocol.lists_dependencies()),
            ) {
                if graph.needs(name, Some(version)) {
                    add(version, true);
                }
            }
            // Where pages give dependencies, an installer asks for files in any order.
            let mut ranges = HashSet::new();
            for edge in graph.edges(name).filter(|_| protocol.lists_dependencies()) {
                let is_met = || {
                    self.before
                        .versions(name)
                        .any(|version| protocol.satisfies(&edge.range, version))
                };
                let is_requested = edge.owner.is_none()
                    && self.requested.iter().any(|wanted| wanted.name == *name);
                if (is_requested || !is_met()) && ranges.insert(&edge.range) {
                    add(&edge.range, false);
                }
            }
        }
        lookups
    }
}

impl Run {
    /// Fails unless the page of `name` may be served, or with a `version`, that release's files.
    pub(super) async fn admit(&self, name: &str, version: Option<&str>) -> Result<(), Refusal> {
        let Some(scope) = &self.scope else { return Ok(()) };
        let install = &self.install;
        let versions = || {
            version.map_or_else(
                || install.before.versions(name).map(String::as_str).collect(),
                |one| vec![one],
            )
        };
        // The operator's rule is slow and may have effects, so it is asked last.
        if (install.rule.is_none() && self.permit(scope, name, versions()).await?)
            || self.covers(scope, name, version).await?
        {
            return Ok(());
        }
        let mut has_read_manifest = self.widening.lock().await;
        loop {
            if self.covers(scope, name, version).await? {
                return Ok(());
            }
            let wanted = Arc::clone(&self.wanted);
            let target = name.to_owned();
            let dependents =
                install.fetcher.work.read(0, move || Ok(lock(&wanted).dependents(&target))).await?;
            if self.follow(scope, dependents, true).await? {
                continue;
            } else if *has_read_manifest {
                break;
            }
            for spec in &install.before.survey.manifest {
                if let Some(listed) =
                    install.fetcher.protocol.dependency(spec, &install.before.platform)
                {
                    self.permit(
                        scope,
                        &listed.name,
                        install.before.versions(&listed.name).map(String::as_str).collect(),
                    )
                    .await?;
                }
            }
            *has_read_manifest = true;
        }
        match self.permit(scope, name, versions()).await? {
            true => Ok(()),
            false => Err(Refusal::OutOfScope(version.map(String::from))),
        }
    }

    /// A page is also served if another page mentions it, since the installer's choice is not known yet.
    async fn covers(
        &self,
        scope: &Arc<Mutex<Graph>>,
        name: &str,
        version: Option<&str>,
    ) -> Result<bool, Refusal> {
        let scope = Arc::clone(scope);
        let name = name.to_owned();
        let version = version.map(String::from);
        let covers = move || {
            let scope = lock(&scope);
            Ok(scope.needs(&name, version.as_deref())
                || (version.is_none() && scope.is_mentioned(&name)))
        };
        self.install.fetcher.work.read(0, covers).await
    }

    /// Adds `name` to the scope, if the agent could have asked for it.
    async fn permit(
        &self,
        scope: &Arc<Mutex<Graph>>,
        name: &str,
        versions: Vec<&str>,
    ) -> Result<bool, Refusal> {
        let install = &self.install;
        let scope = Arc::clone(scope);
        let is_dependency = {
            let scope = Arc::clone(&scope);
            let name = name.to_owned();
            let only_by_others = move || {
                let scope = lock(&scope);
                Ok(scope.needs(&name, None) && scope.edges(&name).all(|edge| edge.owner.is_some()))
            };
            install.rules.policy.approver.is_some()
                && install.fetcher.work.read(0, only_by_others).await?
        };
        let spec = install.permitted_spec(name, versions, is_dependency).await;
        match spec
            .and_then(|spec| install.fetcher.protocol.dependency(&spec, &install.before.platform))
        {
            Some(mut dependency) => {
                // The agent could have asked for any extra, unless the operator's rule has a say in that.
                if install.plan.lacks_extras && install.rule.is_none() {
                    dependency.extras = vec![EVERY_EXTRA.into()];
                }
                install
                    .fetcher
                    .work
                    .read(0, move || lock(&scope).want(dependency).map(|_| true))
                    .await
            }
            None => Ok(false),
        }
    }

    /// Looks up the next releases of `graph`, and says whether there were any. Without `may_fetch`, it
    /// uses only pages that are here already.
    pub(super) async fn follow(
        &self,
        graph: &Arc<Mutex<Graph>>,
        dependents: HashSet<String>,
        may_fetch: bool,
    ) -> Result<bool, Refusal> {
        let install = Arc::clone(&self.install);
        let shared = Arc::clone(graph);
        let lookups = self
            .install
            .fetcher
            .work
            .read(0, move || Ok(install.lookups(&lock(&shared), &dependents)))
            .await?;
        let has_any = !lookups.is_empty();
        let mut done = stream::iter(lookups)
            .map(|lookup| self.look_up(graph, lookup, may_fetch))
            .buffer_unordered(CONCURRENT_LOOKUPS);
        while done.next().await.transpose()?.is_some() {}
        Ok(has_any)
    }

    async fn look_up(
        &self,
        graph: &Arc<Mutex<Graph>>,
        lookup: Lookup,
        may_fetch: bool,
    ) -> Result<(), Refusal> {
        let Lookup { name, selector, is_version } = lookup;
        let install = &self.install;
        let protocol = self.install.fetcher.protocol;
        let read = async {
            // What only the sandbox says is wanted must not send a name to the registry.
            let may_ask = match self.scope.as_ref().filter(|scope| !Arc::ptr_eq(scope, graph)) {
                Some(scope) if may_fetch => self.covers(scope, &name, None).await?,
                _ => may_fetch,
            };
            let listing = match may_ask {
                true => self.listing(&name).await?,
                false => self.known_listing(&name).ok_or(Refusal::NotFound)?,
            };
            let wanted = selector.clone();
            let shared = Arc::clone(graph);
            let package = name.clone();
            let choose = move |releases: &[Release]| {
                let kept: Vec<_> =
                    releases.iter().filter(|release| release.hidden.is_none()).collect();
                let usable: Vec<_> =
                    kept.iter().copied().filter(|release| release.is_usable).collect();
                if !is_version {
                    return protocol.pick(&usable, &[&wanted]).cloned();
                }
                let key = protocol.version_key(&wanted);
                // The agent could not have had a hidden release, so the nearest that it could stands in.
                kept.iter()
                    .copied()
                    .find(|release| protocol.version_key(&release.version) == key)
                    .or_else(|| {
                        let graph = lock(&shared);
                        let ranges = graph.edges(&package).map(|edge| edge.range.as_str());
                        protocol.pick(
                            &usable,
                            &Vec::from_iter(
                                ranges.filter(|range| protocol.satisfies(range, &wanted)).take(64),
                            ),
                        )
                    })
                    .cloned()
            };
            let release =
                install.fetcher.with_releases(&listing, choose).await?.ok_or(Refusal::NotFound)?;
            let file = install.fetcher.file_in(&listing, &release.filename).await?;
            let contents = match protocol.lists_dependencies() {
                true => install.read(&file, None).await?,
                false if file.archive.is_some() && !may_fetch => return Err(Refusal::NotFound),
                false => install.read_metadata(&name, &listing, &file).await?,
            };
            Ok((file.version, contents.dependencies))
        };
        let found = read.await.inspect_err(|refusal| {
            if matches!(refusal, Refusal::Failure(_) | Refusal::Limit(_)) {
                self.note(&name, refusal);
            }
        });
        self.allowance.charge(100 + name.len() + selector.len())?;
        let graph = Arc::clone(graph);
        let learn = move || {
            let mut graph = lock(&graph);
            graph.followed.insert((name.clone(), selector, is_version));
            let Ok((version, dependencies)) = found else { return Ok(()) };
            graph
                .describe(Owner { name, version, is_claimed: false }, dependencies, false)
                .map(drop)
        };
        install.fetcher.work.read(0, learn).await
    }

    /// Whether something was refused before the file that needs it had been asked for.
    pub(super) async fn has_refused_too_early(&self) -> bool {
        let refusals = lock(&self.refusals).clone();
        for (name, refusal) in refusals {
            if let Refusal::OutOfScope(version) = refusal
                && self.admit(&name, version.as_deref()).await.is_ok()
            {
                return true;
            }
        }
        false
    }
}

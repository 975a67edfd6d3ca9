//! Widens the scope, by reading from the registry, until it covers what the installer asks for or cannot.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::run::Run;
use crate::ecosystems::registry::{Dependency, Release};
use crate::gateway::refusal::Refusal;
use crate::gateway::vet::graph::Lookup;
use crate::gateway::vet::needs::View;
use crate::sync::lock;

const CONCURRENT_LOOKUPS: usize = 8;

impl Run {
    /// Fails unless the page of `name` may be served, or with a `version`, that release's files.
    pub(super) async fn admit(&self, name: &str, version: Option<&str>) -> Result<(), Refusal> {
        let vetting = &self.needs.vetting;
        // The operator's rule is slow and may have effects, so it is asked last.
        if !self.needs.limits_names
            || (!vetting.has_rule && self.permit(name, version).await?)
            || self.covers(name, version).await?
        {
            return Ok(());
        }
        let mut has_read_manifest = self.widening.lock().await;
        loop {
            if self.covers(name, version).await? {
                return Ok(());
            } else if self.follow(View::Scope, Some(name), true).await? {
                continue;
            } else if *has_read_manifest {
                break;
            }
            for spec in Vec::from_iter(vetting.possible_requests()) {
                if let Some(listed) = vetting.dependency(spec) {
                    self.permit(&listed.name, None).await?;
                }
            }
            *has_read_manifest = true;
        }
        match self.permit(name, version).await? {
            true => Ok(()),
            false => Err(Refusal::OutOfScope(version.map(String::from))),
        }
    }

    pub(super) async fn covers(&self, name: &str, version: Option<&str>) -> Result<bool, Refusal> {
        let (name, version) = (name.to_owned(), version.map(String::from));
        self.decide(move |needs| Ok(needs.covers(&name, version.as_deref()))).await
    }

    /// Adds `name` to the scope, if the agent could have asked for it: at `version`, or else at one that is there.
    pub(super) async fn permit(&self, name: &str, version: Option<&str>) -> Result<bool, Refusal> {
        let vetting = &self.needs.vetting;
        let package = name.to_owned();
        let is_dependency = vetting.rules.policy.approver.is_some()
            && self.decide(move |needs| Ok(needs.is_only_a_dependency(&package))).await?;
        let versions = match version {
            Some(version) => vec![version],
            None => vetting.before.versions(name).map(String::as_str).collect(),
        };
        let mut specs = vetting.permitted_specs(name, &versions, is_dependency);
        let spec = match &self.install.rule {
            Some(rule) if !specs.is_empty() => rule.first_accepted(specs).await,
            _ => specs.pop(),
        };
        let Some(spec) = spec else { return Ok(false) };
        self.decide(move |needs| needs.permit(&spec)).await
    }

    /// Looks up the next releases of `view`, and says whether there were any. Without `may_fetch`, it
    /// uses only pages that are here already.
    pub(super) async fn follow(
        &self,
        view: View,
        towards: Option<&str>,
        may_fetch: bool,
    ) -> Result<bool, Refusal> {
        let towards = towards.map(String::from);
        let lookups = self.decide(move |needs| Ok(needs.lookups(view, towards.as_deref()))).await?;
        let has_any = !lookups.is_empty();
        let mut done = stream::iter(lookups)
            .map(|lookup| self.look_up(view, lookup, may_fetch))
            .buffer_unordered(CONCURRENT_LOOKUPS);
        while done.next().await.transpose()?.is_some() {}
        Ok(has_any)
    }

    async fn look_up(&self, view: View, lookup: Lookup, may_fetch: bool) -> Result<(), Refusal> {
        let found = self.read_release(view, &lookup, may_fetch).await;
        if let Err(refusal @ (Refusal::Failure(_) | Refusal::Limit(_))) = &found {
            self.note(&lookup.name, refusal);
        }
        self.allowance.charge(100 + lookup.name.len() + lookup.selector.len())?;
        self.decide(move |needs| needs.learn(view, lookup, found.ok())).await
    }

    /// The version that `lookup` means, and its dependencies.
    async fn read_release(
        &self,
        view: View,
        lookup: &Lookup,
        may_fetch: bool,
    ) -> Result<(String, Vec<Dependency>), Refusal> {
        let (install, name) = (&self.install, &lookup.name);
        // What only the sandbox says is wanted must not send a name to the registry.
        let listing = match may_fetch && (view == View::Scope || self.covers(name, None).await?) {
            true => self.listing(name).await?,
            false => self.known_listing(name).ok_or(Refusal::NotFound)?,
        };
        let (needs, lookup) = (Arc::clone(&self.needs), lookup.clone());
        let choose =
            move |releases: &[Release]| needs.release_for(view, &lookup, releases).cloned();
        let release =
            install.fetcher.with_releases(&listing, choose).await?.ok_or(Refusal::NotFound)?;
        let file = install.fetcher.file_in(&listing, &release.filename).await?;
        let contents = match install.fetcher.protocol.lists_dependencies() {
            true => install.files.read(&file, None).await?,
            false if file.archive.is_some() && !may_fetch => return Err(Refusal::NotFound),
            false => install.read_metadata(name, &listing, &file).await?,
        };
        Ok((file.version, contents.dependencies))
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

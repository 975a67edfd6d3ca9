//! `check --live`: whether each index is one, and gives what the rules need.

use std::sync::Arc;

use super::refusal::Refusal;
use super::upstream::download::Fetcher;
use super::upstream::index::Index;
use super::vet::filter::ReleaseFilter;
use super::vet::page::Reading;
use super::{Finding, Gateway};
use crate::config::InstallPolicy;
use crate::ecosystems::registry::{Hide, Layout, Page};
use crate::error::{ErrorCode, Result};
use crate::exec::Limit;

const SECONDS: f64 = 20.0;
const MAX_NAMES: usize = 3;
const NOTHING_FOUND: &str =
    "it answers, but no package was found on it, so its dates and hashes were not checked";

impl Gateway {
    /// Fails unless every index of `ecosystem` can serve installs under `policy`. Returns what could not be checked.
    pub async fn probe(&self, ecosystem: &str, policy: InstallPolicy) -> Result<Vec<String>> {
        let Some(ecosystem) = self.serves(ecosystem) else { return Ok(Vec::new()) };
        // Only what the index gives is in question, so nothing is denied or exempt.
        let policy = InstallPolicy { deny: None, min_release_age_exempt: None, ..policy };
        let rules = Arc::new(ReleaseFilter { ecosystem, policy, revoked: Arc::default() });
        let indexes = self.indexes.get(ecosystem.name()).cloned().unwrap_or_default();
        let mut unchecked = Vec::new();
        for (position, index) in indexes.iter().enumerate() {
            let fetcher = self.fetcher(ecosystem, &Limit::new(SECONDS, Default::default())).await?;
            let label =
                if indexes.len() > 1 { format!("index {}: ", position + 1) } else { String::new() };
            match fetcher.probe(index, &rules).await {
                Ok(doubt) => unchecked.extend(doubt.map(|doubt| format!("{label}{doubt}"))),
                Err(refusal) => {
                    return Err(ErrorCode::Registry
                        .error(format!("{label}{}", Finding::of("", &refusal).text)));
                }
            }
        }
        Ok(unchecked)
    }
}

impl Fetcher {
    async fn probe(
        &self,
        index: &Arc<Index>,
        rules: &Arc<ReleaseFilter>,
    ) -> Result<Option<&'static str>, Refusal> {
        let claimed = index.packages.iter().flatten().map(ToString::to_string);
        let allowed = rules
            .policy
            .allow
            .iter()
            .filter_map(|allow| allow.entries(rules.ecosystem.name()))
            .flatten();
        let named = claimed.chain(allowed.map(|entry| rules.ecosystem.normalise(&entry.written)));
        let is_here = |name: &String| {
            !name.contains(['*', '?'])
                && self.indexes_for(name).iter().any(|asked| Arc::ptr_eq(asked, index))
        };
        let well_known = self.protocol.well_known_packages().iter().map(|name| (*name).to_owned());
        let names =
            named.filter(is_here).take(MAX_NAMES).chain(well_known.filter(is_here)).collect();
        if self.has_usable_page(index, rules, names).await? {
            return Ok(None);
        }
        let wrong_url = || {
            Refusal::failure(
                "no package was found at its URL; check the path, since a mirror often has a folder for each ecosystem",
            )
        };
        let Layout::Pages(paged) = self.protocol.layout() else { return Ok(Some(NOTHING_FOUND)) };
        let Some(root) = self.page(paged, index, paged.root_path(), true).await? else {
            return match index.packages {
                Some(_) => Ok(Some(
                    "it has no page at its root, so nothing was checked; list one whole name under packages",
                )),
                None => Err(wrong_url()),
            };
        };
        let ended = self.work.ended.clone();
        match self
            .work
            .read(root.cost(), move || Ok(paged.packages_at_root(&root.load(&ended)?)))
            .await?
        {
            Some(names) if !names.is_empty() => self
                .has_usable_page(index, rules, names)
                .await?
                .then_some(None)
                .ok_or_else(wrong_url),
            _ => Ok(Some(NOTHING_FOUND)),
        }
    }

    /// Whether any of `names` has a page with files. Fails if the rules would hide them all for what the index lacks.
    async fn has_usable_page(
        &self,
        index: &Index,
        rules: &Arc<ReleaseFilter>,
        names: Vec<String>,
    ) -> Result<bool, Refusal> {
        for name in names {
            let Some(page) = self.page_of(index, &name, &Default::default(), true).await? else {
                continue;
            };
            let reading = Reading::new(rules, &name, Arc::default());
            let examine = move |page: Page| {
                let lacks = page.files.iter().map(|file| {
                    file.hidden.clone().filter(|why| {
                        matches!(why, Hide::NoDate | Hide::NoProjectDate | Hide::NoHash)
                    })
                });
                match lacks.collect::<Option<Vec<_>>>().and_then(|mut all| all.pop()) {
                    Some(why) => {
                        let Finding { text, remedy, .. } = Finding::hidden(
                            &name,
                            &format!("every file of {name} is hidden"),
                            &why,
                            "",
                        );
                        Err(Refusal::Failure(format!("{text}; {}", remedy.unwrap_or_default())))
                    }
                    None => Ok(!page.files.is_empty()),
                }
            };
            if self.read_page(index, page, reading, examine).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

//! One index for all names, made of the filtered pages that an install can come to need.

use std::sync::Arc;

use indexmap::IndexSet;

use super::run::Run;
use crate::ecosystems::registry::Catalogue;
use crate::gateway::refusal::Refusal;
use crate::gateway::upstream::store::Section;

impl Run {
    /// What the installer asks for at `path`: the packages that were asked for or are there, and all that they mention.
    pub(super) async fn catalogue(
        &self,
        catalogue: &'static dyn Catalogue,
        path: &str,
    ) -> Result<(&'static str, Section), Refusal> {
        let (vetting, fetcher) = (&self.needs.vetting, &self.install.fetcher);
        let requested = vetting.requested.iter().map(|wanted| &wanted.name);
        let mut names =
            IndexSet::<String>::from_iter(requested.chain(vetting.before.versions.keys()).cloned());
        let mut pages = Vec::new();
        let mut next = 0;
        while let Some(name) = names.get_index(next).cloned() {
            next += 1;
            let listing = match async {
                self.admit(&name, None).await?;
                self.listing(&name).await
            }
            .await
            {
                Ok(listing) => listing,
                // Without the package, the installer would take another release of what needs it.
                Err(
                    refusal @ (Refusal::Failure(_) | Refusal::Limit(_) | Refusal::Advisories(_)),
                ) => return Err(refusal),
                Err(refusal) => {
                    self.note(&name, &refusal);
                    continue;
                }
            };
            for mentioned in fetcher.mentions_in(&listing).await? {
                let size = mentioned.len() + size_of::<String>();
                if names.insert(mentioned) {
                    self.allowance.charge(size)?;
                }
            }
            pages.extend(listing.bodies.first().map(|(_, body)| body.clone()));
        }
        let cost = 3 * pages.iter().map(|page| page.length).sum::<u64>();
        let (path, store, ended) =
            (path.to_owned(), Arc::clone(&self.store), fetcher.work.ended.clone());
        let join = move || {
            let mut bodies = pages.iter().map(|page| page.reader(&ended).read_up_to(page.length));
            let (kind, joined) = catalogue.join(&path, &mut bodies)?;
            Ok((kind, store.add(&joined)?))
        };
        fetcher.work.read(cost, join).await
    }
}

#[cfg(test)]
mod tests;

//! One index for all names, made of the filtered pages that an install can come to need.

use std::io::{self, BufWriter, Read, Write};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use indexmap::IndexSet;

use super::run::Run;
use crate::ecosystems::registry::Catalogue;
use crate::gateway::refusal::Refusal;
use crate::gateway::upstream::store::{Reader, Section};
use crate::sync::lock;

const CONCURRENT_PAGES: usize = 8;
/// For the buffers and the one line that a catalogue holds as it joins pages.
const JOINING_COST: u64 = 8 * 1024 * 1024;

/// The names that have been reached, and the bodies of those that have pages.
#[derive(Default)]
struct Reached {
    names: IndexSet<String>,
    /// How many of the names have been looked up.
    done: usize,
    bodies: Vec<Section>,
}

/// Reads sections one after another.
struct Chain(std::collections::VecDeque<Reader>);

impl Read for Chain {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(first) = self.0.front_mut() {
            match first.read(buffer)? {
                0 if !buffer.is_empty() => drop(self.0.pop_front()),
                count => return Ok(count),
            }
        }
        Ok(0)
    }
}

impl Run {
    /// What the installer asks for at `path`.
    pub(super) async fn catalogue(
        &self,
        catalogue: &'static dyn Catalogue,
        path: &str,
        kind: &'static str,
    ) -> Result<(&'static str, Section), Refusal> {
        let bodies = self.closure().await?;
        let fetcher = &self.install.fetcher;
        let path = path.to_owned();
        let cache = Arc::clone(&fetcher.cache);
        let ended = fetcher.work.ended.clone();
        let join = move || {
            let pages = || -> Box<dyn Read> {
                Box::new(Chain(bodies.iter().map(|body| body.reader(&ended)).collect()))
            };
            let file = cache.filled(false, |file| {
                let mut list = BufWriter::new(file);
                catalogue.join(&path, &pages, &mut list).and_then(|()| list.flush())
            })?;
            Ok((kind, Section::whole(file.into_file())?))
        };
        fetcher.work.read(JOINING_COST, join).await
    }

    /// The bodies of the packages that were asked for, now or earlier, and of all that those mention at any depth.
    pub(super) async fn closure(&self) -> Result<Arc<[Section]>, Refusal> {
        self.closure.get_or_init(|| Box::pin(self.find_closure())).await.clone()
    }

    async fn find_closure(&self) -> Result<Arc<[Section]>, Refusal> {
        let vetting = &self.needs.vetting;
        let requested = vetting.requested.iter().map(|wanted| wanted.name.clone());
        let mut reached = Reached { names: requested.collect(), ..Reached::default() };
        self.reach(&mut reached).await?;
        // These are the sandbox's word. One that may not be asked for gets no page, and so stays as it is.
        for earlier in vetting.survey().manifest.iter().filter_map(|spec| vetting.dependency(spec))
        {
            let name = &earlier.name;
            if !reached.names.contains(name)
                && (self.covers(name, None).await? || self.permit(name, None).await?)
            {
                reached.names.insert(earlier.name);
            }
        }
        if !self.needs.limits_names {
            let mut present = Vec::from_iter(vetting.before.versions.keys().cloned());
            present.sort_unstable();
            reached.names.extend(present);
        }
        self.reach(&mut reached).await?;
        Ok(reached.bodies.into())
    }

    /// Looks up the names that are new, and then those that they mention.
    async fn reach(&self, reached: &mut Reached) -> Result<(), Refusal> {
        while reached.done < reached.names.len() {
            let names = Vec::from_iter(reached.names.iter().skip(reached.done).cloned());
            reached.done = reached.names.len();
            let look_up = async |name: String| (self.page_and_mentions(&name).await, name);
            let mut pages = stream::iter(names).map(look_up).buffered(CONCURRENT_PAGES);
            while let Some((page, name)) = pages.next().await {
                let (body, mentions) = match page {
                    Ok(page) => page,
                    // Without the package, the installer would take another release of what needs it.
                    Err(refusal @ (Refusal::Failure(_) | Refusal::Limit(_))) => {
                        return Err(refusal);
                    }
                    Err(refusal) if self.needs.vetting.is_requested(&name) => {
                        self.note(&name, &refusal);
                        continue;
                    }
                    Err(refusal) => {
                        lock(&self.passed_over).push((name, refusal));
                        continue;
                    }
                };
                self.needs.mention(&mentions)?;
                for mentioned in mentions {
                    let size = mentioned.len() + size_of::<String>();
                    if reached.names.insert(mentioned) {
                        self.allowance.charge(size)?;
                    }
                }
                reached.bodies.extend(body);
            }
        }
        Ok(())
    }

    async fn page_and_mentions(
        &self,
        name: &str,
    ) -> Result<(Option<Section>, Vec<String>), Refusal> {
        let listing = self.listing(name).await?;
        let body = listing.bodies.first().map(|(_, body)| body.clone());
        Ok((body, self.install.fetcher.mentions_in(&listing).await?))
    }
}

#[cfg(test)]
mod tests;

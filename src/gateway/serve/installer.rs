//! The installer itself, for an ecosystem whose registry has it as a package.
//!
//! Nothing has to permit it, but it is held to `deny`, the age rules and its hash like any other.

use std::io::{BufWriter, Write};
use std::sync::Arc;

use super::run::Run;
use crate::ecosystems::Digest;
use crate::ecosystems::registry::{RegistryFile, Release};
use crate::ecosystems::tooling::FetchedInstaller;
use crate::gateway::refusal::Refusal;
use crate::gateway::upstream::files::Verified;
use crate::gateway::upstream::listing::Listing;
use crate::gateway::upstream::store::Section;

impl Run {
    /// The newest file of the installer that the rules leave, with its page.
    pub(super) async fn installer_file(
        &self,
        installer: &dyn FetchedInstaller,
    ) -> Result<(Arc<Listing>, RegistryFile), Refusal> {
        let absent = || {
            Refusal::failure(
                "it is the installer, and the registry does not have it for this sandbox's processor; the operator must add it, or a registry that has it",
            )
        };
        let listing = match self.listing(installer.package()).await {
            Err(Refusal::NotFound) => return Err(absent()),
            listing => listing?,
        };
        let newest = |releases: &[Release]| {
            releases.iter().rfind(|release| release.hidden.is_none()).or(releases.last()).cloned()
        };
        let fetcher = &self.install.fetcher;
        let release = fetcher.with_releases(&listing, newest).await?.ok_or_else(absent)?;
        let file = self.unhidden_file(installer.package(), &listing, &release.filename).await?;
        Ok((listing, file))
    }

    /// The installer's program, which is unpacked once for all the workers that share a cache.
    pub(super) async fn installer_program(
        &self,
        installer: &'static dyn FetchedInstaller,
    ) -> Result<(&'static str, Section), Refusal> {
        let (listing, file) = self.installer_file(installer).await?;
        let fetcher = &self.install.fetcher;
        let Verified { content, digest } =
            self.install.obtain(installer.package(), &listing, &file, false).await?;
        let key = serde_json::json!(["installer-1", digest]).to_string();
        let cache = Arc::clone(&fetcher.cache);
        let ended = fetcher.work.ended.clone();
        let (kept_in, kept_as) = (Arc::clone(&cache), key.clone());
        let stop = ended.clone();
        let find = move || Ok(kept_in.record(&kept_as).and_then(|it| kept_in.find(&it, &stop)));
        let extract = move || {
            let program = cache.filled(true, |program| {
                let mut program = BufWriter::new(program);
                installer.extract(&file.filename, &mut content.reader(&ended), &mut program)?;
                program.flush()
            });
            let program = program.map_err(|error| Refusal::of_reading(&file.filename, error))?;
            let whole = Section::whole(program.as_file().try_clone()?)?;
            let digest = Digest::sha256_of(whole.reader(&ended))?;
            if cache.keep(program, &digest, whole.length) {
                drop(cache.keep_record(&key, &digest));
            }
            Ok(whole)
        };
        let program = async {
            match fetcher.work.stream(find).await? {
                Some(program) => Ok(program),
                None => fetcher.work.beside().read(installer.cost(), extract).await,
            }
        };
        // The installer asks for the index as soon as it has started.
        let (program, _) = tokio::join!(program, self.closure());
        Ok(("application/octet-stream", program?))
    }
}

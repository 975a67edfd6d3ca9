//! Keeps the wheels that were built here out of the lock files that an agent's own tools write.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::json;

use crate::ecosystems::recipe::Recipe;
use crate::error::Result;
use crate::exec::Limit;
use crate::gateway::{Finding, Install, Run};
use crate::session::Session;

const MAX_BUILT: usize = 256;

impl Session {
    /// Puts back the source archives that `runs` have listed as built files. Gives a finding for each that stays out.
    pub(super) async fn restore_sources(
        &self,
        recipe: &dyn Recipe,
        install: &Install,
        runs: &[Arc<Run>],
        limit: &Limit,
    ) -> Result<Vec<Finding>> {
        let ask = async |request| -> Result<Vec<String>> {
            self.ask_guest(recipe.lock_program(), request, limit.cancellation()).await
        };
        let mut built = ask(json!({"hashes": install.built_hashes().await})).await?;
        let mut sources = HashMap::new();
        for filename in built.iter().take(MAX_BUILT) {
            for run in runs {
                let source = run.source_of(recipe, filename).await;
                sources.extend(source.map(|source| (filename.clone(), source)));
            }
        }
        if !sources.is_empty() {
            built = ask(json!({"sources": sources})).await?;
        }
        let text = "a lock file names a wheel of it that was built here, and so works only here";
        let names = built.iter().take(MAX_BUILT).map(|filename| recipe.package_of(filename));
        Ok(names.map(|name| Finding::new(&crate::text::name(&name), text)).collect())
    }
}

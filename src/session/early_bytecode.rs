//! Has a sandbox compile, while pip runs, the wheels of which the store has no bytecode yet.

use std::collections::HashSet;
use std::convert::Infallible;

use serde_json::json;

use super::holder::{Fork, Holder};
use crate::ecosystems::tooling::SCRATCH;
use crate::gateway::{Install, Shelf};
use crate::guest::GuestProgram;

/// The way to `python_early_bytecode.py`, which is started at the first wheel that needs it.
#[derive(Default)]
pub(super) struct EarlyBytecode(Option<Fork>);

impl EarlyBytecode {
    /// Tells the compiler of each such wheel as it is fetched. It may be dropped at any await.
    pub async fn follow(
        &mut self,
        install: &Install,
        shelf: &Shelf,
        holder: &Holder,
    ) -> Infallible {
        // What an earlier run of the installer fetched is gone, and may be of other releases.
        self.0 = None;
        let (mut downloads, mut seen) = (install.watch_downloads(), HashSet::new());
        downloads.mark_unchanged();
        while downloads.changed().await.is_ok() {
            let fetched = downloads.borrow_and_update().clone();
            for (name, digest) in fetched.into_iter().filter(|(name, _)| seen.insert(name.clone()))
            {
                if let Some(digest) = digest
                    && shelf.bytecode(&digest).await.is_some()
                {
                    continue;
                }
                if self.0.is_none() {
                    self.0 = Self::start(install, holder).await;
                }
                let Some(compiler) = &mut self.0 else { return std::future::pending().await };
                compiler.tell(&json!(name).to_string()).await;
            }
        }
        std::future::pending().await
    }

    async fn start(install: &Install, holder: &Holder) -> Option<Fork> {
        let mut compiler = holder.fork(GuestProgram("python_early_bytecode"), false).await?;
        compiler.tell(&json!(install.vetting.survey().temporary(SCRATCH)).to_string()).await;
        Some(compiler)
    }

    /// Has what is compiled written beside its modules. The rest is compiled as it is imported.
    pub async fn write(&mut self) {
        if let Some(mut compiler) = self.0.take() {
            compiler.tell("null").await;
            compiler.ending(0).await;
        }
    }
}

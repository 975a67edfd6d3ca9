//! The operator's rule, as the gateway asks it about specs that a request did not name.

use async_trait::async_trait;

/// The operator's rule for one ecosystem.
#[async_trait]
pub trait SpecRule: Send + Sync {
    /// Fails, with the rule's own words, unless the agent could have asked for `specs`.
    async fn check(&self, specs: Vec<String>) -> Result<(), String>;
}

//! Reaches the host's `SecretManager`, by way of a provider's adapter.

use std::sync::Arc;

use async_trait::async_trait;

use crate::egress::SecretManager;
use crate::providers::cloud::sdk::{self, Adapter};
use crate::text;

pub(super) struct HostSecrets(pub Arc<dyn Adapter>);

#[async_trait]
impl SecretManager for HostSecrets {
    async fn get(&self, key: &str) -> Result<String, String> {
        // The text of an exception may quote what its provider has read.
        sdk::host_secret(&self.0, key).await.map_err(|failure| {
            format!(
                "failed ({})",
                text::name(failure.classes.first().map_or("timeout", String::as_str))
            )
        })
    }
}

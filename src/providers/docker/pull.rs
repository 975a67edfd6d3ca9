//! Pulls a missing image with the user's registry login.

use std::time::Duration;

use bollard::auth::DockerCredentials;
use bollard::query_parameters::CreateImageOptions;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::TryStreamExt;

use super::engine::Engine;
use crate::error::{ErrorCode, Result};
use crate::text;

/// What `docker login` files the default registry's login under.
const DEFAULT_REGISTRY: &str = "https://index.docker.io/v1/";
const HELPER_TIMEOUT: Duration = Duration::from_secs(20);
const PULL_BOUND: Duration = Duration::from_secs(30 * 60);

pub(super) async fn pull(engine: &Engine, image: &str) -> Result<()> {
    let (registry, path) = match image.split_once('/') {
        Some(("docker.io" | "index.docker.io", path)) => (DEFAULT_REGISTRY, path),
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
        _ => (DEFAULT_REGISTRY, image),
    };
    let options = CreateImageOptions {
        from_image: Some(image.to_owned()),
        // With no tag the engine would pull every one.
        tag: (!path.contains([':', '@'])).then(|| "latest".into()),
        ..Default::default()
    };
    let action =
        format!("pull image '{}' (check docker.image, and docker login)", text::name(image));
    let mut progress = engine.api().create_image(Some(options), None, login(registry).await);
    let pulled = async {
        while engine
            .call(progress.try_next())
            .await
            .map_err(|fault| fault.provisioning(&action))?
            .is_some()
        {}
        Ok(())
    };
    tokio::time::timeout(PULL_BOUND, pulled).await.unwrap_or_else(|_| {
        Err(ErrorCode::NotStarted.error(format!("could not {action} within 30 minutes")))
    })
}

async fn login(registry: &str) -> Option<DockerCredentials> {
    let server = registry.to_owned();
    let lookup = tokio::task::spawn_blocking(move || docker_credential::get_credential(&server));
    let mut credentials =
        DockerCredentials { serveraddress: Some(registry.into()), ..Default::default() };
    match tokio::time::timeout(HELPER_TIMEOUT, lookup).await {
        Ok(Ok(Ok(DockerCredential::IdentityToken(token)))) => {
            credentials.identitytoken = Some(token)
        }
        Ok(Ok(Ok(DockerCredential::UsernamePassword(user, password)))) => {
            (credentials.username, credentials.password) = (Some(user), Some(password));
        }
        Ok(Ok(Err(
            CredentialRetrievalError::ConfigNotFound
            | CredentialRetrievalError::NoCredentialConfigured,
        ))) => {
            return None;
        }
        _ => {
            // A helper's own words may hold the secret.
            tracing::info!(target: "ak.sandbox.provider", "No usable Docker login for {registry}; pulling without one");
            return None;
        }
    }
    Some(credentials)
}

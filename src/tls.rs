//! TLS for the connections that the worker itself makes.

use std::sync::Arc;

/// ring, as for Docker and Kubernetes. It is deprecated for lacking post-quantum key exchange.
#[allow(deprecated)]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// What connects with [`client_config`].
pub async fn connector() -> std::io::Result<tokio_rustls::TlsConnector> {
    let config = tokio::task::spawn_blocking(client_config).await?;
    Ok(Arc::new(config.map_err(std::io::Error::other)?).into())
}

/// A client's settings, with the system's trust store. It blocks.
pub fn client_config() -> Result<rustls::ClientConfig, rustls::Error> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let builder = rustls::ClientConfig::builder_with_provider(provider());
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth())
}

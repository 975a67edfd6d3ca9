//! Requests to the operator's registry. Its credentials go to its own origin and nowhere else.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use bytes::Bytes;
use percent_encoding::percent_decode_str;
use reqwest::header::{
    ACCEPT, ACCEPT_ENCODING, AUTHORIZATION, CONTENT_TYPE, HeaderValue, LOCATION,
};
use reqwest::{Client, Response, StatusCode};
use url::Url;

use super::Refusal;
use crate::config::Registry;
use crate::ecosystems::registry::RawPage;
use crate::error::{Error, Result};
use crate::text;

/// After decompression. The largest real npm documents are tens of megabytes.
const MAX_PAGE_BYTES: usize = 128 * 1024 * 1024;
const MAX_REDIRECTS: usize = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// A client with the system's trust store and the usual proxy variables.
pub(super) async fn client() -> Result<Client> {
    let build = || {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        // ring, as for Docker and Kubernetes. It is deprecated for lacking post-quantum key exchange.
        #[allow(deprecated)]
        let tls = rustls::ClientConfig::builder_with_provider(Arc::new(
            rustls::crypto::ring::default_provider(),
        ))
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(roots)
        .with_no_client_auth();
        Client::builder()
            .tls_backend_preconfigured(tls)
            // Followed by hand, to decide at each step where the credentials go.
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("ak-sandbox/", env!("CARGO_PKG_VERSION")))
            .build()
            .map_err(|error| error.to_string())
    };
    let built =
        tokio::task::spawn_blocking(build).await.unwrap_or_else(|error| Err(error.to_string()));
    built.map_err(|cause| {
        Error::Config(format!("could not set up the gateway's HTTP client: {cause}"))
    })
}

pub(super) struct Upstream {
    client: Client,
    base: Url,
    authorization: Option<HeaderValue>,
    timeout: Duration,
}

fn without_credentials(mut url: Url) -> Url {
    let _ = (url.set_username(""), url.set_password(None));
    url
}

fn authorization(registry: &Registry, url: &Url) -> Result<Option<HeaderValue>> {
    let basic =
        |pair: &[u8]| format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(pair));
    let value = match &registry.credentials_env {
        Some(variable) => match std::env::var(variable).unwrap_or_default().trim() {
            "" => {
                return Err(Error::Config(format!(
                    "the registry's credentials_env names {}, which is not set in the worker",
                    text::name(variable)
                )));
            }
            pair if pair.contains(':') => basic(pair.as_bytes()),
            token => format!("Bearer {token}"),
        },
        None if url.username().is_empty() && url.password().is_none() => return Ok(None),
        None => {
            let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            basic(&percent_decode_str(&pair).collect::<Vec<_>>())
        }
    };
    let mut value = HeaderValue::try_from(value).map_err(|_| {
        Error::Config("the registry's token has characters that a header cannot".into())
    })?;
    value.set_sensitive(true);
    Ok(Some(value))
}

impl Upstream {
    pub fn new(client: Client, registry: &Registry, timeout: Duration) -> Result<Self> {
        let url = registry.url()?;
        Ok(Self {
            client,
            authorization: authorization(registry, &url)?,
            base: without_credentials(url),
            timeout,
        })
    }

    /// The page at `path` below the registry, or `None` if it has none.
    pub async fn page(&self, path: &str, accept: &'static str) -> Result<Option<RawPage>, Refusal> {
        let url = self
            .base
            .join(&format!("./{path}"))
            .map_err(|_| Refusal::failure("its name makes no URL"))?;
        let Some(mut response) = self.get(url, Some(accept)).await? else { return Ok(None) };
        let kind = response
            .headers()
            .get(CONTENT_TYPE)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default();
        let mut page = RawPage {
            url: response.url().clone(),
            is_json: kind.contains("json"),
            body: Vec::new(),
        };
        let too_large =
            || Refusal::failure("its page at the registry is over the limit of 128 MiB");
        if response.content_length().is_some_and(|length| length > MAX_PAGE_BYTES as u64) {
            return Err(too_large());
        }
        while let Some(chunk) = self.chunk(&mut response).await? {
            if page.body.len() + chunk.len() > MAX_PAGE_BYTES {
                return Err(too_large());
            }
            page.body.extend_from_slice(&chunk);
        }
        Ok(Some(page))
    }

    /// Starts the download of a file that a page listed.
    pub async fn file(&self, url: &Url) -> Result<Response, Refusal> {
        self.get(url.clone(), None)
            .await?
            .ok_or_else(|| Refusal::failure("the registry lists a file that it does not have"))
    }

    pub async fn chunk(&self, response: &mut Response) -> Result<Option<Bytes>, Refusal> {
        self.with_timeout(response.chunk(), "the registry's answer was cut short").await
    }

    async fn get(
        &self,
        mut url: Url,
        page_types: Option<&'static str>,
    ) -> Result<Option<Response>, Refusal> {
        let mut may_retry = true;
        for _ in 0..=MAX_REDIRECTS {
            url = without_credentials(url);
            // Files are checked by their hash, but a page is only as good as its connection.
            let is_downgrade =
                page_types.is_some() && self.base.scheme() == "https" && url.scheme() != "https";
            if is_downgrade || !matches!(url.scheme(), "http" | "https") {
                return Err(Refusal::failure(
                    "the registry pointed to an address that is not https",
                ));
            }
            let mut request = match page_types {
                Some(accept) => self.client.get(url.clone()).header(ACCEPT, accept),
                None => self.client.get(url.clone()).header(ACCEPT_ENCODING, "identity"),
            };
            if let Some(authorization) =
                self.authorization.clone().filter(|_| url.origin() == self.base.origin())
            {
                request = request.header(AUTHORIZATION, authorization);
            }
            let response =
                self.with_timeout(request.send(), "the registry cannot be reached").await?;
            let location = response
                .headers()
                .get(LOCATION)
                .and_then(|value| url.join(value.to_str().ok()?).ok());
            match (response.status(), location) {
                (StatusCode::OK, _) => return Ok(Some(response)),
                (StatusCode::NOT_FOUND | StatusCode::GONE, _) => return Ok(None),
                (status, Some(location)) if status.is_redirection() => url = location,
                (status, _)
                    if may_retry
                        && (status.is_server_error()
                            || status == StatusCode::TOO_MANY_REQUESTS) =>
                {
                    may_retry = false;
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                (status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN), _) => {
                    return Err(Refusal::failure(format!(
                        "the registry answered {status}; the operator must check its credentials"
                    )));
                }
                (status, _) => {
                    return Err(Refusal::failure(format!(
                        "the registry answered {status}; try again later"
                    )));
                }
            }
        }
        Err(Refusal::failure("the registry redirected too many times"))
    }

    async fn with_timeout<T>(
        &self,
        step: impl Future<Output = reqwest::Result<T>>,
        failure: &str,
    ) -> Result<T, Refusal> {
        match tokio::time::timeout(self.timeout, step).await {
            // A URL may be signed, or have a token in its path.
            Ok(outcome) => outcome.map_err(|error| {
                Refusal::failure(format!("{failure} ({})", text::causes(&error.without_url())))
            }),
            Err(_) => Err(Refusal::failure(format!(
                "the registry was silent for {:.0} s",
                self.timeout.as_secs_f64()
            ))),
        }
    }
}

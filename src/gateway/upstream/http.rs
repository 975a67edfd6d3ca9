//! One request to an index. Its credentials go to its own origin and nowhere else.

use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderMap, IF_NONE_MATCH, LOCATION, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode};
use url::Url;

use super::index::Index;
use crate::error::{ErrorCode, Result};
use crate::gateway::refusal::Refusal;
use crate::text;

const MAX_REDIRECTS: usize = 8;

/// A client with the system's trust store and the usual proxy variables.
pub async fn client() -> Result<Client> {
    let build = || {
        let tls = crate::tls::client_config().map_err(|error| error.to_string())?;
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
        ErrorCode::BadEndpoint.error(format!("could not set up the gateway's HTTP client: {cause}"))
    })
}

/// Why one attempt at a download failed.
pub enum Fault {
    /// Another attempt may work, after the registry's own pause if it gave one.
    Passing(String, Option<Duration>),
    /// The disk failed, so another place may work.
    Disk(std::io::Error),
    Final(Refusal),
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Self::Final(refusal)
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::Disk(error)
    }
}

pub fn without_credentials(mut url: Url) -> Url {
    let _ = (url.set_username(""), url.set_password(None));
    url
}

/// A request, and how long the registry may be silent in it.
pub struct Request<'a> {
    pub client: &'a Client,
    pub index: &'a Index,
    pub headers: HeaderMap,
    /// With none it is a GET, and otherwise a POST.
    pub body: Option<bytes::Bytes>,
    /// Whether a hash will show that the answer is right, so that any connection will do.
    pub is_verified: bool,
    pub timeout: Duration,
}

impl Request<'_> {
    /// Follows redirects. The answer is a success, or says that the file is absent or forbidden.
    pub async fn send(&self, mut url: Url) -> Result<Response, Fault> {
        let (Index { base, subject, .. }, mut rejected) = (self.index, None);
        for _ in 0..=MAX_REDIRECTS {
            url = without_credentials(url);
            let is_downgrade =
                !self.is_verified && base.scheme() == "https" && url.scheme() != "https";
            if is_downgrade || !matches!(url.scheme(), "http" | "https") {
                return Err(Refusal::Failure(format!(
                    "{subject} pointed to an address that is not https"
                ))
                .into());
            }
            let login = match url.origin() == base.origin() {
                true => self
                    .index
                    .credentials
                    .get(rejected.as_ref())
                    .await
                    .map_err(|error| Refusal::failure(error.to_string()))?,
                false => None,
            };
            let request = match &self.body {
                Some(body) => self.client.post(url.clone()).body(body.clone()),
                None => self.client.get(url.clone()),
            };
            let request = request.headers(self.headers.clone());
            let request =
                request.headers(login.iter().map(|login| (AUTHORIZATION, login.clone())).collect());
            let response = self.wait(request.send(), "cannot be reached").await?;
            let location = response
                .headers()
                .get(LOCATION)
                .and_then(|value| url.join(value.to_str().ok()?).ok());
            let status = response.status();
            match (status.as_u16(), location) {
                (200 | 206 | 403 | 404 | 410 | 416, _) => return Ok(response),
                (304, _) if self.headers.contains_key(IF_NONE_MATCH) => return Ok(response),
                (300..=399, Some(location)) => url = location,
                // Its token may have expired.
                (401, _) if rejected.is_none() && login.is_some() => rejected = login,
                (401, _) => return Err(bad_credentials(self.index, status).into()),
                (408 | 429 | 500 | 502.., _) => {
                    return Err(Fault::Passing(
                        format!("{subject} answered {status}"),
                        retry_after(&response),
                    ));
                }
                _ => return Err(Refusal::Failure(format!("{subject} answered {status}")).into()),
            }
        }
        Err(Refusal::Failure(format!("{subject} redirected too many times")).into())
    }

    /// Waits for one step of the request. `failure` is what its error means.
    pub async fn wait<T>(
        &self,
        step: impl Future<Output = reqwest::Result<T>>,
        failure: &str,
    ) -> Result<T, Fault> {
        let subject = self.index.subject;
        let cause = match tokio::time::timeout(self.timeout, step).await {
            Ok(Ok(value)) => return Ok(value),
            // A URL may be signed, or have a token in its path.
            Ok(Err(error)) => {
                format!("{subject} {failure} ({})", text::causes(&error.without_url()))
            }
            Err(_) => format!("{subject} was silent for {:.0} s", self.timeout.as_secs_f64()),
        };
        Err(Fault::Passing(cause, None))
    }
}

pub fn bad_credentials(index: &Index, status: StatusCode) -> Refusal {
    Refusal::Failure(format!(
        "{} answered {status}; the operator must check its credentials",
        index.subject
    ))
}

/// `Retry-After` is a number of seconds or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let value = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    value.parse::<u32>().ok().map(|seconds| Duration::from_secs(seconds.into())).or_else(|| {
        let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
        time.duration_since(jiff::Timestamp::now()).try_into().ok()
    })
}

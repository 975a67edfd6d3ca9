//! Keeps keys from the model. A sandbox has a placeholder, and the proxy puts the value into the requests that may have it.

mod reply;
mod scrub;
mod swap;
mod values;

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Request, Response, StatusCode};
use percent_encoding::percent_decode_str;
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;

use self::scrub::{Patterns, Wanted};
use self::swap::Header;
pub use self::values::SecretManager;
use self::values::Source;
use super::failure::Failure;
use super::http::Body;
use crate::config::Settings;
use crate::policy::egress::{Endpoint, Refusal, SecretRule};
use crate::text;

/// Frameworks take a request's method or path from these, whatever its first line says.
const OVERRIDES: [&str; 5] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];
const MAX_KEPT_PATTERNS: u64 = 32;
/// The most headers of one request that may have a placeholder.
const MAX_SWAPS: usize = 8;

/// The secrets of one provider's block.
pub struct Secrets {
    all: Vec<(SecretRule, Source)>,
    patterns: moka::sync::Cache<Wanted, Arc<Patterns>>,
    connector: OnceCell<TlsConnector>,
}

/// One request to a host that has a secret, which is ready to be sent.
pub(super) struct Exchange<'a> {
    carried: Vec<&'a (SecretRule, Source)>,
    patterns: Arc<Patterns>,
}

fn refused(rule: &SecretRule, wrong: &str) -> Failure {
    Failure::Secret(format!(
        "{wrong}; ${} works only in the headers of {}",
        rule.name,
        text::detail(&rule.scope())
    ))
}

impl Secrets {
    /// Nothing is read until a request needs it.
    pub fn new(settings: &Settings, manager: &Arc<dyn SecretManager>) -> Self {
        let with_source = |rule: SecretRule| {
            let source =
                Source::new(settings.secrets.get(&rule.name)?.clone(), Arc::clone(manager));
            Some((rule, source))
        };
        Self {
            all: SecretRule::all(settings).filter_map(with_source).collect(),
            patterns: moka::sync::Cache::new(MAX_KEPT_PATTERNS),
            connector: OnceCell::new(),
        }
    }

    /// The sandbox's variables, with their placeholders.
    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        self.all.iter().map(|(rule, _)| (rule.name.clone(), rule.placeholder.clone()))
    }

    /// Why the secret called `name` has no value now, if it has none.
    pub async fn problem(&self, name: &str) -> Option<String> {
        self.all.iter().find(|(rule, _)| rule.name == name)?.1.get().await.err()
    }

    /// Whether requests to `endpoint` are decrypted.
    pub(super) fn are_for(&self, endpoint: &Endpoint) -> bool {
        self.all.iter().any(|(rule, _)| rule.is_for(endpoint))
    }

    /// What verifies those hosts, by the worker's trust store.
    pub(super) async fn connector(&self) -> io::Result<&TlsConnector> {
        self.connector.get_or_try_init(crate::tls::connector).await
    }

    /// The secrets whose placeholders `request` has. It fails if any is where it may not be. A body is never looked at.
    fn carried_by<B>(
        &self,
        request: &Request<B>,
        endpoint: &Endpoint,
        is_tls: bool,
    ) -> Result<Vec<&(SecretRule, Source)>, Failure> {
        let url = request.uri().to_string();
        let url = percent_decode_str(&url).decode_utf8_lossy();
        let headers =
            Vec::from_iter(request.headers().values().map(|value| Header::new(value.as_bytes())));
        let overrides = OVERRIDES.iter().any(|name| request.headers().contains_key(*name))
            || text::pattern!("[?&;]_method=").is_match(&url);
        let mut carried = Vec::new();
        for secret @ (rule, _) in &self.all {
            let count = headers.iter().filter(|header| header.has(&rule.placeholder)).count();
            let wrong = if url.contains(&rule.placeholder) {
                "its URL has a secret's placeholder"
            } else if count == 0 {
                continue;
            } else if !is_tls {
                "it would send a secret without TLS"
            } else if count > MAX_SWAPS {
                "it has a secret's placeholder in too many headers"
            } else if !rule.permits(endpoint, request.method().as_str(), request.uri().path()) {
                "its host, method or path may not have that secret"
            } else if overrides && rule.is_limited() {
                "it overrides its own method or path"
            } else {
                carried.push(secret);
                continue;
            };
            return Err(refused(rule, wrong));
        }
        Ok(carried)
    }

    /// Fails if `request`, which has no TLS, carries a placeholder.
    pub(super) fn check_plain<B>(
        &self,
        request: &Request<B>,
        to: &Endpoint,
    ) -> Result<(), Failure> {
        self.carried_by(request, to, false).map(drop)
    }

    /// Puts the values into `request`, which will go to `endpoint` over verified TLS.
    pub(super) async fn prepare<B>(
        &self,
        request: &mut Request<B>,
        endpoint: &Endpoint,
    ) -> Result<Exchange<'_>, Failure> {
        let carried = self.carried_by(request, endpoint, true)?;
        let headers = request.headers_mut();
        if headers
            .get(header::UPGRADE)
            .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
        {
            return Err(Refusal::OnlyHttp1.into());
        }
        let (mut wanted, mut swaps) = (Wanted::default(), Vec::new());
        // A host may give back what an earlier request left with it, so every reply is searched for all of its secrets.
        for (rule, source) in self.all.iter().filter(|(rule, _)| rule.is_for(endpoint)) {
            let value = source.get().await;
            if carried.iter().any(|(other, _)| other.name == rule.name) {
                swaps.push((
                    rule.placeholder.as_str(),
                    value.map_err(|why| unreadable(rule, &why))?,
                ));
            }
            let placeholder = Bytes::from(rule.placeholder.clone());
            wanted
                .values
                .extend(source.seen().into_iter().map(|value| (value, placeholder.clone())));
        }
        wanted.logins = swap_all(headers, &swaps)?;
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let build = || Patterns::new(&wanted).map(Arc::new).ok_or(());
        let patterns = self.patterns.try_get_with_by_ref(&wanted, build).map_err(|_| {
            Failure::Unreachable("its secrets are too long to be looked for in a reply".into())
        })?;
        Ok(Exchange { carried, patterns })
    }
}

fn unreadable(rule: &SecretRule, why: &str) -> Failure {
    let text = format!("the worker has no value for the secret {}, as {why}", rule.name);
    Failure::Unreachable(text + "; tell the operator")
}

/// Gives each Basic login as it now is, and as it was.
fn swap_all(
    headers: &mut HeaderMap,
    swaps: &[(&str, Bytes)],
) -> Result<Vec<(Bytes, Bytes)>, Failure> {
    let mut logins = Vec::new();
    for value in headers.values_mut() {
        let mut header = Header::new(value.as_bytes());
        if swaps.iter().any(|(placeholder, _)| header.has(placeholder)) {
            swaps.iter().for_each(|(placeholder, secret)| header.swap(placeholder, secret));
            let (text, login) = header.finish();
            logins.extend(login);
            *value = HeaderValue::try_from(text).map_err(|_| Failure::Malformed)?;
            value.set_sensitive(true);
        }
    }
    Ok(logins)
}

/// Takes out a request for some of a reply's bytes, in which no whole value would be found. Says whether there was one.
pub(super) fn drop_byte_ranges(headers: &mut HeaderMap) -> bool {
    let is_of_bytes = |value: &HeaderValue| {
        value
            .as_bytes()
            .trim_ascii()
            .get(..5)
            .is_some_and(|unit| unit.eq_ignore_ascii_case(b"bytes"))
    };
    let ranges = headers
        .iter()
        .filter(|(name, value)| name.as_str().ends_with("range") && is_of_bytes(value));
    // That of an upload says where its own body goes.
    let names = ranges.map(|(name, _)| name.clone()).filter(|name| name != header::CONTENT_RANGE);
    Vec::from_iter(names).into_iter().filter_map(|name| headers.remove(name)).count() > 0
}

impl Exchange<'_> {
    /// The names of the secrets that the request has.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.carried.iter().map(|(rule, _)| rule.name.as_str())
    }

    /// What the client gets of the host's `response`.
    pub fn finish(self, response: Response<Body>) -> Result<Response<Body>, Failure> {
        if matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            self.carried.iter().for_each(|(_, source)| source.doubt());
        }
        reply::scrubbed(response, self.patterns)
    }
}

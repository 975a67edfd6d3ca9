//! Hands the requests that may be for a package to the gateway, and ends their TLS to read them.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use hyper::http::request::Parts;
use hyper::{Method, Response};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio_rustls::TlsAcceptor;
use url::Url;

use super::authority::{HANDSHAKE, HANDSHAKE_TIMEOUT};
use super::http::{self, Body, Mode};
use super::record::Record;
use super::{Authority, Failure, Proxy};
use crate::exec::Connection;
use crate::policy::egress::{Endpoint, Refusal};

/// The gateway, as one sandbox's proxy reaches it.
#[async_trait]
pub trait Registries: Send + Sync {
    /// What signs its certificates.
    fn authority(&self) -> &Authority;

    /// Whether it answers at `endpoint`, whatever the rules say of that.
    fn answers_at(&self, endpoint: &Endpoint) -> bool;

    /// The answer to `request` for `url`, or `None` if that is not a package's.
    async fn answer(self: Arc<Self>, url: Url, request: Parts) -> Option<Response<Body>>;
}

impl Proxy {
    /// Whether `endpoint` is answered here. A package's file may be on any web host, so one that would be refused is too.
    pub(super) fn answers_for(&self, endpoint: &Endpoint) -> bool {
        self.registries.as_ref().is_some_and(|registries| {
            registries.answers_at(endpoint)
                || ([80, 443].contains(&endpoint.port) && self.rules.check(endpoint).is_err())
        })
    }

    /// The gateway's answer to a request at `endpoint`.
    pub(super) async fn ask_gateway(
        &self,
        scheme: &str,
        endpoint: &Endpoint,
        request: Parts,
    ) -> Result<Response<Body>, Failure> {
        let url = Url::parse(&format!("{scheme}://{endpoint}{}", request.uri.path())).ok();
        let is_reading = matches!(request.method, Method::GET | Method::HEAD)
            && request.uri.path().starts_with('/');
        let answer = match self.registries.clone().zip(url).filter(|_| is_reading) {
            Some((registries, url)) => registries.answer(url, request).await,
            None => None,
        };
        answer.ok_or_else(|| match self.rules.check(endpoint) {
            Ok(()) | Err(Refusal::Registry) => Refusal::NotAPackage.into(),
            Err(refusal) => refusal.into(),
        })
    }
}

/// Serves a tunnel to `endpoint` as if this were that server.
pub(super) async fn stand_in(
    proxy: Arc<Proxy>,
    client: Connection,
    endpoint: Endpoint,
) -> io::Result<()> {
    let open = async {
        let mut client = BufReader::new(client);
        let Some(registries) = proxy.registries.as_ref() else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        if client.fill_buf().await?.first() != Some(&HANDSHAKE) {
            return Ok((Box::new(client) as Connection, "http"));
        }
        let config =
            registries.authority().server_config(&endpoint.host).map_err(io::Error::other)?;
        io::Result::Ok((
            Box::new(TlsAcceptor::from(config).accept(client).await?) as Connection,
            "https",
        ))
    };
    match tokio::time::timeout(HANDSHAKE_TIMEOUT, open).await? {
        Ok((client, scheme)) => http::serve(proxy, client, Mode::Gateway(scheme, endpoint)).await,
        Err(error) => {
            Record::new(&proxy, Some(endpoint)).fail(&Refusal::Untrusted.into());
            Err(error)
        }
    }
}

//! The proxy as a client sees it: CONNECT, and requests for `http://` URLs.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};

use super::Proxy;
use super::decrypted::exchange;
use super::dial::{Purpose, dial};
use super::failure::Failure;
use super::forward::{Kept, Upstream, forward};
use super::record::Record;
use super::registries::stand_in;
use super::secrets::Secrets;
use super::tunnel::splice;
use crate::exec::Connection;
use crate::policy::egress::{Endpoint, Refusal};
use crate::sync::lock;

pub(super) const BUFFER_BYTES: usize = 64 * 1024;
/// How long a client may keep a connection with no request on it.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const HTTP_PORT: u16 = 80;
pub(super) const HTTPS_PORT: u16 = 443;

/// The body of an answer.
pub type Body = UnsyncBoxBody<Bytes, io::Error>;
/// What goes on with a connection once it is no longer HTTP.
pub(super) type AfterUpgrade = BoxFuture<'static, io::Result<()>>;

/// What a connection is served as.
pub(super) enum Mode {
    Proxy,
    /// A tunnel to the HTTP port. Many sites share an address there, so each request's host is checked.
    Within(Endpoint),
    /// A tunnel whose requests the gateway answers, by the scheme of their URLs.
    Gateway(&'static str, Endpoint),
    /// A tunnel to a host that has a secret, whose TLS has ended here.
    Decrypted(Arc<Secrets>, Endpoint),
    /// One past the sandbox's limit.
    Full,
}

pub(super) fn serve(proxy: Arc<Proxy>, connection: Connection, mode: Mode) -> AfterUpgrade {
    Box::pin(async move {
        let after_upgrade = Mutex::new(None);
        let kept = Kept::default();
        let service = hyper::service::service_fn(|request| async {
            let (response, next) = respond(&proxy, &mode, &kept, request).await;
            *lock(&after_upgrade) = next;
            Ok::<_, Infallible>(response)
        });
        let served = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(BUFFER_BYTES)
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(connection), service)
            .with_upgrades();
        match (served.await, after_upgrade.into_inner().unwrap_or_else(PoisonError::into_inner)) {
            (Ok(()), Some(after_upgrade)) => after_upgrade.await,
            (Err(error), _) if error.is_parse() => {
                proxy.pace().await;
                Record::new(&proxy, None).fail(&Failure::Unreadable(error.to_string()));
                Ok(())
            }
            (Err(error), _) if !error.is_timeout() => Err(io::Error::other(error)),
            _ => Ok(()),
        }
    })
}

async fn respond(
    proxy: &Arc<Proxy>,
    mode: &Mode,
    kept: &Kept,
    mut request: Request<Incoming>,
) -> (Response<Body>, Option<AfterUpgrade>) {
    let uri = request.uri();
    let is_connect = request.method() == Method::CONNECT;
    let authority = match (uri.authority(), mode) {
        (None, Mode::Within(_) | Mode::Decrypted(..)) => {
            request.headers().get(header::HOST).and_then(|host| host.to_str().ok())
        }
        (authority, _) => authority.map(|authority| authority.as_str()),
    };
    let is_http =
        uri.scheme_str().is_none_or(|scheme| matches!(scheme, "http" | "ws")) && !is_connect;
    let default_port = match mode {
        Mode::Decrypted(..) => Some(HTTPS_PORT),
        _ if is_http => Some(HTTP_PORT),
        _ => uri.scheme().map(|_| HTTPS_PORT),
    };
    let endpoint = authority.and_then(|authority| Endpoint::parse(authority, default_port));
    let answer = |record: &Record, failure: Failure| {
        (refusal(failure.status(), record.fail(&failure)), None)
    };
    let record = |endpoint| Record::new(proxy, endpoint);
    let ask_gateway = async |scheme, endpoint: &Endpoint, request: Request<Incoming>| match proxy
        .ask_gateway(scheme, endpoint, request.into_parts().0)
        .await
    {
        // A package that is served adds no event of the proxy's, and a large lock has thousands.
        Ok(response) if response.status().is_success() => (response, None),
        refused => {
            proxy.pace().await;
            match refused {
                Ok(response) => (response, None),
                Err(failure) => answer(&record(Some(endpoint.clone())), failure),
            }
        }
    };
    if proxy.is_held().await {
        proxy.pace().await;
        return answer(&record(endpoint), Failure::Held);
    }
    match (mode, &endpoint) {
        (Mode::Gateway(scheme, meant), _) => return ask_gateway(scheme, meant, request).await,
        (Mode::Proxy, Some(endpoint)) if is_http && proxy.answers_for(endpoint) => {
            return ask_gateway("http", endpoint, request).await;
        }
        // Pacing bounds the audit log, which has one event for all that a connection carries.
        (Mode::Decrypted(..), _) if kept.is_open() => {}
        _ => proxy.pace().await,
    }
    match (mode, endpoint) {
        (Mode::Proxy, Some(endpoint)) if is_connect && proxy.answers_for(&endpoint) => {
            let proxy = Arc::clone(proxy);
            established(hyper::upgrade::on(&mut request), |client| {
                stand_in(proxy, client, endpoint)
            })
        }
        (Mode::Full, endpoint) => answer(&record(endpoint), Failure::TooMany),
        (Mode::Within(meant) | Mode::Decrypted(_, meant), endpoint)
            if !is_http || endpoint.as_ref() != Some(meant) =>
        {
            answer(&record(Some(meant.clone())), Refusal::HostHeader.into())
        }
        (Mode::Decrypted(secrets, meant), _) => {
            match exchange(proxy, secrets, meant, request, kept).await {
                Ok(response) => (response, None),
                Err((record, failure)) => answer(&record, failure),
            }
        }
        (_, Some(endpoint)) if is_http => {
            let open = kept.take(&endpoint).await;
            let record = open
                .as_ref()
                .map_or_else(|| record(Some(endpoint.clone())), |open| Arc::clone(&open.record));
            let forwarded = async {
                proxy
                    .keys
                    .iter()
                    .try_for_each(|keys| keys.secrets.check_plain(&request, &endpoint))?;
                let upstream = match open {
                    Some(open) => open,
                    None => Upstream::open(&record, &endpoint).await?,
                };
                forward(upstream, request, kept).await
            };
            forwarded.await.unwrap_or_else(|failure| answer(&record, failure))
        }
        (_, Some(endpoint)) if is_connect => {
            let client = hyper::upgrade::on(&mut request);
            let is_permitted = proxy.rules.check(&endpoint).is_ok();
            let keys = proxy.keys.clone().filter(|keys| keys.secrets.are_for(&endpoint));
            if is_permitted && endpoint.port == HTTP_PORT {
                let proxy = Arc::clone(proxy);
                return established(client, |client| serve(proxy, client, Mode::Within(endpoint)));
            } else if let Some(keys) = keys.filter(|_| is_permitted) {
                let proxy = Arc::clone(proxy);
                return established(client, |client| keys.serve(proxy, client, endpoint));
            }
            let record = record(Some(endpoint.clone()));
            match dial(&record, &endpoint, Purpose::Tunnel).await {
                Ok(server) => established(client, |client| async move {
                    splice(client, server.connection, Some(&endpoint), &record).await
                }),
                Err(failure) => answer(&record, failure),
            }
        }
        (_, endpoint) => answer(&record(endpoint), Failure::Malformed),
    }
}

/// Accepts a CONNECT, and then does `work` with the client's connection.
pub(super) fn established<F: Future<Output = io::Result<()>> + Send>(
    client: OnUpgrade,
    work: impl FnOnce(Connection) -> F + Send + 'static,
) -> (Response<Body>, Option<AfterUpgrade>) {
    let after_upgrade =
        async { work(Box::new(TokioIo::new(client.await.map_err(io::Error::other)?))).await };
    (Response::default(), Some(Box::pin(after_upgrade)))
}

/// The reason is in the status line too, since that is all that most clients show of a CONNECT.
fn refusal(status: StatusCode, reason: String) -> Response<Body> {
    let phrase = format!("{}: {reason}", status.canonical_reason().unwrap_or_default());
    let mut response = Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, "text/plain; charset=utf-8")
        .header(header::CONNECTION, "close");
    if let Ok(phrase) = ReasonPhrase::try_from(phrase) {
        response = response.extension(phrase);
    }
    let body = Full::from(format!("ak-sandbox: {reason}\n")).map_err(|never| match never {});
    response.body(body.boxed_unsync()).unwrap_or_default()
}

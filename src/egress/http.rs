//! The proxy as a client sees it: CONNECT, and requests for `http://` URLs.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio_util::task::AbortOnDropHandle;

use super::Proxy;
use super::dial::{Purpose, Server, dial};
use super::failure::Failure;
use super::record::Record;
use super::tunnel::splice;
use crate::exec::Connection;
use crate::policy::egress::{Endpoint, Refusal};

const BUFFER_BYTES: usize = 64 * 1024;
/// How long a client may keep a connection with no request on it.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const HTTP_PORT: u16 = 80;
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

type Body = UnsyncBoxBody<Bytes, hyper::Error>;
/// What goes on with a connection once it is no longer HTTP.
type Sequel = BoxFuture<'static, ()>;

/// What a connection is served as.
pub(super) enum Mode {
    Proxy,
    /// A tunnel to the HTTP port. Many sites share an address there, so each request's host is checked.
    Within(Endpoint),
    /// One past the sandbox's limit.
    Full,
}

pub(super) fn serve(
    proxy: Arc<Proxy>,
    connection: Connection,
    mode: Mode,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let sequel = Mutex::new(None);
        let service = hyper::service::service_fn(|request| async {
            let (response, next) = respond(&proxy, &mode, request).await;
            *sequel.lock().unwrap_or_else(PoisonError::into_inner) = next;
            Ok::<_, Infallible>(response)
        });
        let served = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(BUFFER_BYTES)
            .half_close(true)
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(connection), service)
            .with_upgrades();
        match (served.await, sequel.into_inner().unwrap_or_else(PoisonError::into_inner)) {
            (Ok(()), Some(sequel)) => sequel.await,
            (Err(error), _) if error.is_parse() => {
                proxy.pace().await;
                Record::new(&proxy, None).fail(&Failure::Malformed);
            }
            _ => {}
        }
    })
}

async fn respond(
    proxy: &Arc<Proxy>,
    mode: &Mode,
    mut request: Request<Incoming>,
) -> (Response<Body>, Option<Sequel>) {
    proxy.pace().await;
    let (uri, is_connect) = (request.uri(), request.method() == Method::CONNECT);
    let authority = match (uri.authority(), mode) {
        (None, Mode::Within(_)) => {
            request.headers().get(header::HOST).and_then(|host| host.to_str().ok())
        }
        (authority, _) => authority.map(|authority| authority.as_str()),
    };
    let is_http = uri.scheme_str().is_none_or(|scheme| scheme == "http") && !is_connect;
    let default_port = if is_http { Some(HTTP_PORT) } else { uri.scheme().map(|_| 443) };
    let endpoint = authority.and_then(|authority| Endpoint::parse(authority, default_port));
    let answer = |record: &Record, failure: Failure| {
        (refusal(failure.status(), record.fail(&failure)), None)
    };
    let record = |endpoint| Record::new(proxy, endpoint);
    match (mode, endpoint) {
        (Mode::Full, endpoint) => answer(&record(endpoint), Failure::TooMany),
        (Mode::Within(meant), endpoint) if !is_http || endpoint.as_ref() != Some(meant) => {
            answer(&record(Some(meant.clone())), Refusal::HostHeader.into())
        }
        (_, Some(endpoint)) if is_http => {
            let record = record(Some(endpoint.clone()));
            forward(&record, &endpoint, request)
                .await
                .unwrap_or_else(|failure| answer(&record, failure))
        }
        (_, Some(endpoint)) if is_connect => {
            let client = hyper::upgrade::on(&mut request);
            if endpoint.port == HTTP_PORT && proxy.rules.check(&endpoint).is_ok() {
                let proxy = Arc::clone(proxy);
                return established(client, |client| serve(proxy, client, Mode::Within(endpoint)));
            }
            let record = record(Some(endpoint.clone()));
            match dial(&record, &endpoint, Purpose::Tunnel).await {
                Ok(server) => established(client, |client| async move {
                    splice(client, server.connection, Some(&endpoint), &record).await;
                }),
                Err(failure) => answer(&record, failure),
            }
        }
        (_, endpoint) => answer(&record(endpoint), Failure::Malformed),
    }
}

/// Accepts a CONNECT, and then does `work` with the client's connection.
fn established<F: Future<Output = ()> + Send>(
    client: OnUpgrade,
    work: impl FnOnce(Connection) -> F + Send + 'static,
) -> (Response<Body>, Option<Sequel>) {
    let sequel = async {
        if let Ok(client) = client.await {
            work(Box::new(TokioIo::new(client))).await;
        }
    };
    (Response::default(), Some(Box::pin(sequel)))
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

/// Sends `request` on a connection of its own.
async fn forward(
    record: &Arc<Record>,
    endpoint: &Endpoint,
    mut request: Request<Incoming>,
) -> Result<(Response<Body>, Option<Sequel>), Failure> {
    let Server { connection, proxy_login } = dial(record, endpoint, Purpose::Request).await?;
    let (client, wants_websocket) =
        (hyper::upgrade::on(&mut request), strip_hop_by_hop(request.headers_mut()));
    let authority = endpoint.to_string();
    let host = authority.strip_suffix(":80").unwrap_or(&authority);
    let origin = proxy_login.as_ref().map(|_| format!("http://{host}")).unwrap_or_default();
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    *request.uri_mut() = format!("{origin}{}{query}", request.uri().path())
        .parse()
        .map_err(|_| Failure::Malformed)?;
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    headers.insert(header::HOST, host.parse().map_err(|_| Failure::Malformed)?);
    headers.extend(proxy_login.flatten().map(|login| (header::PROXY_AUTHORIZATION, login)));

    let failed = |error: hyper::Error| Failure::unreachable("it gave no HTTP answer", &error);
    let mut builder = hyper::client::conn::http1::Builder::new();
    builder.preserve_header_case(true).title_case_headers(true).max_buf_size(BUFFER_BYTES);
    let (mut sender, connection) =
        builder.handshake(TokioIo::new(connection)).await.map_err(failed)?;
    let driver = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
    let mut response = sender.send_request(request).await.map_err(failed)?;
    let is_websocket = strip_hop_by_hop(response.headers_mut()) && wants_websocket;
    *response.version_mut() = Version::HTTP_11;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        // The server's connection lasts as long as the body does.
        let keep_driver = move |frame| (frame, &driver).0;
        return Ok((response.map(|body| body.map_frame(keep_driver).boxed_unsync()), None));
    } else if !is_websocket {
        return Err(Failure::Unreachable(
            "it switched to a protocol that was not asked for".into(),
        ));
    }
    let (server, record) =
        (hyper::upgrade::on(&mut response).await.map_err(failed)?, Arc::clone(record));
    let (_, sequel) = established(client, |client| async move {
        splice(client, Box::new(TokioIo::new(server)), None, &record).await
    });
    Ok((response.map(|_| Body::default()), sequel))
}

/// Removes the headers that are meant for one hop. Those of a WebSocket upgrade stay, and it says whether there was one.
fn strip_hop_by_hop(headers: &mut HeaderMap) -> bool {
    let is_websocket = headers
        .get(header::UPGRADE)
        .is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let values = headers.get_all(header::CONNECTION).into_iter().flat_map(HeaderValue::to_str);
    let named = Vec::from_iter(
        values.flat_map(|value| value.split(',')).map(|name| name.trim().to_owned()),
    );
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if is_websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
    is_websocket
}

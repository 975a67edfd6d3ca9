//! Carries one HTTP request to its server, on a connection of its own unless that has TLS or is part of a login.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::authority::HANDSHAKE_TIMEOUT;
use super::dial::{Purpose, Server, dial};
use super::failure::Failure;
use super::forgiving::Forgiving;
use super::http::{AfterUpgrade, BUFFER_BYTES, Body, established};
use super::record::Record;
use super::secrets::Secrets;
use super::tunnel::splice;
use crate::policy::egress::Endpoint;
use crate::sync::lock;

/// How long a body waits for a server that may not know `Expect`, as curl has it.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_HEADERS: usize = 1000;
/// Not `transfer-encoding`, which says how the body is coded. hyper does the chunking again by it.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "upgrade",
];

/// A connection to a server.
pub(super) struct Upstream {
    endpoint: Endpoint,
    pub record: Arc<Record>,
    sender: SendRequest<Body>,
    proxy_login: Option<Option<HeaderValue>>,
    driver: Arc<AbortOnDropHandle<hyper::Result<()>>>,
    is_tls: bool,
    /// Whether the server has asked for a login, which NTLM and Negotiate tie to the connection.
    has_login: bool,
}

/// The connection that a client's next request to the same server takes.
#[derive(Default)]
pub(super) struct Kept(Mutex<Option<Upstream>>);

impl Kept {
    pub fn is_open(&self) -> bool {
        let kept = lock(&self.0);
        kept.as_ref().is_some_and(|kept| !kept.sender.is_closed())
    }

    pub async fn take(&self, endpoint: &Endpoint) -> Option<Upstream> {
        let kept = lock(&self.0).take();
        let mut kept = kept.filter(|kept| kept.endpoint == *endpoint)?;
        kept.sender.ready().await.ok().map(|()| kept)
    }
}

fn failed(error: hyper::Error) -> Failure {
    Failure::unreachable("it gave no HTTP answer", &error)
}

impl Upstream {
    pub async fn open(record: &Arc<Record>, endpoint: &Endpoint) -> Result<Self, Failure> {
        Self::over(dial(record, endpoint, Purpose::Request).await?, record, endpoint).await
    }

    /// The same, once the server has proved to be `endpoint`.
    pub async fn open_tls(
        record: &Arc<Record>,
        endpoint: &Endpoint,
        secrets: &Secrets,
    ) -> Result<Self, Failure> {
        let plain = dial(record, endpoint, Purpose::Tunnel).await?.connection;
        let verify = async {
            let name = endpoint.host.to_string().try_into().map_err(io::Error::other)?;
            let handshake = secrets.connector().await?.connect(name, plain);
            tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await?
        };
        let connection = Box::new(verify.await.map_err(|error| {
            Failure::unreachable("the worker could not verify its TLS, and sent it nothing", &error)
        })?);
        let opened = Self::over(Server { connection, proxy_login: None }, record, endpoint).await?;
        Ok(Self { is_tls: true, ..opened })
    }

    async fn over(
        server: Server,
        record: &Arc<Record>,
        endpoint: &Endpoint,
    ) -> Result<Self, Failure> {
        let Server { connection, proxy_login } = server;
        let (sender, connection) = hyper::client::conn::http1::Builder::new()
            .preserve_header_case(true)
            .title_case_headers(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .max_headers(MAX_HEADERS)
            .max_buf_size(BUFFER_BYTES)
            .handshake(TokioIo::new(Forgiving(connection)))
            .await
            .map_err(failed)?;
        let driver = Arc::new(AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades())));
        let record = Arc::clone(record);
        Ok(Self {
            endpoint: endpoint.clone(),
            record,
            sender,
            proxy_login,
            driver,
            is_tls: false,
            has_login: false,
        })
    }
}

pub(super) async fn forward(
    mut upstream: Upstream,
    mut request: Request<Incoming>,
    kept: &Kept,
) -> Result<(Response<Body>, Option<AfterUpgrade>), Failure> {
    let proxy_login = upstream.proxy_login.clone();
    let client = hyper::upgrade::on(&mut request);
    let wants_websocket = strip_hop_by_hop(request.headers_mut());
    let authority = upstream.endpoint.to_string();
    let host =
        authority.strip_suffix(if upstream.is_tls { ":443" } else { ":80" }).unwrap_or(&authority);
    let origin = proxy_login.as_ref().map(|_| format!("http://{host}")).unwrap_or_default();
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    *request.uri_mut() = format!("{origin}{}{query}", request.uri().path())
        .parse()
        .map_err(|_| Failure::Malformed)?;
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    headers.insert(header::HOST, host.parse().map_err(|_| Failure::Malformed)?);
    headers.extend(proxy_login.flatten().map(|login| (header::PROXY_AUTHORIZATION, login)));

    let mut response =
        upstream.sender.send_request(await_continue(request)).await.map_err(failed)?;
    let is_websocket = strip_hop_by_hop(response.headers_mut()) && wants_websocket;
    let record = Arc::clone(&upstream.record);
    *response.version_mut() = Version::HTTP_11;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        let driver = Arc::clone(&upstream.driver);
        upstream.has_login |= response.status() == StatusCode::UNAUTHORIZED;
        *lock(&kept.0) = (upstream.has_login || upstream.is_tls).then_some(upstream);
        let note_cut = move |error| {
            // The server's connection lasts as long as the body does.
            let _ = &driver;
            record.note_cut(&error);
            io::Error::other(error)
        };
        return Ok((response.map(|body| body.map_err(note_cut).boxed_unsync()), None));
    } else if !is_websocket {
        return Err(Failure::Unreachable(
            "it switched to a protocol that was not asked for".into(),
        ));
    }
    let server = Box::new(TokioIo::new(hyper::upgrade::on(&mut response).await.map_err(failed)?));
    let (_, after_upgrade) =
        established(client, |client| async move { splice(client, server, None, &record).await });
    Ok((response.map(|_| Body::default()), after_upgrade))
}

/// hyper tells a client to go on when its body is first read, so that waits until the server has said so.
fn await_continue(mut request: Request<Incoming>) -> Request<Body> {
    if !request.headers().contains_key(header::EXPECT) {
        return request.map(|body| body.map_err(io::Error::other).boxed_unsync());
    }
    let said = Arc::new(Notify::new());
    let heard = Arc::clone(&said);
    hyper::ext::on_informational(&mut request, move |_| said.notify_one());
    request.map(|body| {
        let wait = async move { tokio::time::timeout(CONTINUE_TIMEOUT, heard.notified()).await };
        StreamBody::new(wait.map(|_| BodyStream::new(body)).flatten_stream())
            .map_err(io::Error::other)
            .boxed_unsync()
    })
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

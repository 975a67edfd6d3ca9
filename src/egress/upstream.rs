//! Connections by way of the worker's own proxy.

use std::io;

use bytes::Bytes;
use http_body_util::Empty;
use hyper::Request;
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;

use super::dial::tuned;
use super::failure::Failure;
use crate::exec::Connection;
use crate::policy::egress::Endpoint;

/// A connection to the proxy itself.
pub(super) async fn connect(via: &Intercept) -> Result<Connection, Failure> {
    let host = via.uri().host().unwrap_or_default().trim_matches(['[', ']']);
    let is_tls = match via.uri().scheme_str() {
        Some("http") => false,
        Some("https") => true,
        _ => {
            return Err(Failure::Unreachable(
                "the worker's own proxy is not an http or https one".into(),
            ));
        }
    };
    let port = via.uri().port_u16().unwrap_or(if is_tls { 443 } else { 80 });
    let connect = async {
        let stream = tuned(TcpStream::connect((host, port)).await?)?;
        if !is_tls {
            return Ok(Box::new(stream) as Connection);
        }
        let name = host.to_owned().try_into().map_err(io::Error::other)?;
        io::Result::Ok(Box::new(connector().await?.connect(name, stream).await?))
    };
    connect.await.map_err(|error| {
        Failure::unreachable("the worker's own proxy could not be reached", &error)
    })
}

async fn connector() -> io::Result<&'static TlsConnector> {
    static CONNECTOR: OnceCell<TlsConnector> = OnceCell::const_new();
    CONNECTOR.get_or_try_init(crate::tls::connector).await
}

/// A connection to `endpoint`. It is asked for by name, since such proxies have their own lists of names.
pub(super) async fn tunnel(via: &Intercept, endpoint: &Endpoint) -> Result<Connection, Failure> {
    let failed =
        |error: hyper::Error| Failure::unreachable("the worker's own proxy failed", &error);
    let mut request = Request::connect(endpoint.to_string()).header(HOST, endpoint.to_string());
    if let Some(login) = via.basic_auth() {
        request = request.header(PROXY_AUTHORIZATION, login);
    }
    let request = request.body(Empty::<Bytes>::new()).map_err(|_| Failure::Malformed)?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(connect(via).await?))
            .await
            .map_err(failed)?;
    let _driver =
        tokio_util::task::AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
    let response = sender.send_request(request).await.map_err(failed)?;
    if !response.status().is_success() {
        return Err(Failure::Unreachable(format!(
            "the worker's own proxy answered {}",
            response.status()
        )));
    }
    Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(failed)?)))
}

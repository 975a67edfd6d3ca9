//! Ends the TLS of a tunnel to a host that has a secret, and carries its requests on over TLS of the worker's own.

use std::io;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::{Request, Response};
use rustls::server::Acceptor;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio_rustls::LazyConfigAcceptor;

use super::authority::{HANDSHAKE, HANDSHAKE_TIMEOUT};
use super::dial::{Purpose, dial};
use super::failure::Failure;
use super::forward::{Kept, Upstream, forward};
use super::http::{self, Body, HTTPS_PORT, Mode};
use super::record::Record;
use super::secrets::{Secrets, drop_byte_ranges};
use super::tunnel::splice;
use super::{Authority, Proxy};
use crate::exec::Connection;
use crate::policy::egress::{Endpoint, Refusal};

/// What a proxy needs to give out secrets.
#[derive(Clone)]
pub struct Keys {
    /// The secrets.
    pub secrets: Arc<Secrets>,
    /// What signs the certificates of their hosts.
    pub authority: Arc<Authority>,
}

impl Keys {
    /// Serves a tunnel to `endpoint`, which the rules permit.
    pub(super) async fn serve(
        self,
        proxy: Arc<Proxy>,
        client: Connection,
        endpoint: Endpoint,
    ) -> io::Result<()> {
        let record = || Record::new(&proxy, Some(endpoint.clone()));
        let refuse = |failure: Failure| Err(io::Error::other(record().fail(&failure)));
        let mut client = BufReader::new(client);
        let first = tokio::time::timeout(HANDSHAKE_TIMEOUT, client.fill_buf()).await?;
        match first?.first() {
            None => return Ok(()),
            Some(&HANDSHAKE) => {}
            Some(_) if endpoint.port == HTTPS_PORT => return refuse(Refusal::NotTls.into()),
            // Another service of the host's, such as ssh, gets no secret.
            Some(_) => {
                let record = record();
                let server = dial(&record, &endpoint, Purpose::Tunnel).await;
                let server = server.map_err(|failure| io::Error::other(record.fail(&failure)))?;
                return splice(Box::new(client), server.connection, Some(&endpoint), &record).await;
            }
        }
        let open = async {
            let hello = LazyConfigAcceptor::new(Acceptor::default(), client).await;
            let hello = hello.map_err(|_| Refusal::NotTls)?;
            let protocols = hello.client_hello().alpn().map(Vec::from_iter);
            if protocols
                .is_some_and(|offered| !offered.iter().any(|one| one.starts_with(b"http/1.")))
            {
                return Err(Refusal::OnlyHttp1);
            }
            let config =
                self.authority.server_config(&endpoint.host).map_err(|_| Refusal::NotTls)?;
            hello.into_stream(config).await.map_err(|_| Refusal::UntrustedForSecret)
        };
        match tokio::time::timeout(HANDSHAKE_TIMEOUT, open).await? {
            Ok(client) => {
                http::serve(proxy, Box::new(client), Mode::Decrypted(self.secrets, endpoint)).await
            }
            Err(refusal) => refuse(refusal.into()),
        }
    }
}

/// The host's reply to `request`, or else why there is none, with the record that is to say so.
pub(super) async fn exchange(
    proxy: &Arc<Proxy>,
    secrets: &Secrets,
    endpoint: &Endpoint,
    mut request: Request<Incoming>,
    kept: &Kept,
) -> Result<Response<Body>, (Arc<Record>, Failure)> {
    let new_record = || Record::new(proxy, Some(endpoint.clone()));
    let exchange =
        secrets.prepare(&mut request, endpoint).await.map_err(|failure| (new_record(), failure))?;
    if drop_byte_ranges(request.headers_mut()) {
        proxy.notices.add(format!(
            "a request's Range was left out, since {endpoint} has a secret and sends only whole replies; fetch all of it, and cut that here"
        ));
    }
    let upstream = kept.take(endpoint).await;
    let record = upstream.as_ref().map_or_else(new_record, |upstream| Arc::clone(&upstream.record));
    let sent = async {
        let upstream = match upstream {
            Some(upstream) => upstream,
            None => Upstream::open_tls(&record, endpoint, secrets).await?,
        };
        record.note_secrets(exchange.names());
        exchange.finish(forward(upstream, request, kept).await?.0)
    };
    sent.await.map_err(|failure| (record, failure))
}

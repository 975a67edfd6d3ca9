//! The gateway as an installer sees it: the variables that point to it, and HTTP.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE};
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use tokio_util::io::ReaderStream;

use super::{Install, Refusal};
use crate::exec::{Connection, Loopback};

const BUFFER_BYTES: usize = 64 * 1024;

type Body = BoxBody<Bytes, std::io::Error>;

fn full(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed()
}

impl Loopback for Install {
    /// Variables outrank any config file that the agent may have planted.
    fn environment(&self, port: u16) -> Vec<(String, String)> {
        let address = self.address.get_or_init(|| format!("http://127.0.0.1:{port}"));
        let mut variables = self.protocol().environment(address, self.rules.permits_scripts());
        variables.extend(["no_proxy", "NO_PROXY"].map(|name| (name.into(), "127.0.0.1".into())));
        variables
    }

    fn serve(self: Arc<Self>, connection: Connection) -> BoxFuture<'static, ()> {
        let service = hyper::service::service_fn(move |request| {
            let install = Arc::clone(&self);
            async move { Ok::<_, Infallible>(install.respond(&request).await) }
        });
        let served = hyper::server::conn::http1::Builder::new()
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(TokioIo::new(connection), service);
        // A connection that fails is the installer's to report.
        Box::pin(async move { drop(served.await) })
    }
}

impl Install {
    async fn respond(&self, request: &Request<Incoming>) -> Response<Body> {
        let path = percent_decode_str(request.uri().path()).decode_utf8_lossy();
        let route = self.protocol().route(&path);
        let answer = match route.filter(|_| matches!(*request.method(), Method::GET | Method::HEAD))
        {
            Some((name, filename)) => {
                let answer = self.answer(&name, filename, request.method() == Method::GET).await;
                answer
                    .map_err(|refusal| refusal.about(&name))
                    .inspect_err(|refusal| self.note(refusal))
            }
            None => Err(Refusal::unknown("the gateway serves only packages".into())),
        };
        let (status, kind, length, body) = match answer {
            Ok((kind, length, body)) => (200, kind, length, body),
            Err(Refusal { status, message }) => {
                let body = Bytes::from(serde_json::json!({"error": message}).to_string());
                (status, "application/json", body.len() as u64, full(body))
            }
        };
        let response = Response::builder()
            .status(status)
            .header(CONTENT_TYPE, kind)
            .header(CONTENT_LENGTH, length);
        response.header(CACHE_CONTROL, "no-store").body(body).unwrap_or_default()
    }

    async fn answer(
        &self,
        name: &str,
        filename: Option<&str>,
        is_download: bool,
    ) -> Result<(&'static str, u64, Body), Refusal> {
        let page = self.page(name).await?;
        let Some(filename) = filename else {
            return Ok((page.content_type, page.body.len() as u64, full(page.body.clone())));
        };
        let listed = page
            .files
            .get(filename)
            .ok_or_else(|| Refusal::by_rule("a file was asked for that is not listed".into()))?;
        let file = self.file(name, listed).await?;
        if is_download && !listed.is_metadata {
            self.note_served(name, listed);
        }
        let length = file.metadata()?.len();
        let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), 4 * BUFFER_BYTES);
        Ok((
            "application/octet-stream",
            length,
            BodyExt::boxed(StreamBody::new(chunks.map_ok(Frame::data))),
        ))
    }
}

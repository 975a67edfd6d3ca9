//! The gateway as an installer sees it: the variables that point to it, and HTTP.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{ACCEPT, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap};
use hyper::http::request;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;

use super::run::Run;
use crate::ecosystems::registry::{Hide, Layout, RegistryFile, Release};
use crate::exec::{Connection, Loopback, Program, Service};
use crate::gateway::Located;
use crate::gateway::refusal::Refusal;
use crate::gateway::upstream::store::Reader;
use crate::gateway::upstream::store::Section;
use crate::gateway::vet::notice::Finding;

const BUFFER_BYTES: usize = 64 * 1024;

type Body = UnsyncBoxBody<Bytes, std::io::Error>;

impl Loopback for Run {
    /// Variables outrank any config file that the agent may have planted.
    fn announce(&self, program: &mut Program, port: u16) {
        let address = self.address.get_or_init(|| format!("http://127.0.0.1:{port}"));
        let rules = &self.needs.vetting.rules;
        let survey = self.needs.vetting.survey();
        let tooling = rules.ecosystem.tooling();
        tooling.add_arguments(&mut program.argv, address, survey);
        program.env.extend(tooling.environment(address, rules.permits_scripts(), survey));
        program.argv.extend(
            self.step
                .document_options
                .iter()
                .map(|(option, path)| format!("{option}={address}{path}")),
        );
        program.env.extend(self.step.variables.iter().cloned());
        program.env.extend(["no_proxy", "NO_PROXY"].map(|name| (name.into(), "127.0.0.1".into())));
    }
}

impl Service for Run {
    fn serve(self: Arc<Self>, connection: Connection) -> BoxFuture<'static, std::io::Result<()>> {
        let service = hyper::service::service_fn(move |request| {
            let run = Arc::clone(&self);
            async move { Ok::<_, Infallible>(run.respond(&request).await) }
        });
        let served = hyper::server::conn::http1::Builder::new()
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(TokioIo::new(connection), service);
        // A connection that fails is the installer's to report.
        Box::pin(async move { served.await.or(Ok(())) })
    }
}

impl Run {
    /// Answers an installer that the agent has started, or gives `None` if it asks for what is not the registry's.
    pub async fn respond_to(
        &self,
        located: &Located,
        request: &request::Parts,
    ) -> Option<Response<Body>> {
        let Located { index, route, foreign_path, .. } = located;
        self.address.get_or_init(|| index.as_str().trim_end_matches('/').to_owned());
        if let Some(filename) = &route.filename {
            match (self.find_listed(&route.name, filename).await, foreign_path) {
                (Ok(file), Some(path))
                    if !self.install.fetcher.protocol.is_address_of(path, &file) =>
                {
                    return None;
                }
                (Err(Refusal::NotFound | Refusal::NotListed), Some(_)) => return None,
                (Err(refusal), _) => return Some(self.reply(&route.name, Err(refusal))),
                (Ok(_), _) => {}
            }
        }
        let answer = self.answer(route, accept(&request.headers), request.method == Method::GET);
        Some(self.reply(&route.name, answer.await))
    }

    /// The file that a lock file names, which may be an archive that is served only as what is built from it.
    async fn find_listed(&self, name: &str, filename: &str) -> Result<RegistryFile, Refusal> {
        let fetcher = &self.install.fetcher;
        if let Some(entry) = self.needs.vetting.rules.denial(name, None) {
            return Err(Refusal::Hidden(None, Hide::Denied(entry)));
        }
        self.admit(name, None).await?;
        let listing = self.listing(name).await?;
        let (found, archive) =
            (fetcher.file_in(&listing, filename).await, Some(filename.to_owned()));
        let is_built =
            move |releases: &[Release]| releases.iter().any(|release| release.archive == archive);
        match found {
            Err(Refusal::NotListed) if fetcher.with_releases(&listing, is_built).await? => Err(Refusal::Limit(
                "its source archive is not served, since no package's build may run in this sandbox; use install_packages, which has it built in another".into(),
            )),
            found => found,
        }
    }

    async fn respond(&self, request: &Request<Incoming>) -> Response<Body> {
        let path = percent_decode_str(request.uri().path()).decode_utf8_lossy();
        if let Some(document) = self.step.documents.get(path.as_ref()) {
            let kind = if path.ends_with('/') { "text/html" } else { "application/octet-stream" };
            return whole(200, kind, document.clone().into());
        }
        let protocol = self.install.fetcher.protocol;
        let is_reading = matches!(*request.method(), Method::GET | Method::HEAD);
        if let Layout::Catalogue(catalogue) = protocol.layout()
            && is_reading
            && catalogue.is_asked_for(&path)
        {
            return self.reply("the index", self.catalogue(catalogue, &path).await);
        }
        let locked = self.needs.vetting.survey().addresses.get(request.uri().path());
        let Some(route) =
            protocol.route(locked.map_or(&path, String::as_str)).filter(|_| is_reading)
        else {
            return error(404, "the gateway serves only packages");
        };
        let accept = accept(request.headers());
        self.reply(&route.name, self.answer(&route, accept, request.method() == Method::GET).await)
    }

    fn reply(&self, subject: &str, answer: Result<(&str, Section), Refusal>) -> Response<Body> {
        match answer {
            Ok((kind, content)) => response(
                200,
                kind,
                content.length,
                chunks(content.reader(&self.install.fetcher.work.ended)),
            ),
            Err(refusal) => {
                self.note(subject, &refusal);
                error(
                    refusal.status(),
                    &format!("{subject}: {}", Finding::of(subject, &refusal).text),
                )
            }
        }
    }
}

fn accept(headers: &HeaderMap) -> &str {
    headers.get(ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn response(status: u16, kind: &str, length: u64, body: Body) -> Response<Body> {
    let response = Response::builder()
        .status(status)
        .header(CONTENT_TYPE, kind)
        .header(CONTENT_LENGTH, length);
    response.header(CACHE_CONTROL, "no-store").body(body).unwrap_or_default()
}

fn error(status: u16, message: &str) -> Response<Body> {
    whole(status, "application/json", serde_json::json!({"error": message}).to_string().into())
}

fn whole(status: u16, kind: &str, body: Bytes) -> Response<Body> {
    response(
        status,
        kind,
        body.len() as u64,
        Full::new(body).map_err(|never| match never {}).boxed_unsync(),
    )
}

fn chunks(reader: Reader) -> Body {
    StreamBody::new(reader.chunks().map_ok(Frame::data)).boxed_unsync()
}

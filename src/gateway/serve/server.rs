//! The gateway as an installer sees it: the variables that point to it, and HTTP.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use hyper::header::{ACCEPT, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap};
use hyper::http::request;
use hyper::{Method, Response};
use url::Url;

use super::run::Run;
use crate::ecosystems::registry::{Layout, Release, Route};
use crate::ecosystems::tooling::INSTALLER_PATH;
use crate::exec::Program;
use crate::gateway::Located;
use crate::gateway::addresses::Subject;
use crate::gateway::refusal::Refusal;
use crate::gateway::upstream::store::{Reader, Section};
use crate::gateway::vet::notice::Finding;

type Body = UnsyncBoxBody<Bytes, std::io::Error>;
type Answer = Result<(&'static str, Section), Refusal>;

impl Run {
    /// Points `program` at the index. Variables outrank any config file that the agent may have planted.
    pub fn aim(&self, program: &mut Program) {
        let Some((ecosystem, address)) = self.install.addresses.told().next() else { return };
        let vetting = &self.needs.vetting;
        let tooling = ecosystem.tooling();
        tooling.add_arguments(&mut program.argv, address, vetting.survey());
        program.env.extend(tooling.environment(
            address,
            vetting.rules.permits_scripts(),
            vetting.survey(),
        ));
    }

    /// Answers the installer of an install, or gives `None` if it asks for what is not the registry's.
    pub async fn respond_at(
        &self,
        mut url: Url,
        request: &request::Parts,
    ) -> Option<Response<Body>> {
        // A registry lays its files out as it likes, and a lock file says which release a path means.
        if let Some(usual) = self.needs.vetting.before.addresses.usual_path(url.path()) {
            url.set_path(usual);
        }
        let addresses = &self.install.addresses;
        if let Some(installer) = self.needs.vetting.rules.ecosystem.tooling().fetched_installer()
            && addresses.all().any(|index| index.join(INSTALLER_PATH).is_ok_and(|at| at == url))
        {
            return Some(self.reply(installer.package(), self.installer_program(installer).await));
        }
        // An installer does without a registry's other services, which npm's has below that name.
        let is_service = |index: &Url| {
            url.as_str().strip_prefix(index.as_str()).is_some_and(|rest| rest.starts_with("-/"))
        };
        match addresses.locate(&url) {
            Some(located) => self.respond_to(&located, request).await,
            None => addresses
                .all()
                .any(is_service)
                .then(|| error(404, "the gateway serves only packages")),
        }
    }

    /// The same for a request that has been located.
    pub async fn respond_to(
        &self,
        located: &Located,
        request: &request::Parts,
    ) -> Option<Response<Body>> {
        let Located { index, subject, foreign_path, ecosystem } = located;
        self.answer_as(index);
        match (subject, ecosystem.protocol().layout()) {
            (Subject::Package(route), _) => {
                if let Some(path) = foreign_path {
                    match self.is_ours(route, path).await {
                        Ok(true) => {}
                        Ok(false) | Err(Refusal::NotFound | Refusal::NotListed) => return None,
                        Err(refusal) => return Some(self.reply(&route.name, Err(refusal))),
                    }
                }
                let answer =
                    self.answer(route, accept(&request.headers), request.method == Method::GET);
                Some(self.reply(&route.name, answer.await))
            }
            (Subject::Release(name, version), _) => {
                Some(self.reply(name, self.release_page(name, version, index).await))
            }
            (Subject::Catalogue(path), Layout::Catalogue(catalogue)) => {
                Some(match catalogue.content_type(path) {
                    Some(kind) => {
                        self.reply("the index", self.catalogue(catalogue, path, kind).await)
                    }
                    None => error(404, "the gateway does not serve the index in this form"),
                })
            }
            (Subject::Catalogue(_), Layout::Pages(_)) => None,
        }
    }

    /// Has the pages name `index` as their own address, unless they have one.
    pub(super) fn answer_as(&self, index: &Url) {
        self.address.get_or_init(|| index.as_str().trim_end_matches('/').to_owned());
    }

    /// Whether `path`, on a host that is no index's, means the registry's file of that name and not a namesake.
    async fn is_ours(&self, route: &Route, path: &str) -> Result<bool, Refusal> {
        let listing = self.permitted_listing(&route.name).await?;
        let file = self
            .file_in(&route.name, &listing, route.filename.as_deref().unwrap_or_default())
            .await?;
        let protocol = self.install.fetcher.protocol;
        let locked =
            self.needs.vetting.plan.lock.hashes(&route.name, &protocol.version_key(&file.version));
        Ok(!locked.is_empty() || protocol.is_address_of(path, &file))
    }

    async fn release_page(&self, name: &str, version: &str, index: &Url) -> Answer {
        let fetcher = &self.install.fetcher;
        let protocol = fetcher.protocol;
        let Layout::Pages(paged) = protocol.layout() else { return Err(Refusal::NotFound) };
        let listing = self.permitted_listing(name).await?;
        let key = protocol.version_key(version);
        let find = move |releases: &[Release]| {
            releases.iter().find(|release| protocol.version_key(&release.version) == key).cloned()
        };
        let release = fetcher.with_releases(&listing, find).await?.ok_or(Refusal::NotListed)?;
        if let Some(why) = release.hidden {
            return Err(Refusal::Hidden(Some(release.version), why));
        }
        let best = fetcher.file_in(&listing, &release.filename).await?;
        let (_, body) = listing.bodies.last().cloned().ok_or(Refusal::NotListed)?;
        let address = index.join(&paged.page_path(name)).map_err(|_| Refusal::NotListed)?;
        let store = Arc::clone(&self.store);
        let mut reader = body.reader(&fetcher.work.ended);
        let write = move || {
            let page = paged.release_page(&reader.read_up_to(u64::MAX)?, &address, &best);
            Ok(("application/json", store.add(&page.ok_or(Refusal::NotListed)?)?))
        };
        fetcher.work.read(4 * body.length, write).await
    }

    fn reply(&self, subject: &str, answer: Answer) -> Response<Body> {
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

//! An ecosystem with one index for all names, served over HTTP. Its index has a line for each release: the name, the
//! version, and what it needs. A file holds its own name.

use std::io::{self, BufRead};
use std::sync::{Arc, Mutex};

use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::ecosystems::plan::Plan;
use crate::ecosystems::registry::{
    Catalogue, Dependency, Filter, Layout, Page, Platform, Protocol, RawPage, RegistryFile,
    Release, Route,
};
use crate::ecosystems::tooling::Tooling;
use crate::ecosystems::{self, Digest, Ecosystem, Pattern, Rejection, Spec, Version};
use crate::exec::Limit;
use crate::gateway::upstream::index::Index;
use crate::gateway::{Gateway, InstallRequest};

const INDEX: &str = "app 1 lib\nlib 1\nother 1\nlib 2 extra\nextra 1\n";

struct Lines;

/// Its specs and versions are written as this one's.
fn like() -> &'static dyn Ecosystem {
    ecosystems::named(ecosystems::DEFAULT).unwrap()
}

impl Ecosystem for Lines {
    fn name(&self) -> &'static str {
        like().name()
    }
    fn aliases(&self) -> &'static [&'static str] {
        &[]
    }
    fn language_aliases(&self) -> &'static [&'static str] {
        &[]
    }
    fn parse_spec<'a>(&self, spec: &'a str) -> Result<Spec<'a>, Rejection> {
        like().parse_spec(spec)
    }
    fn normalise(&self, name: &str) -> String {
        name.into()
    }
    fn parse_pattern(&self, entry: &str) -> Option<Pattern> {
        like().parse_pattern(entry)
    }
    fn pin(&self, name: &str, version: &str) -> String {
        like().pin(name, version)
    }
    fn purl_type(&self) -> &'static str {
        "generic"
    }

    fn osv_name(&self) -> &'static str {
        "Lines"
    }
    fn version(&self, text: &str) -> Option<Version> {
        like().version(text)
    }
    fn protocol(&self) -> &'static dyn Protocol {
        &Self
    }
    fn tooling(&self) -> &'static dyn Tooling {
        like().tooling()
    }
}

impl Catalogue for Lines {
    fn paths(&self, _: &Platform) -> Vec<String> {
        vec!["index".into()]
    }

    fn split(
        &self,
        _: &str,
        file: &mut dyn BufRead,
        keep: &mut dyn FnMut(&str, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        file.lines().try_for_each(|line| {
            let line = line? + "\n";
            keep(line.split_once(' ').ok_or(io::ErrorKind::InvalidData)?.0, line.as_bytes())
        })
    }

    fn is_asked_for(&self, path: &str) -> bool {
        path == "/index"
    }

    fn join(
        &self,
        _: &str,
        pages: &mut dyn Iterator<Item = io::Result<Vec<u8>>>,
    ) -> io::Result<(&'static str, Vec<u8>)> {
        Ok(("text/plain", pages.collect::<io::Result<Vec<_>>>()?.concat()))
    }
}

impl Protocol for Lines {
    fn layout(&self) -> Layout {
        Layout::Catalogue(&Self)
    }
    fn well_known_packages(&self) -> &'static [&'static str] {
        &[]
    }

    fn route_file(&self, path: &str) -> Option<Route> {
        let filename = path.strip_prefix('/')?;
        Some(Route {
            name: filename.split_once('-')?.0.into(),
            filename: Some(filename.into()),
            is_metadata: false,
        })
    }

    fn read_page(&self, name: &str, raw: RawPage, filter: &dyn Filter) -> Option<Page> {
        let (mut files, mut body, mut mentions) = (Vec::new(), String::new(), Vec::new());
        for line in str::from_utf8(&raw.body).ok()?.split_inclusive('\n') {
            let mut words = line.split_whitespace().skip(1).map(String::from);
            let (version, needs) = (words.next()?, Vec::from_iter(words));
            let filename = format!("{name}-{version}");
            let hashes = vec![Digest::sha256_of(filename.as_bytes()).ok()?];
            let mut file = RegistryFile {
                url: filename.clone(),
                filename,
                version,
                hashes,
                is_usable: true,
                details: needs.join(" "),
                ..RegistryFile::default()
            };
            filter.apply(&mut file, None);
            if file.hidden.is_none() {
                body += line;
                mentions.extend(needs);
            }
            files.push(file);
        }
        Some(Page { base: raw.url, bodies: vec![("text/plain", body.into())], files, mentions })
    }

    fn lists_dependencies(&self) -> bool {
        true
    }
    fn listed_dependencies(&self, file: &RegistryFile) -> Vec<Dependency> {
        file.details
            .split_whitespace()
            .filter_map(|name| self.dependency(name, &Platform::new()))
            .collect()
    }
    fn dependency(&self, text: &str, platform: &Platform) -> Option<Dependency> {
        like().protocol().dependency(text, platform)
    }
    fn satisfies(&self, range: &str, version: &str) -> bool {
        like().protocol().satisfies(range, version)
    }
    fn is_prerelease(&self, _: &str) -> bool {
        false
    }
    fn version_key(&self, version: &str) -> String {
        version.into()
    }
    fn pick<'a>(&self, releases: &[&'a Release], ranges: &[&str]) -> Option<&'a Release> {
        like().protocol().pick(releases, ranges)
    }
}

async fn listen(serve: impl Fn(tokio::net::TcpStream) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            serve(client);
        }
    });
    url
}

/// Asks for each of `paths` as an installer of `app` would. Gives the answers, and what the registry was asked.
async fn ask(
    index: &'static str,
    policy: Value,
    paths: &[&str],
) -> (Vec<(u16, String)>, Vec<String>) {
    let asked = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&asked);
    let registry = hyper::service::service_fn(move |request: hyper::Request<_>| {
        let path = request.uri().path().trim_start_matches('/').to_owned();
        noted.lock().unwrap().push(path.clone());
        let body = if path == "index" { index.into() } else { path };
        std::future::ready(hyper::Response::builder().body(Full::<bytes::Bytes>::from(body)))
    });
    let url = listen(move |client| {
        tokio::spawn(
            hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(client), registry.clone()),
        );
    })
    .await;
    let cache = tempfile::tempdir().unwrap();
    let settings = json!({"package_cache_dir": cache.path(), "package_registries": {Lines.name(): {"url": url}}});
    let settings = serde_json::from_value(settings).unwrap();
    let mut gateway = Gateway::new(Arc::new(settings), Arc::default()).unwrap();
    let index = Index::new(&serde_json::from_value(json!({"url": url})).unwrap(), &Lines).unwrap();
    gateway.indexes.insert(Lines.name(), vec![Arc::new(index)]);
    let request = InstallRequest {
        ecosystem: &Lines,
        plan: Arc::new(Plan { specs: vec!["app".into()], ..Plan::default() }),
        policy: serde_json::from_value(policy).unwrap(),
        rule: None,
        builder: None,
        saver: None,
        keeps_pages: false,
        source_failure: Default::default(),
        requester: String::new(),
        progress: Arc::default(),
    };
    let limit = Limit::new(60.0, Default::default());
    let install = gateway.open(request, &limit, async { Ok(b"{}".to_vec()) }).await.unwrap();
    let run = install.start().await;
    let mut answers = Vec::new();
    for path in paths {
        let request = hyper::Request::new(()).into_parts().0;
        let answer =
            run.respond_at(format!("{url}{path}").parse().unwrap(), &request).await.unwrap();
        let status = answer.status().as_u16();
        let body = answer.into_body().collect().await.unwrap().to_bytes();
        answers.push((status, String::from_utf8(body.into()).unwrap()));
    }
    (answers, asked.lock().unwrap().clone())
}

#[tokio::test]
async fn the_index_has_what_the_request_can_come_to_need_and_is_fetched_once() {
    let (answers, asked) = ask(INDEX, json!({}), &["index", "lib-2"]).await;

    assert_eq!(
        answers,
        [(200, "app 1 lib\nlib 1\nlib 2 extra\nextra 1\n".into()), (200, "lib-2".into())]
    );
    assert_eq!(asked, ["index", "lib-2"]);
}

#[tokio::test]
async fn the_rules_hold_for_the_index_and_for_its_files() {
    let ecosystem = Lines.name();
    let policy = json!({"allow": {ecosystem: ["app"]}, "deny": {ecosystem: ["lib==2"]}});

    let (answers, asked) = ask(INDEX, policy, &["index", "lib-1", "lib-2", "other-1"]).await;

    assert_eq!(Vec::from_iter(answers.iter().map(|(status, _)| *status)), [200, 200, 403, 403]);
    assert_eq!(answers.first().unwrap().1, "app 1 lib\nlib 1\n");
    assert_eq!(asked, ["index", "lib-1"]);
}

#[tokio::test]
async fn an_index_that_cannot_be_read_is_not_served_in_part() {
    let (answers, _) = ask("app 1\n<html>\n", json!({}), &["index"]).await;

    let (status, text) = answers.first().unwrap();
    assert!(*status == 502 && text.contains("the registry's index cannot be read"), "{text}");
}

//! A catalogue as its installer sees it, from a conda channel that is served over HTTP. A file holds its own name.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use http_body_util::{BodyExt, Full};
use hyper::header::{ETAG, IF_NONE_MATCH};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::ecosystems::plan::Plan;
use crate::ecosystems::{self, Digest};
use crate::exec::Limit;
use crate::gateway::{Gateway, InstallRequest};

const LIST: &str = "noarch/repodata.json";

/// Each line is a name, a version and what that release needs.
fn repodata(lines: &str) -> String {
    let record = |line: &str| {
        let mut words = line.split_whitespace();
        let (name, version) = (words.next().unwrap(), words.next().unwrap());
        let filename = format!("{name}-{version}-0.conda");
        let hash = Digest::sha256_of(format!("noarch/{filename}").as_bytes()).unwrap().hex();
        let depends = Vec::from_iter(words);
        let record = json!({"name": name, "version": version, "build": "0", "depends": depends, "sha256": hash});
        (filename, record)
    };
    json!({"packages.conda": HashMap::<_, _>::from_iter(lines.lines().map(record))}).to_string()
}

struct Channel {
    url: String,
    list: Arc<Mutex<String>>,
    /// The path and the status of each answer but for those that found nothing.
    answered: Arc<Mutex<Vec<String>>>,
    cache: tempfile::TempDir,
}

impl Channel {
    async fn start() -> Self {
        let list =
            Arc::new(Mutex::new(repodata("app 1 lib\nlib 1\nother 1\nlib 2 extra\nextra 1")));
        let answered = Arc::new(Mutex::new(Vec::new()));
        let (served, noted) = (Arc::clone(&list), Arc::clone(&answered));
        let service = hyper::service::service_fn(move |request: hyper::Request<_>| {
            let path = request.uri().path().trim_start_matches('/').to_owned();
            let body = if path == LIST { served.lock().unwrap().clone() } else { path.clone() };
            let etag = format!("\"{}\"", Digest::sha256_of(body.as_bytes()).unwrap().hex());
            let status = match request.headers().get(IF_NONE_MATCH) {
                _ if path != LIST && !path.ends_with(".conda") => 404,
                Some(known) if *known == *etag => 304,
                _ => 200,
            };
            noted.lock().unwrap().extend((status != 404).then(|| format!("{path} {status}")));
            let response = hyper::Response::builder().status(status).header(ETAG, etag);
            std::future::ready(response.body(Full::<bytes::Bytes>::from(body)))
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let server = hyper::server::conn::http1::Builder::new();
                tokio::spawn(server.serve_connection(TokioIo::new(client), service.clone()));
            }
        });
        Self { url, list, answered, cache: tempfile::tempdir().unwrap() }
    }

    /// Asks a new worker for each of `paths`, as an installer of `app` would. A list is given as the files that it has.
    async fn ask(&self, policy: Value, paths: &[&str]) -> Vec<(u16, String)> {
        let settings = json!({"package_cache_dir": self.cache.path(), "package_registries": {"conda": {"url": self.url}}});
        let gateway =
            Gateway::new(Arc::new(serde_json::from_value(settings).unwrap()), Arc::default());
        let request = InstallRequest {
            ecosystem: ecosystems::named("conda").unwrap(),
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
        let survey = async { Ok(b"{}".to_vec()) };
        let run = gateway.unwrap().open(request, &limit, survey).await.unwrap().start().await;
        let mut answers = Vec::new();
        for path in paths {
            let request = hyper::Request::new(()).into_parts().0;
            let url = format!("{}{path}", self.url).parse().unwrap();
            let answer = run.respond_at(url, &request).await.unwrap();
            let status = answer.status().as_u16();
            let body = answer.into_body().collect().await.unwrap().to_bytes();
            let list: Value = serde_json::from_slice(&body).unwrap_or_default();
            let text = match list.get("packages.conda").and_then(Value::as_object) {
                Some(records) => {
                    let files = std::collections::BTreeSet::from_iter(records.keys().cloned());
                    Vec::from_iter(files).join(" ").replace("-0.conda", "")
                }
                None => String::from_utf8(body.into()).unwrap(),
            };
            answers.push((status, text));
        }
        answers
    }

    fn answered(&self) -> Vec<String> {
        std::mem::take(&mut self.answered.lock().unwrap())
    }
}

#[tokio::test]
async fn the_list_has_what_the_request_can_come_to_need_and_is_fetched_once() {
    let channel = Channel::start().await;

    let answers =
        channel.ask(json!({}), &[LIST, "linux-64/repodata.json", "noarch/lib-2-0.conda"]).await;

    let texts = Vec::from_iter(answers.iter().map(|(_, text)| text));
    assert_eq!(texts, ["app-1 extra-1 lib-1 lib-2", "", "noarch/lib-2-0.conda"]);
    assert_eq!(channel.answered(), ["noarch/repodata.json 200", "noarch/lib-2-0.conda 200"]);
}

#[tokio::test]
async fn another_worker_is_sent_the_list_only_once_it_has_changed() {
    let channel = Channel::start().await;
    let first = channel.ask(json!({}), &[LIST]).await;
    assert_eq!(channel.ask(json!({}), &[LIST]).await, first);
    assert_eq!(channel.answered(), ["noarch/repodata.json 200", "noarch/repodata.json 304"]);

    *channel.list.lock().unwrap() = repodata("app 1\napp 2");

    assert_eq!(channel.ask(json!({}), &[LIST]).await, [(200, "app-1 app-2".into())]);
}

#[tokio::test]
async fn the_rules_hold_for_the_list_and_for_its_files() {
    let channel = Channel::start().await;
    let policy = json!({"allow": {"conda": ["app"]}, "deny": {"conda": ["lib==2"]}});
    let files = ["lib-1", "lib-2", "extra-1", "other-1"].map(|one| format!("noarch/{one}-0.conda"));

    let paths = Vec::from_iter([LIST].into_iter().chain(files.iter().map(String::as_str)));
    let answers = channel.ask(policy, &paths).await;

    assert_eq!(
        Vec::from_iter(answers.iter().map(|(status, _)| *status)),
        [200, 200, 403, 403, 403]
    );
    assert_eq!(answers.first().unwrap().1, "app-1 lib-1");
    assert_eq!(channel.answered(), ["noarch/repodata.json 200", "noarch/lib-1-0.conda 200"]);
}

#[tokio::test]
async fn a_release_that_needs_another_channel_is_hidden() {
    let channel = Channel::start().await;
    *channel.list.lock().unwrap() = repodata("app 1\napp 2 other::lib\nlib 1");

    assert_eq!(channel.ask(json!({}), &[LIST]).await, [(200, "app-1".into())]);
}

#[tokio::test]
async fn a_list_that_cannot_be_read_is_not_served_in_part() {
    let channel = Channel::start().await;
    channel.list.lock().unwrap().pop();

    let answers = channel.ask(json!({}), &[LIST]).await;

    let (status, text) = answers.first().unwrap();
    assert!(*status == 502 && text.contains("noarch/repodata.json cannot be read"), "{text}");
}

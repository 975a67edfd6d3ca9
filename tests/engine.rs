//! The engine with no Python bindings: the local provider, the gateway and the real pip, against an index served here.
#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, RwLock};

use ak_sandbox::admission::{ApprovalRequest, Call, Clearance, Hooks};
use ak_sandbox::audit::AuditContext;
use ak_sandbox::config::{Policy, Profile, Settings, from_json};
use ak_sandbox::ecosystems;
use ak_sandbox::engine::{
    Application, BACKSTOP_GRACE_SECONDS, Engine, Request, Route, SandboxSession,
};
use ak_sandbox::error::Result;
use ak_sandbox::policy::{Requester, Withheld};
use ak_sandbox::providers::cloud::sdk::{self, Adapter, Answer};
use ak_sandbox::providers::{Access, Backend, Parts};
use ak_sandbox::session::{Outcome, OwnProfile, Reply, Sessions, Worker};
use async_trait::async_trait;
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

const PACKAGE: &str = "ak-sandbox-check";

/// Serves an index that has [`PACKAGE`], and gives its URL.
async fn serve_index() -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let files: Arc<BTreeMap<_, _>> =
        ecosystems::named("python").unwrap().tooling().sample(&url).unwrap().files.into();
    let answer = hyper::service::service_fn(move |request: hyper::Request<_>| {
        let file = files.get(request.uri().path()).cloned();
        let response = hyper::Response::builder().status(if file.is_some() { 200 } else { 404 });
        std::future::ready(response.body(Full::<bytes::Bytes>::from(file.unwrap_or_default())))
    });
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(client), answer.clone()),
            );
        }
    });
    url
}

struct NoCloud;

impl Adapter for NoCloud {
    fn send(&self, _: sdk::Request, _: tokio::sync::mpsc::UnboundedSender<Answer>) {}
}

/// An approver that says no to everything, and notes what it was asked.
#[derive(Default)]
struct Desk(Mutex<Vec<String>>);

#[async_trait]
impl Hooks for Desk {
    async fn ask_approver(
        &self,
        _: &str,
        _: f64,
        request: &ApprovalRequest,
    ) -> Result<Result<(), Withheld>> {
        self.0.lock().unwrap().extend(request.packages.clone());
        Ok(Err(Withheld::No))
    }
}

impl Application for Desk {}

struct Deployment {
    engine: Engine,
    sessions: Arc<Sessions>,
    profile: Profile,
    desk: Desk,
    session: SandboxSession,
    _folder: tempfile::TempDir,
}

impl Deployment {
    async fn new(keys: Value) -> Self {
        let mut policy = json!(Policy::default());
        policy.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        let policy = serde_json::from_value(policy).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let block = json!({
            "workdir": folder.path(),
            "interpreter": "python3",
            "package_installers": {"python": ["pip", "install"]},
            "package_registries": {"python": {"url": serve_index().await}},
            "package_cache_dir": folder.path().join("cache"),
        })
        .to_string();
        let backend = Backend::named("local_subprocess").unwrap();
        let settings = Arc::new(backend.complete(from_json::<Settings>(&block).unwrap()));
        let parts = Parts { block, settings: Arc::clone(&settings), adapter: Arc::new(NoCloud) };
        let own =
            OwnProfile { state_dir: Some(folder.path().join("state")), ..OwnProfile::default() };
        let sessions =
            Sessions::new(backend, &parts, Arc::new(RwLock::new(own)), &Worker::default());
        Self {
            engine: Engine::default(),
            sessions: Arc::new(sessions.unwrap()),
            profile: Profile { policy, settings, ..Profile::default() },
            desk: Desk::default(),
            session: SandboxSession { key: "default".into(), ..SandboxSession::default() },
            _folder: folder,
        }
    }

    async fn call(&mut self, call: Call) -> Result<Reply> {
        let backend = Backend::named("local_subprocess").unwrap();
        let route = Route {
            profile: &self.profile,
            backend: Some(backend),
            class_names: ("Provider", "Sandbox"),
            capabilities: &backend.capabilities(&self.profile.settings),
            supplier: &self.sessions,
            bindings: None,
            application: &self.desk,
            grace: BACKSTOP_GRACE_SECONDS,
        };
        let requester = Requester { agent: "analyst".into(), ..Requester::default() };
        let mut request = Request {
            call: Arc::new(call),
            access: Arc::new(Access { policy: self.profile.policy.clone(), ..Access::default() }),
            audit_context: AuditContext { requester, ..AuditContext::default() },
            clearance: Clearance::default(),
            takes_path_as_given: false,
            session: self.session.clone(),
        };
        let reply = self.engine.call(&mut request, &route, &CancellationToken::new()).await;
        self.session = request.session;
        reply
    }

    async fn run(&mut self, call: Call) -> Outcome {
        match self.call(call).await.unwrap() {
            Reply::Ran(outcome) => outcome,
            other => panic!("{other:?}"),
        }
    }
}

fn install(spec: &str) -> Call {
    Call::InstallPackages { path: None, ecosystem: "python".into(), specs: Ok(vec![spec.into()]) }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wheel_is_installed_used_recorded_and_removed() {
    let mut deployment = Deployment::new(json!({"package_install": {}})).await;
    let import = || Call::ExecuteCode {
        language: "python".into(),
        source: "import ak_sandbox_check".into(),
    };
    assert_eq!(deployment.run(import()).await.exit_code, 1);

    let installed = deployment.run(install(PACKAGE)).await;

    assert_eq!(installed.exit_code, 0, "{installed:?}");
    assert_eq!(deployment.run(import()).await.exit_code, 0);
    let (id, receipt) =
        (deployment.session.sandbox_id.clone().unwrap(), installed.installed.unwrap());
    let record = deployment.sessions.records().read(&id).await.unwrap();
    assert_eq!(record.owner.unwrap().agent, "analyst");
    let [package] = &record.packages[..] else { panic!("{:?}", record.packages) };
    assert_eq!(
        [&package.name, &package.version, &package.hash],
        [PACKAGE, "1.0", &receipt[0].hash]
    );
    assert_eq!(package.file, "ak_sandbox_check-1.0-py3-none-any.whl");

    deployment.call(Call::Destroy).await.unwrap();

    assert_eq!(deployment.session.sandbox_id, None);
    assert_eq!(deployment.sessions.records().read(&id).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_that_is_not_admitted_gets_no_sandbox_and_the_approver_is_asked_last() {
    let rules = json!({"approver": "acme.Desk", "deny": {"python": ["left-pad"]}});
    let mut deployment = Deployment::new(json!({"languages": [], "package_install": rules})).await;
    let code = Call::ExecuteCode { language: "python".into(), source: String::new() };
    let mut refusals = Vec::new();

    for call in [code, install("--user"), install("left-pad"), install(PACKAGE)] {
        refusals.push(deployment.call(call).await.unwrap_err().code());
    }

    assert_eq!(refusals, ["not_permitted", "bad_spec", "not_permitted", "not_permitted"]);
    assert_eq!(*deployment.desk.0.lock().unwrap(), [PACKAGE]);
    assert_eq!(deployment.session.sandbox_id, None);
}

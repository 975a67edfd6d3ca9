//! The proxy of one run of an installer, at which the gateway answers under the registries' own addresses.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use hyper::Response;
use hyper::http::request::Parts;
use url::Url;

use crate::audit::AuditContext;
use crate::ecosystems::plan::Step;
use crate::egress::{self, Authority, Body, Proxy, Registries};
use crate::exec::{Connection, Loopback, Program, Service};
use crate::gateway::Run;
use crate::notice::Notices;
use crate::policy::egress::{EgressRules, Endpoint, Refusal};

/// An image's own proxy settings would outrank the usual variables.
const OTHER_PROXIES: [&str; 7] = [
    "PIP_PROXY",
    "npm_config_proxy",
    "NPM_CONFIG_PROXY",
    "npm_config_https_proxy",
    "NPM_CONFIG_HTTPS_PROXY",
    "npm_config_noproxy",
    "NPM_CONFIG_NOPROXY",
];

pub(super) struct InstallProxy {
    proxy: Arc<Proxy>,
    run: Arc<Run>,
    certificate: String,
    /// The step's own, which outrank all others.
    variables: Vec<(String, String)>,
}

struct Gateway {
    run: Arc<Run>,
    authority: Arc<Authority>,
}

impl InstallProxy {
    /// `certificate` is the path in the sandbox of the certificate of `authority`.
    pub fn new(
        run: &Arc<Run>,
        step: &Step,
        (authority, certificate): (Arc<Authority>, String),
        sandbox_id: &str,
        audit_context: &AuditContext,
    ) -> Self {
        let gateway = Arc::new(Gateway { run: Arc::clone(run), authority });
        let rules = EgressRules::closed(Refusal::NotAnIndex);
        let proxy = Arc::new(Proxy::new(sandbox_id, rules, Some(gateway), || None));
        proxy.act_for(audit_context);
        Self { proxy, run: Arc::clone(run), certificate, variables: step.variables.clone() }
    }

    /// What the installer tried to reach beside the registries.
    pub fn refused(&self) -> Notices {
        self.proxy.notices.since(0)
    }
}

impl Loopback for InstallProxy {
    fn announce(&self, program: &mut Program, port: u16) {
        self.run.aim(program);
        program.env.extend(OTHER_PROXIES.map(|name| (name.into(), String::new())));
        program.env.extend(egress::variables_with(port, ""));
        program.env.extend(egress::trust_variables(&self.certificate));
        // git takes the proxy only for these, and where there is a network it would go round it for the rest.
        program.env.push(("GIT_ALLOW_PROTOCOL".into(), "http:https".into()));
        program.env.extend(self.variables.iter().cloned());
    }
}

impl Service for InstallProxy {
    fn serve(self: Arc<Self>, connection: Connection) -> BoxFuture<'static, std::io::Result<()>> {
        Arc::clone(&self.proxy).serve(connection)
    }
}

#[async_trait]
impl Registries for Gateway {
    fn authority(&self) -> &Authority {
        &self.authority
    }

    /// A lock file may have a package's file on any host and port.
    fn answers_at(&self, _: &Endpoint) -> bool {
        true
    }

    async fn answer(self: Arc<Self>, url: Url, request: Parts) -> Option<Response<Body>> {
        self.run.respond_at(url, &request).await
    }
}

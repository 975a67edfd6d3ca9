//! One client for each identity: the worker's own, or a user's by impersonation.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use hyper::Request;
use hyper::header::{HeaderValue, SEC_WEBSOCKET_PROTOCOL};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ClientBuilder, ConfigExt};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::Value;
use tower::util::MapRequestLayer;
use tower::{BoxError, ServiceBuilder};

use crate::error::{ErrorCode, Result};
use crate::providers::Principal;
use crate::sync::lock;
use crate::text;

const MAX_CLIENTS: usize = 256;
/// After this a client is built again, so that renewed certificates and files are picked up.
const CLIENT_LIFETIME: Duration = Duration::from_secs(600);

/// A user to impersonate.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct User {
    name: String,
    groups: Vec<String>,
}

impl User {
    fn of(principal: &Principal) -> Result<Option<Self>> {
        if principal.mode != "user" {
            return Ok(None);
        }
        let refusal = || {
            ErrorCode::Identity.error(
                "a user-mode principal needs a user (credentials['user'] or subject) and a list of \
                 groups, each a non-empty name with no control characters or outer spaces",
            )
        };
        let credential = |key: &str| {
            let is_unset = |value: &Value| {
                value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
            };
            principal.credentials.get(key).filter(|value| !is_unset(value)).cloned()
        };
        let name = credential("user").map_or(Ok(principal.subject.clone()), serde_json::from_value);
        let groups =
            credential("groups").map_or(Ok(principal.groups.clone()), serde_json::from_value);
        let user =
            Self { name: name.map_err(|_| refusal())?, groups: groups.map_err(|_| refusal())? };
        // HTTP trims a header's value, which would turn " admin" into another user.
        let is_exact = |name: &String| {
            !name.is_empty() && name.trim() == name && !name.contains(char::is_control)
        };
        if user.groups.iter().chain([&user.name]).all(is_exact) {
            Ok(Some(user))
        } else {
            Err(refusal())
        }
    }
}

/// Text that is the same for two principals only if they are served by the same client.
pub(super) fn identity(principal: &Principal) -> Result<String> {
    Ok(format!("{:?}", User::of(principal)?))
}

/// kube's own client leaves Nagle's algorithm on, which adds 40 ms to every exec.
fn connect(config: Config) -> kube::Result<Client> {
    if config.proxy_url.is_some() {
        return Ok(ClientBuilder::try_from(config)?
            .with_layer(&MapRequestLayer::new(offer_only_v4))
            .build());
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let http = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_request(offer_only_v4)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

/// An API server passes this version of the exec protocol on as it is, so that an exit code is always the node's own. It
/// translates v5, and there reports success if it loses the node, as it does when the kubelet restarts.
fn offer_only_v4(mut request: Request<Body>) -> Request<Body> {
    if let Some(protocols) = request.headers_mut().get_mut(SEC_WEBSOCKET_PROTOCOL) {
        *protocols = HeaderValue::from_static("v4.channel.k8s.io");
    }
    request
}

pub(super) struct Clients {
    kubeconfig: Option<PathBuf>,
    by_user: Mutex<HashMap<Option<User>, (Client, Instant)>>,
}

impl Clients {
    pub fn new(kubeconfig: Option<PathBuf>) -> Self {
        Self {
            kubeconfig: kubeconfig.filter(|path| !path.as_os_str().is_empty()),
            by_user: Mutex::default(),
        }
    }

    pub async fn get(&self, principal: &Principal) -> Result<Client> {
        let user = User::of(principal)?;
        if let Some((client, _)) =
            self.cached().get(&user).filter(|(_, built)| built.elapsed() < CLIENT_LIFETIME)
        {
            return Ok(client.clone());
        }
        let mut config = self.load().await.map_err(|error| {
            ErrorCode::Credentials
                .error(format!("no Kubernetes credentials ({})", text::causes(&error)))
                .with_hint("set kubernetes.kubeconfig, or run in a cluster")
        })?;
        // Its retries after a 503 or a 504 could run a command twice.
        config.default_retry = false;
        // An exec may be silent for as long as its limit allows.
        (config.read_timeout, config.write_timeout) = (None, None);
        if let Some(user) = user.clone() {
            let auth = &mut config.auth_info;
            (auth.impersonate, auth.impersonate_groups) = (Some(user.name), Some(user.groups));
            (auth.impersonate_uid, auth.impersonate_user_extra) = (None, None);
        }
        // Building a client may run a credential plugin.
        let client = tokio::task::spawn_blocking(move || {
            connect(config).map_err(|error| text::causes(&error))
        })
        .await
        .unwrap_or_else(|error| Err(error.to_string()))
        .map_err(|cause| {
            ErrorCode::NotStarted.error(format!("could not set up the Kubernetes client: {cause}"))
        })?;
        let mut cached = self.cached();
        if cached.len() >= MAX_CLIENTS {
            cached.clear();
        }
        cached.insert(user, (client.clone(), Instant::now()));
        Ok(client)
    }

    fn cached(&self) -> MutexGuard<'_, HashMap<Option<User>, (Client, Instant)>> {
        lock(&self.by_user)
    }

    /// In the host's order: the configured file, the pod's own account, then the default file.
    async fn load(&self) -> Result<Config, kube::config::KubeconfigError> {
        let options = KubeConfigOptions::default();
        let Some(path) = &self.kubeconfig else {
            return match Config::incluster() {
                Ok(config) => Ok(config),
                Err(_) => Config::from_kubeconfig(&options).await,
            };
        };
        let path = match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path.clone(),
        };
        Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn an_exec_offers_only_the_protocol_that_is_not_translated() {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = format!("http://{}", server.local_addr().unwrap());
        let client = connect(Config::new(address.parse().unwrap())).unwrap();
        let offered = async {
            let mut lines = BufReader::new(server.accept().await.unwrap().0).lines();
            loop {
                let line = lines.next_line().await.unwrap().unwrap();
                if let Some(protocols) = line.strip_prefix("sec-websocket-protocol: ") {
                    return protocols.to_owned();
                }
            }
        };

        let exec = client.connect(Request::get("/exec").body(Vec::new()).unwrap());

        assert_eq!(tokio::join!(exec, offered).1, "v4.channel.k8s.io");
    }
}

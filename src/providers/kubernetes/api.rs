//! Calls to the API server that end in bounded time, with their failures classified.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::AttachParams;
use kube::client::Connection;
use kube::core::Request;
use kube::{Api, Client};

use crate::error::{Error, ErrorCode};
use crate::text;

const THROTTLE_PAUSES: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(400), Duration::from_secs(1)];

/// A pod's namespace and name, both safe to put in a URL.
#[derive(Debug, Clone)]
pub(super) struct PodId {
    pub namespace: String,
    pub name: String,
}

impl PodId {
    /// Reads the host's `<namespace>/<pod>`, or a bare name.
    pub fn parse(id: &str, default_namespace: &str) -> Option<Self> {
        let (namespace, name) = id.split_once('/').unwrap_or((default_namespace, id));
        let is_name = |name| text::pattern!(r"^[A-Za-z0-9][A-Za-z0-9.-]*$").is_match(name);
        (is_name(namespace) && is_name(name))
            .then(|| Self { namespace: namespace.into(), name: name.into() })
    }

    pub fn gone(&self, how: &str) -> Error {
        ErrorCode::Gone.error(format!("sandbox pod '{self}' {how}"))
    }
}

impl std::fmt::Display for PodId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

/// Why a call to the API server failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    /// The API server itself says so. A bare 404 may come from a proxy in front of it.
    #[error("{0}")]
    Absent(String),
    #[error("{0}")]
    Exists(String),
    #[error("the Kubernetes API answered {0}: {1}")]
    Refused(u16, String),
    #[error("{0}")]
    Other(String),
}

impl Fault {
    pub fn unless_absent<T>(outcome: Result<T, Self>) -> Result<Option<T>, Self> {
        match outcome {
            Err(Self::Absent(_)) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub fn provisioning(self, action: &str, id: &PodId) -> Error {
        ErrorCode::NotStarted.error(format!("could not {action} sandbox pod '{id}': {self}"))
    }
}

impl From<kube::Error> for Fault {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.reason == "NotFound" => {
                Self::Absent(text::detail(&status.message))
            }
            kube::Error::Api(status) if status.reason == "AlreadyExists" => {
                Self::Exists(text::detail(&status.message))
            }
            kube::Error::Api(status) => Self::Refused(status.code, text::detail(&status.message)),
            error => Self::Other(format!(
                "the Kubernetes API cannot be reached ({})",
                text::causes(&error)
            )),
        }
    }
}

/// The cluster, as one identity sees it.
#[derive(Clone)]
pub(super) struct Cluster {
    client: Client,
    timeout: Duration,
}

impl Cluster {
    pub fn new(client: Client, timeout: Duration) -> Self {
        Self { client, timeout }
    }

    pub fn pods(&self, id: &PodId) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &id.namespace)
    }

    pub fn network_policies(&self, id: &PodId) -> Api<NetworkPolicy> {
        Api::namespaced(self.client.clone(), &id.namespace)
    }

    /// Makes one request. Only a 429 is retried, since only then is it sure not to have happened.
    pub async fn call<T, F>(&self, request: impl Fn() -> F) -> Result<T, Fault>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let attempts = async {
            for pause in THROTTLE_PAUSES {
                match request().await.map_err(Fault::from) {
                    Err(Fault::Refused(429, _)) => {}
                    outcome => return outcome,
                }
                tokio::time::sleep(pause).await;
            }
            Ok(request().await?)
        };
        tokio::time::timeout(self.timeout, attempts).await.unwrap_or_else(|_| {
            Err(Fault::Other(format!(
                "the Kubernetes API did not answer within {} s",
                self.timeout.as_secs_f64()
            )))
        })
    }

    /// Starts `argv` in a pod.
    pub async fn exec(
        &self,
        id: &PodId,
        argv: &[String],
        options: &AttachParams,
    ) -> Result<Connection, Fault> {
        let pods = Request::new(self.pods(id).resource_url());
        self.call(|| async {
            let request = pods.exec(&id.name, argv, options).map_err(kube::Error::BuildRequest)?;
            self.client.connect(request).await
        })
        .await
    }

    pub async fn find(&self, id: &PodId) -> Result<Option<Pod>, Fault> {
        let pods = self.pods(id);
        Fault::unless_absent(self.call(|| pods.get(&id.name)).await)
    }
}

//! Exec in one pod.

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, DeleteParams};

use super::api::{Cluster, Fault, PodId};
use super::{comply, readiness, websocket};
use crate::error::{ErrorCode, Result};
use crate::providers::container::{Container, Exec, Streams};

/// Arguments travel in the URL, which holds 64 KiB and where escaping can triple them.
const MAX_ARGUMENT_BYTES: usize = 16 * 1024;

pub(super) struct PodContainer {
    cluster: Cluster,
    pod: PodId,
    id: String,
    container: Option<String>,
    is_never_restarted: bool,
}

impl PodContainer {
    pub fn new(cluster: Cluster, id: PodId, pod: &Pod) -> Self {
        let container = comply::our_container(pod).map(|container| container.name.clone());
        let is_never_restarted = readiness::never_restarts(pod);
        Self { cluster, id: id.to_string(), pod: id, container, is_never_restarted }
    }
}

#[async_trait]
impl Container for PodContainer {
    fn id(&self) -> &str {
        &self.id
    }

    fn class_name(&self) -> &'static str {
        "KubernetesSandbox"
    }

    fn max_argument_bytes(&self) -> usize {
        MAX_ARGUMENT_BYTES
    }

    async fn exec(&self, exec: Exec) -> Result<Streams> {
        let options = AttachParams {
            container: self.container.clone(),
            stdin: exec.stdin,
            ..AttachParams::default()
        };
        let started = self.cluster.exec(&self.pod, &exec.argv, &options).await;
        let connection = started.map_err(|fault| match fault {
            Fault::Refused(403, _) => ErrorCode::Identity
                .error(format!("exec in pod '{}' is forbidden", self.id))
                .with_hint(format!("it needs get and create on pods/exec ({fault})")),
            fault => ErrorCode::BackendFailed
                .error(format!("could not exec in pod '{}': {fault}", self.id)),
        })?;
        Ok(websocket::streams(connection.into_stream()))
    }

    /// A cluster with cgroup v2 has ended the pod by then, since it kills a whole container when memory runs out.
    async fn abandon(&self) -> bool {
        let pods = self.cluster.pods(&self.pod);
        let options = DeleteParams::default();
        self.cluster.call(|| pods.delete(&self.pod.name, &options)).await.is_ok()
    }

    /// A pod's status is a report that its kubelet sends later, but the kubelet answers an exec from the runtime.
    async fn has_exited(&self, no_op: &[String]) -> bool {
        let options = AttachParams { container: self.container.clone(), ..AttachParams::default() };
        self.is_never_restarted
            && matches!(
                self.cluster.exec(&self.pod, no_op, &options).await,
                Err(Fault::Refused(_, reason)) if reason.contains("container not found (")
            )
    }

    async fn check(&self) -> Result<()> {
        match self.cluster.find(&self.pod).await {
            Ok(Some(pod)) => readiness::is_running(&self.pod, &pod).map(drop),
            Ok(None) => Err(self.pod.gone("no longer exists")),
            Err(fault) => Err(ErrorCode::BackendFailed.error(fault.to_string())),
        }
    }
}

//! Exec in one pod.

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::{AttachParams, DeleteParams};

use super::api::{Cluster, Fault, PodId};
use super::{comply, readiness};
use crate::error::{ErrorCode, Result};
use crate::exec::Stream;
use crate::providers::container::{Container, Event, Exec, Streams};
use crate::text;

/// Arguments travel in the URL, which holds 64 KiB and where escaping can triple them.
const MAX_ARGUMENT_BYTES: usize = 16 * 1024;
/// The library's default is 1 KiB.
const PIPE_BYTES: usize = 64 * 1024;

pub(super) struct PodContainer {
    cluster: Cluster,
    pod: PodId,
    id: String,
    container: Option<String>,
}

impl PodContainer {
    pub fn new(cluster: Cluster, id: PodId, pod: &Pod) -> Self {
        let container = comply::our_container(pod).map(|container| container.name.clone());
        Self { cluster, id: id.to_string(), pod: id, container }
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
            max_stdin_buf_size: Some(PIPE_BYTES),
            max_stdout_buf_size: Some(PIPE_BYTES),
            max_stderr_buf_size: Some(PIPE_BYTES),
            ..AttachParams::default()
        };
        let pods = self.cluster.pods(&self.pod);
        let started =
            self.cluster.call(|| pods.exec(&self.pod.name, exec.argv.clone(), &options)).await;
        let mut process = started.map_err(|fault| match fault {
            Fault::Refused(403, _) => ErrorCode::Identity
                .error(format!("exec in pod '{}' is forbidden", self.id))
                .with_hint(format!("it needs get and create on pods/exec ({fault})")),
            fault => ErrorCode::BackendFailed
                .error(format!("could not exec in pod '{}': {fault}", self.id)),
        })?;
        let output = stream::select(
            Streams::read(Stream::Stdout, process.stdout()),
            Streams::read(Stream::Stderr, process.stderr()),
        );
        let stdin = process.stdin();
        let status = process.take_status();
        let exit = stream::once(async move {
            let status = futures_util::future::OptionFuture::from(status).await.flatten();
            // Dropping it closes the connection, so the stream owns it to the end.
            drop(process);
            exit_code(status).map(Event::Exit)
        });
        Ok(Streams {
            events: output.chain(exit).fuse().boxed(),
            stdin: match stdin {
                Some(stdin) => Box::pin(stdin),
                None => Box::pin(tokio::io::sink()),
            },
        })
    }

    /// A cluster with cgroup v2 has ended the pod by then, since it kills a whole container when memory runs out.
    async fn abandon(&self) -> bool {
        let pods = self.cluster.pods(&self.pod);
        let options = DeleteParams::default();
        self.cluster.call(|| pods.delete(&self.pod.name, &options)).await.is_ok()
    }

    async fn check(&self) -> Result<()> {
        match self.cluster.find(&self.pod).await {
            Ok(Some(pod)) => readiness::is_running(&self.pod, &pod).map(drop),
            Ok(None) => Err(self.pod.gone("no longer exists")),
            Err(fault) => Err(ErrorCode::BackendFailed.error(fault.to_string())),
        }
    }
}

/// A close with no status is a lost connection, never a success.
fn exit_code(status: Option<Status>) -> Result<i32> {
    let status = status.ok_or_else(|| {
        ErrorCode::ConnectionLost
            .error("the connection to the Kubernetes API was lost during the call")
    })?;
    if status.status.as_deref() == Some("Success") {
        return Ok(0);
    }
    let mut causes = status.details.iter().flat_map(|details| details.causes.iter().flatten());
    causes
        .find(|cause| cause.reason.as_deref() == Some("ExitCode"))
        .and_then(|cause| cause.message.as_deref()?.parse().ok())
        .ok_or_else(|| {
            ErrorCode::BackendFailed.error(format!(
                "exec failed: {}",
                text::detail(&status.message.clone().unwrap_or_default())
            ))
        })
}

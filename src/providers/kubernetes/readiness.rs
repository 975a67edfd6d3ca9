//! Waits for a pod to run, and fails as soon as it is known that it will not.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{
    ContainerStateTerminated, ContainerStateWaiting, ContainerStatus, Pod,
};
use kube::api::{WatchEvent, WatchParams};
use tokio_util::sync::CancellationToken;

use super::api::{Cluster, PodId};
use super::comply;
use crate::error::{ErrorCode, Result};
use crate::exec::Limit;
use crate::providers::container::SEED_WAS_EMPTY;
use crate::text;

/// Reasons for waiting that only the operator can end.
const HOPELESS: [&str; 5] = [
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
    "RunContainerError",
];
/// A watch cannot tell a quiet pod from a hung server, so it is renewed after a plain read.
const WATCH_LENGTH: Duration = Duration::from_secs(3);
const PAUSE_WITHOUT_WATCH: Duration = Duration::from_millis(250);

/// Waits up to `seconds` for `pod` to be running.
pub(super) async fn wait(cluster: &Cluster, id: &PodId, mut pod: Pod, seconds: f64) -> Result<Pod> {
    if is_running(id, &pod)? {
        return Ok(pod);
    }
    let running = async {
        loop {
            match tokio::time::timeout(WATCH_LENGTH, watch(cluster, id, &mut pod)).await {
                Ok(Some(outcome)) => return outcome,
                // A role that was written for the host's provider may not grant `watch`.
                Ok(None) => tokio::time::sleep(PAUSE_WITHOUT_WATCH).await,
                Err(_) => {}
            }
            let found = cluster.find(id).await.map_err(|fault| fault.provisioning("read", id))?;
            pod = found.ok_or_else(|| id.gone("was deleted"))?;
            if is_running(id, &pod)? {
                return Ok(());
            }
        }
    };
    match Limit::new(seconds, CancellationToken::new()).run(running).await {
        Ok(outcome) => outcome.map(|()| pod),
        Err(_) => Err(ErrorCode::NotStarted.error(format!(
            "sandbox pod '{id}' was not running within {seconds} s (kubernetes.create_timeout): {}",
            obstacle(&pod)
        ))),
    }
}

/// Keeps `pod` up to date until there is an outcome, or gives `None` if the watch fails.
async fn watch(cluster: &Cluster, id: &PodId, pod: &mut Pod) -> Option<Result<()>> {
    let pods = cluster.pods(id);
    let version = pod.metadata.resource_version.clone()?;
    let only_ours = WatchParams::default().fields(&format!("metadata.name={}", id.name));
    let mut events = pods.watch(&only_ours, &version).await.ok()?.boxed();
    loop {
        match events.try_next().await.ok()?? {
            WatchEvent::Added(changed) | WatchEvent::Modified(changed) => *pod = changed,
            WatchEvent::Deleted(_) => return Some(Err(id.gone("was deleted"))),
            WatchEvent::Bookmark(_) => {}
            WatchEvent::Error(_) => return None,
        }
        match is_running(id, pod) {
            Ok(false) => {}
            outcome => return Some(outcome.map(drop)),
        }
    }
}

/// Whether `pod` runs. It is an error if it never will, or never will again.
pub(super) fn is_running(id: &PodId, pod: &Pod) -> Result<bool> {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    if pod.metadata.deletion_timestamp.is_some() {
        return Err(id.gone("is being deleted"));
    } else if matches!(phase, Some("Succeeded" | "Failed")) || has_our_container_ended(pod) {
        return Err(id.gone(&format!("has ended: {}", ending(pod))));
    } else if phase == Some("Running") {
        return Ok(true);
    }
    let mut waits =
        statuses(pod).filter_map(|container| container.state.as_ref()?.waiting.as_ref());
    match waits.find(|wait| is_hopeless(wait)) {
        Some(wait) => Err(ErrorCode::NotStarted.error(format!(
            "sandbox pod '{id}' cannot start: {}",
            describe(&wait.reason, &wait.message)
        ))),
        None => Ok(false),
    }
}

pub(super) fn never_restarts(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.restart_policy.as_deref() == Some("Never"))
}

/// A sidecar keeps a pod running after our container has ended.
fn has_our_container_ended(pod: &Pod) -> bool {
    let ours = comply::our_container(pod)
        .and_then(|ours| statuses(pod).find(|status| status.name == ours.name));
    never_restarts(pod)
        && ours
            .and_then(|status| status.state.as_ref())
            .is_some_and(|state| state.terminated.is_some())
}

/// The kubelet pulls again by itself, which helps only if the registry was busy or briefly out of reach.
fn is_hopeless(wait: &ContainerStateWaiting) -> bool {
    let reason = wait.reason.as_deref().unwrap_or_default();
    let message = wait.message.as_deref().unwrap_or_default();
    let has_cause = reason == "ErrImagePull"
        || (reason == "ImagePullBackOff" && message.contains("ErrImagePull"));
    let may_pass = text::pattern!(
        r"(?i)QPS exceeded|too ?many ?requests|rate limit|\b(429|50[0234]) [A-Z]|time(d )?out|deadline exceeded|context canceled|connection (reset|refused)|\bEOF\b|temporar"
    );
    // A name that does not resolve is taken for a mistake, however the lookup failed.
    let is_unresolved = message.contains("lookup ") && !message.contains("i/o timeout");
    HOPELESS.contains(&reason) || (has_cause && (is_unresolved || !may_pass.is_match(message)))
}

/// Whether the pod's init container found the image's workspace empty.
pub(super) fn had_nothing_to_seed(pod: &Pod) -> bool {
    endings(pod).any(|ended| ended.message.as_deref() == Some(SEED_WAS_EMPTY))
}

fn statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.iter().flat_map(|status| {
        status.init_container_statuses.iter().chain(&status.container_statuses).flatten()
    })
}

fn endings(pod: &Pod) -> impl Iterator<Item = &ContainerStateTerminated> {
    statuses(pod).filter_map(|container| container.state.as_ref()?.terminated.as_ref())
}

fn describe(reason: &Option<String>, message: &Option<String>) -> String {
    text::detail(&reason.iter().chain(message).cloned().collect::<Vec<_>>().join(": "))
}

fn ending(pod: &Pod) -> String {
    let of_pod = pod.status.as_ref().filter(|status| status.reason.is_some());
    let cause = of_pod.map(|status| describe(&status.reason, &status.message)).or_else(|| {
        endings(pod)
            .find(|ended| ended.exit_code != 0)
            .map(|ended| describe(&ended.reason, &ended.message))
    });
    match cause {
        Some(cause) if cause.contains("/bin/sh") => {
            format!("{cause} (for an image with no /bin/sh, set shell: false)")
        }
        Some(cause) if cause.contains("OOMKilled") => {
            format!("{cause} (it passed policy.memory_mb)")
        }
        cause => cause.unwrap_or_else(|| "its first process exited".into()),
    }
}

/// What a pod that is still pending is waiting for.
fn obstacle(pod: &Pod) -> String {
    let mut waits =
        statuses(pod).filter_map(|container| container.state.as_ref()?.waiting.as_ref());
    if let Some(wait) = waits.find(|wait| wait.message.is_some()) {
        return describe(&wait.reason, &wait.message);
    }
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions
        .find(|condition| condition.status == "False" && condition.message.is_some())
        .map_or_else(
            || "it is still pending".into(),
            |unmet| describe(&unmet.reason, &unmet.message),
        )
}

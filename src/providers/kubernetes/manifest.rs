//! Maps the config and a policy onto a pod.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::api::PodId;
use super::{Config, comply};
use crate::config::{Policy, Settings};
use crate::error::{ErrorCode, Result};
use crate::providers::container::{
    Limits, SANDBOX_LABEL, SCRATCH, SEED_MOUNT, Shortfall, Toolbox, WORKSPACE,
};
use crate::providers::lease::{LEASE_KEY, Lease};
use crate::text::{self, pattern};

/// What a pod's NetworkPolicy selects it by.
pub(super) const NAME_LABEL: &str = "agentkernel.io/sandbox-name";

/// Who a hardened pod runs as, unless the config says. The image's own user cannot be known here.
const HARDENED_ID: i64 = 1000;

pub(super) fn managed_labels() -> BTreeMap<String, String> {
    [("app.kubernetes.io/managed-by", "agent-kernel"), (SANDBOX_LABEL, "true")]
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .into()
}

pub(super) fn identity_labels(config: &Config) -> impl Iterator<Item = (String, String)> {
    config.identity_labels.iter().map(|(key, value)| (key.clone(), label_value(value)))
}

/// The pod. With `seeds`, an init container copies the image's own workspace into the volume.
pub(super) fn pod(
    config: &Config,
    settings: &Settings,
    id: &PodId,
    policy: &Policy,
    lease: &Lease,
    seeds: bool,
) -> Result<Pod> {
    let toolbox = Toolbox::for_settings(settings);
    let limits = Limits::new(settings, policy);
    let is_read_only = limits.is_read_only;
    let context = security_context(config, settings, &limits)?;
    // A volume on disk that passes its size gets the pod evicted. One in memory is only full.
    let volume = |name: &str| {
        let size = match name {
            "workspace" => limits.sizes.workspace,
            "scratch" => limits.sizes.scratch,
            _ => limits.sizes.shm,
        };
        limits
            .workspace_mb
            .map_or(json!({}), |_| json!({"medium": "Memory", "sizeLimit": format!("{size}Mi")}))
    };
    let mut labels = managed_labels();
    labels.extend(config.labels.clone());
    labels.extend(identity_labels(config));
    labels.insert(NAME_LABEL.into(), id.name.clone());

    // The workspace is always a volume: any user can write it, and nobody can remove it, which
    // would fail every later exec.
    let mut volumes = vec![("workspace", WORKSPACE)];
    volumes.extend(limits.workspace_mb.map(|_| ("shm", "/dev/shm")));
    let mut env = config.env.clone();
    if is_read_only {
        volumes.push(("scratch", SCRATCH));
        env.entry("HOME".into()).or_insert(SCRATCH.into());
    }
    let container = |name: &str, command: Vec<String>, volumes: &[(&str, &str)]| {
        json!({
            "name": name,
            "image": config.image,
            "command": command,
            "workingDir": if name == "sandbox" { WORKSPACE } else { "/" },
            "env": each(&env, |(name, value)| json!({"name": name, "value": value})),
            "securityContext": context,
            "resources": resources(policy),
            "volumeMounts": each(volumes, |(name, path)| json!({"name": name, "mountPath": path})),
        })
    };
    let seed = (seeds && !is_read_only)
        .then(|| [container("seed", toolbox.seed(), &[("workspace", SEED_MOUNT)])]);
    // An account that the operator names is there to be used. The namespace's default one is not.
    let names_an_account = config.service_account.as_ref().is_some_and(|name| !name.is_empty());
    let mounts_token = match settings.hardened {
        true => Some(false),
        false => settings.automount_service_account_token.or((!names_an_account).then_some(false)),
    };
    let manifest = json!({
        "metadata": {"name": id.name, "namespace": id.namespace, "labels": labels, "annotations": {LEASE_KEY: lease.to_json()}},
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 5,
            "serviceAccountName": config.service_account,
            "automountServiceAccountToken": mounts_token,
            "imagePullSecrets": each(&config.image_pull_secrets, |name| json!({"name": name})),
            "runtimeClassName": settings.runtime_class,
            "nodeSelector": config.node_selector,
            "securityContext": config.security_context,
            "volumes": each(&volumes, |(name, _)| json!({"name": name, "emptyDir": volume(name)})),
            "initContainers": seed,
            "containers": [container("sandbox", toolbox.keeper(lease), &volumes)],
        },
    });
    let pod: Pod = typed(manifest)?;
    match limits.shortfalls(&comply::observe(&pod, true)).as_slice() {
        [] => Ok(pod),
        undone => Err(ErrorCode::BadConfig
            .error(format!(
                "the kubernetes block's security contexts undo {}",
                Shortfall::list(undone)
            ))
            .with_hint("remove what grants root or privileges")),
    }
}

/// Selects the pods that this provider makes.
pub(super) fn selector(config: &Config) -> String {
    let ours = identity_labels(config).map(|(key, value)| format!(",{key}={value}"));
    format!("{SANDBOX_LABEL}=true{}", ours.collect::<String>())
}

/// Whether `labels` are those of a pod that this provider makes.
pub(super) fn is_own(config: &Config, labels: &BTreeMap<String, String>) -> bool {
    identity_labels(config).all(|(key, value)| labels.get(&key) == Some(&value))
}

pub(super) fn lease_of(pod: &Pod) -> Option<Lease> {
    Lease::parse(pod.metadata.annotations.as_ref()?.get(LEASE_KEY)?.as_bytes())
}

/// `value`, or a digest of it if Kubernetes would not take it as a label's value.
fn label_value(value: &str) -> String {
    if pattern!(r"^[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?$").is_match(value) {
        value.to_owned()
    } else {
        hex::encode(Sha256::digest(value)).chars().take(32).collect()
    }
}

pub(super) fn each<T>(
    items: impl IntoIterator<Item = T>,
    entry: impl FnMut(T) -> Value,
) -> Option<Vec<Value>> {
    Some(items.into_iter().map(entry).collect()).filter(|entries: &Vec<_>| !entries.is_empty())
}

/// The host's hardening, under the operator's overlay, under the policy.
fn security_context(
    config: &Config,
    settings: &Settings,
    limits: &Limits,
) -> Result<Map<String, Value>> {
    let mut context = Map::from_iter([
        ("allowPrivilegeEscalation".to_owned(), json!(false)),
        ("seccompProfile".to_owned(), json!({"type": "RuntimeDefault"})),
        ("capabilities".to_owned(), json!({"drop": ["ALL"]})),
    ]);
    context.extend(config.container_security_context.clone());
    context.extend(limits.is_read_only.then(|| ("readOnlyRootFilesystem".into(), json!(true))));
    context.extend(limits.is_non_root.then(|| ("runAsNonRoot".into(), json!(true))));
    let keys = ["runAsUser", "runAsGroup"];
    for (key, id) in keys.into_iter().zip(settings.user.iter().flat_map(|user| user.split(':'))) {
        let id: u32 = id.parse().map_err(|_| {
            ErrorCode::BadConfig.error("on Kubernetes, user is a number, as in \"1000:1000\"")
        })?;
        context.insert(key.into(), json!(id));
    }
    for key in keys
        .into_iter()
        .filter(|key| limits.is_hardened && !config.security_context.contains_key(*key))
    {
        context.entry(key).or_insert(json!(HARDENED_ID));
    }
    Ok(context)
}

fn resources(policy: &Policy) -> Value {
    let cpu = policy.cpu.map(|cores| ("cpu", cores.to_string()));
    let memory = policy.memory_mb.map(|mebibytes| ("memory", format!("{mebibytes}Mi")));
    let amounts: BTreeMap<_, _> = cpu.into_iter().chain(memory).collect();
    json!({"requests": amounts, "limits": amounts})
}

/// Refuses a manifest with a field that the types would drop, since that could be a hardening.
pub(super) fn typed<T: DeserializeOwned + serde::Serialize>(manifest: Value) -> Result<T> {
    let invalid = |cause: String| {
        ErrorCode::BadConfig
            .error(format!("check the kubernetes block's security contexts: {cause}"))
    };
    let object: T =
        serde_json::from_value(manifest.clone()).map_err(|error| invalid(error.to_string()))?;
    match first_lost_key(&manifest, &json!(object)) {
        Some(key) => Err(invalid(format!("unknown field '{}'", text::name(key)))),
        None => Ok(object),
    }
}

fn first_lost_key<'a>(given: &'a Value, kept: &Value) -> Option<&'a str> {
    match given {
        Value::Object(fields) => {
            fields.iter().filter(|(_, value)| !value.is_null()).find_map(|(key, value)| {
                kept.get(key).map_or(Some(key.as_str()), |kept| first_lost_key(value, kept))
            })
        }
        Value::Array(items) => {
            items.iter().zip(kept.as_array()?).find_map(|(item, kept)| first_lost_key(item, kept))
        }
        _ => None,
    }
}

//! Maps the config and a policy onto a pod and its NetworkPolicy.

use std::collections::BTreeMap;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::api::PodId;
use super::{Config, comply};
use crate::config::Settings;
use crate::config::{Egress, Policy};
use crate::error::{Error, Result};
use crate::policy::egress::private_networks;
use crate::policy::{Claim, Gap, Standing};
use crate::providers::container::{
    Limits, SANDBOX_LABEL, SCRATCH, SEED_MOUNT, Shortfall, Toolbox, WORKSPACE,
};
use crate::providers::lease::{LEASE_KEY, Lease};
use crate::text::{self, pattern};

/// What a pod's NetworkPolicy selects it by.
pub(super) const NAME_LABEL: &str = "agentkernel.io/sandbox-name";

/// Who a hardened pod runs as, unless the config says. The image's own user cannot be known here.
const HARDENED_ID: i64 = 1000;

pub(super) fn claims(settings: &Settings, policy: &Policy) -> Vec<Claim> {
    let has_token = settings.automount_service_account_token != Some(false);
    let open = Vec::from_iter(
        has_token.then_some("the token of a service_account that the block names is mounted"),
    );
    let limits = Limits::new(settings, policy);
    let mut claims = limits.claims(settings, &open);
    if limits.workspace_mb.is_none() && settings.attach_to().is_none() {
        let problem = format!(
            "{WORKSPACE} is on the node's disk, with no limit on its size; set workspace_mb"
        );
        claims.push(Claim::new(Standing::Open, problem));
    }
    if settings.attach_to().is_none() {
        claims.extend(network_claims(settings, policy));
    }
    claims.push(Claim::new(Standing::Open, "only the kubelet's podPidsLimit limits processes"));
    claims
}

fn network_claims(settings: &Settings, policy: &Policy) -> Vec<Claim> {
    if settings.network_policy != Some(true) {
        let text = "sandboxes can reach each other and every other pod; set kubernetes.network_policy if the cluster enforces NetworkPolicies";
        return vec![Claim::new(Standing::Open, text)];
    }
    let egress = match (policy.network_egress, &settings.network, policy.strict) {
        (Egress::Allow, Some(_), _) => Claim::new(
            Standing::Open,
            "network: cluster lets sandboxes reach other pods and private addresses",
        ),
        (Egress::Allow, None, _) => Claim::new(
            Standing::Enforced,
            "a pod's own NetworkPolicy opens only public addresses and DNS",
        ),
        (_, _, true) => Claim::new(
            Standing::Enforced,
            "a pod is refused if another NetworkPolicy opens more egress to it, which check --live tries",
        ),
        (_, _, false) => Claim::new(
            Standing::Open,
            "NetworkPolicies add up, and with strict: false one that opens more egress is only a warning",
        ),
    };
    vec![Claim::new(Standing::Enforced, "a pod's own NetworkPolicy lets nothing in"), egress]
}

fn managed_labels() -> BTreeMap<String, String> {
    [("app.kubernetes.io/managed-by", "agent-kernel"), (SANDBOX_LABEL, "true")]
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .into()
}

fn identity_labels(config: &Config) -> impl Iterator<Item = (String, String)> {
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
        undone => Err(Error::Config(format!(
            "the kubernetes block's security contexts undo {}; remove what grants root or privileges",
            Shortfall::list(undone)
        ))),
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

fn each<T>(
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
            Error::Config("on Kubernetes, user is a number, as in \"1000:1000\"".into())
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

/// A NetworkPolicy holds a list of networks by itself.
pub(super) fn gaps(settings: &Settings, policy: &Policy) -> Vec<Gap> {
    if policy.allowlist().domains.is_empty() {
        Vec::new()
    } else {
        Gap::without_proxy(settings, policy)
    }
}

/// The pod's NetworkPolicy, if it has one. It lets nothing in, since calls arrive through the kubelet.
pub(super) fn network_policy(
    config: &Config,
    settings: &Settings,
    id: &PodId,
    policy: &Policy,
) -> Result<Option<NetworkPolicy>> {
    let is_open = policy.network_egress == Egress::Allow;
    if !config.network_policy && !is_open {
        // The host's worker says the same first, and has warned if strict is off.
        let gap = Gap {
            problem: "kubernetes cannot enforce network_egress".into(),
            remedy: "set kubernetes.network_policy if the cluster enforces NetworkPolicies",
        };
        return if policy.strict { Err(gap.error()) } else { Ok(None) };
    } else if !config.network_policy || (is_open && settings.attach_to().is_some()) {
        return Ok(None);
    }
    let peers = each(
        &policy.allowlist().networks,
        |network| json!({"ipBlock": {"cidr": network.to_string()}}),
    );
    let (types, egress) = match (is_open, &settings.network) {
        (true, Some(_)) => (vec!["Ingress"], None),
        (true, None) => (vec!["Ingress", "Egress"], Some(internet_rules())),
        // A rule with no peers would allow everything, so an empty list makes no rule.
        (false, _) => (vec!["Ingress", "Egress"], each(peers, |peers| json!({"to": peers}))),
    };
    let labels: BTreeMap<_, _> =
        managed_labels().into_iter().chain(identity_labels(config)).collect();
    typed(json!({
        "metadata": {"name": id.name, "namespace": id.namespace, "labels": labels},
        "spec": {"podSelector": {"matchLabels": {NAME_LABEL: id.name}}, "policyTypes": types, "egress": egress},
    }))
    .map(Some)
}

/// Rules for every public address, and for DNS wherever the cluster has that.
fn internet_rules() -> Vec<Value> {
    let all_but_private = |all: &str| {
        let is_inside =
            |network: &&IpNet| all.parse::<IpNet>().is_ok_and(|all| all.contains(*network));
        let private =
            Vec::from_iter(private_networks().iter().filter(is_inside).map(IpNet::to_string));
        json!({"ipBlock": {"cidr": all, "except": private}})
    };
    vec![
        json!({"to": [all_but_private("0.0.0.0/0"), all_but_private("2000::/3")]}),
        json!({"ports": [{"protocol": "UDP", "port": 53}, {"protocol": "TCP", "port": 53}]}),
    ]
}

/// Refuses a manifest with a field that the types would drop, since that could be a hardening.
fn typed<T: DeserializeOwned + serde::Serialize>(manifest: Value) -> Result<T> {
    let invalid = |cause: String| {
        Error::Config(format!("check the kubernetes block's security contexts: {cause}"))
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

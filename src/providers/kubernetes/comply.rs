//! Compares a real pod, and the NetworkPolicies that select it, with its limits.

use k8s_openapi::api::core::v1::{Container, Pod};
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyPeer};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::core::{Selector, SelectorExt};

use super::api::{Cluster, Fault, PodId};
use super::network_policy::{is_for_dns, owned_by};
use crate::providers::container::{Limits, Observed, SANDBOX_LABEL, WORKSPACE};
use crate::text::pattern;

const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// The container that calls run in. A webhook may have added others, and an attach_to target can have any.
pub(super) fn our_container(pod: &Pod) -> Option<&Container> {
    let containers = &pod.spec.as_ref()?.containers;
    let named = |name: &str| containers.iter().find(|container| container.name == name);
    named("sandbox")
        .or_else(|| named(pod.metadata.annotations.as_ref()?.get(DEFAULT_CONTAINER)?))
        .or(containers.first())
}

pub(super) fn uses_host_network(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true))
}

pub(super) fn observe(pod: &Pod, holds_egress: bool) -> Observed {
    let (Some(spec), Some(container)) = (&pod.spec, our_container(pod)) else {
        return Observed::default();
    };
    let own = container.security_context.clone().unwrap_or_default();
    let shared = spec.security_context.clone().unwrap_or_default();
    let limit = |name: &str| amount(container.resources.as_ref()?.limits.as_ref()?.get(name)?);
    let capabilities = own.capabilities.unwrap_or_default();
    let workspace = container
        .volume_mounts
        .iter()
        .flatten()
        .find(|mount| mount.mount_path == WORKSPACE)
        .and_then(|mount| {
            amount(
                spec.volumes
                    .iter()
                    .flatten()
                    .find(|volume| volume.name == mount.name)?
                    .empty_dir
                    .as_ref()?
                    .size_limit
                    .as_ref()?,
            )
        });
    Observed {
        holds_egress,
        has_neighbours: false,
        is_offline: false,
        is_ending: false,
        cpu: limit("cpu"),
        memory_bytes: limit("memory").map(|bytes| bytes as i64),
        pids: None,
        is_read_only: own.read_only_root_filesystem == Some(true),
        is_non_root: match own.run_as_user.or(shared.run_as_user) {
            Some(user) => user != 0,
            None => own.run_as_non_root.or(shared.run_as_non_root) == Some(true),
        },
        is_unprivileged: own.privileged != Some(true)
            && own.allow_privilege_escalation == Some(false)
            && capabilities.drop.iter().flatten().any(|name| name == "ALL")
            && capabilities.add.iter().flatten().next().is_none()
            && own
                .seccomp_profile
                .or(shared.seccomp_profile)
                .is_some_and(|profile| profile.type_ != "Unconfined")
            && spec.automount_service_account_token == Some(false),
        workspace_bytes: workspace.map(|bytes| bytes as i64),
        runtime_class: spec.runtime_class_name.clone(),
    }
}

/// Whether a pod has used up half of its deadline. The stock host and earlier releases set one, which cannot be raised.
pub(super) fn is_ending(pod: &Pod) -> bool {
    let is_late = || {
        let deadline = pod.spec.as_ref()?.active_deadline_seconds?;
        let began: jiff::Timestamp =
            pod.status.as_ref()?.start_time.as_ref()?.0.to_string().parse().ok()?;
        Some(jiff::Timestamp::now().duration_since(began).as_secs() > deadline / 2)
    };
    is_late() == Some(true)
}

/// Reads a quantity, such as `500m` or `1Gi`.
fn amount(Quantity(text): &Quantity) -> Option<f64> {
    let (_, [number, unit]) =
        pattern!(r"^([0-9.]+(?:[eE][+-]?[0-9]+)?)([A-Za-z]*)$").captures(text)?.extract();
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000.0), |prefix| (prefix, 1024.0));
    let power = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
        .iter()
        .position(|known| *known == prefix.replace('K', "k"))?;
    Some(number.parse::<f64>().ok()? * f64::powi(base, power as i32 - 3))
}

/// Whether `policy` limits egress, and to no more than `limits` allows.
fn is_within(policy: &NetworkPolicy, limits: &Limits) -> bool {
    let is_allowed = |peer: &NetworkPolicyPeer| {
        let network =
            peer.ip_block.as_ref().and_then(|block| block.cidr.parse::<ipnet::IpNet>().ok());
        network
            .is_some_and(|network| limits.networks.iter().any(|allowed| allowed.contains(&network)))
    };
    // A rule with no peers allows everything.
    let mut rules = policy.spec.iter().flat_map(|spec| spec.egress.iter().flatten());
    limits_egress(policy)
        && rules.all(|rule| {
            rule.to.as_ref().is_some_and(|peers| !peers.is_empty() && peers.iter().all(is_allowed))
        })
}

fn has_type(policy: &NetworkPolicy, wanted: &str) -> bool {
    policy
        .spec
        .iter()
        .flat_map(|spec| spec.policy_types.iter().flatten())
        .any(|kind| kind == wanted)
}

fn limits_egress(policy: &NetworkPolicy) -> bool {
    has_type(policy, "Egress")
}

fn lets_anything_in(policy: &NetworkPolicy) -> bool {
    has_type(policy, "Ingress")
        && policy.spec.iter().flat_map(|spec| spec.ingress.iter().flatten()).next().is_some()
}

/// Whether `found` lets no more out than `wanted`, which is the NetworkPolicy for `limits`.
fn is_as_closed(found: &NetworkPolicy, wanted: &NetworkPolicy, limits: &Limits) -> bool {
    let rules = |policy: &NetworkPolicy| {
        policy.spec.as_ref().and_then(|spec| spec.egress.clone()).unwrap_or_default()
    };
    let wanted_rules = rules(wanted);
    // Pods of one cluster can have different nameservers.
    let has_dns = wanted_rules.iter().any(is_for_dns);
    let is_wanted = |rule| wanted_rules.contains(rule) || (has_dns && is_for_dns(rule));
    !limits_egress(wanted)
        || (limits_egress(found) && rules(found).iter().all(is_wanted))
        || is_within(found, limits)
}

/// The NetworkPolicies of others that select a pod, by name. Policies add up, so each one undoes a part of the pod's own.
#[derive(Default)]
pub(super) struct Openings {
    pub egress: Vec<String>,
    pub ingress: Vec<String>,
}

/// Finds those that open more to `pod` than its own policy, `wanted`, does.
pub(super) async fn openings(
    cluster: &Cluster,
    id: &PodId,
    pod: &Pod,
    wanted: &NetworkPolicy,
    limits: &Limits,
) -> Result<Openings, Fault> {
    // Each sandbox's own selects only that sandbox, and there may be thousands.
    let others = ListParams::default().labels(&format!("!{SANDBOX_LABEL}"));
    let policies = cluster.network_policies(id);
    let mut openings = Openings::default();
    for policy in
        cluster.call(|| policies.list(&others)).await?.iter().filter(|policy| selects(policy, pod))
    {
        let name = || crate::text::name(policy.metadata.name.as_deref().unwrap_or_default());
        openings
            .egress
            .extend((limits_egress(policy) && !is_as_closed(policy, wanted, limits)).then(name));
        openings.ingress.extend(lets_anything_in(policy).then(name));
    }
    Ok(openings)
}

fn selects(policy: &NetworkPolicy, pod: &Pod) -> bool {
    let selector =
        policy.spec.as_ref().and_then(|spec| spec.pod_selector.clone()).unwrap_or_default();
    // A selector that cannot be read counts as one that selects, so that its policy is looked at.
    Selector::try_from(selector).map_or(true, |selector| selector.matches(pod.labels()))
}

/// Whether `policy` goes with an earlier pod of the same name, so that the cluster is about to remove it.
fn belongs_to_another(policy: &NetworkPolicy, pod: &Pod) -> bool {
    let mut owners = policy.metadata.owner_references.iter().flatten();
    owners.any(|owner| Some(&owner.uid) != pod.metadata.uid.as_ref())
}

/// Whether a pod that is not ours is held to `limits`. Policies add up, so each that selects it must be.
pub(super) async fn holds_egress(
    cluster: &Cluster,
    id: &PodId,
    pod: &Pod,
    limits: &Limits,
) -> Result<bool, Fault> {
    let policies = cluster.network_policies(id);
    let all = ListParams::default();
    let listed = cluster.call(|| policies.list(&all)).await?;
    let mut applying =
        listed.iter().filter(|policy| limits_egress(policy) && selects(policy, pod)).peekable();
    Ok(applying.peek().is_some() && applying.all(|policy| is_within(policy, limits)))
}

/// Sees that a pod of ours has the `wanted` NetworkPolicy or a stricter one. Returns whether it was looser.
///
/// A role may not let us read it. It is then made again, unless this worker has `already_applied` it.
pub(super) async fn hold_egress(
    cluster: &Cluster,
    id: &PodId,
    pod: &Pod,
    wanted: &NetworkPolicy,
    limits: &Limits,
    already_applied: bool,
) -> Result<bool, Fault> {
    let policies = cluster.network_policies(id);
    let looser = match Fault::unless_absent(cluster.call(|| policies.get(&id.name)).await) {
        Ok(Some(found))
            if selects(&found, pod)
                && !belongs_to_another(&found, pod)
                && is_as_closed(&found, wanted, limits)
                && has_type(&found, "Ingress")
                && !lets_anything_in(&found) =>
        {
            return Ok(false);
        }
        Ok(found) => found,
        Err(Fault::Refused(403, _)) => None,
        Err(fault) => return Err(fault),
    };
    if create(cluster, id, wanted).await? {
        return Ok(true);
    } else if already_applied && looser.is_none() {
        return Ok(false);
    }
    let uid = looser.as_ref().and_then(|looser| looser.metadata.uid.clone());
    swap(cluster, id, pod, wanted, uid).await?;
    // That nothing can connect in any more changes nothing that the agent could see.
    Ok(looser
        .is_some_and(|looser| !selects(&looser, pod) || !is_as_closed(&looser, wanted, limits)))
}

/// Says whether `policy` was made, and was not there already.
async fn create(cluster: &Cluster, id: &PodId, policy: &NetworkPolicy) -> Result<bool, Fault> {
    let (policies, post) = (cluster.network_policies(id), PostParams::default());
    match cluster.call(|| policies.create(&post, policy)).await {
        Err(Fault::Exists(_)) => Ok(false),
        created => created.map(|_| true),
    }
}

/// Puts `wanted` in the place of the pod's NetworkPolicy, unless that is no longer the one with `uid`.
pub(super) async fn swap(
    cluster: &Cluster,
    id: &PodId,
    pod: &Pod,
    wanted: &NetworkPolicy,
    uid: Option<String>,
) -> Result<(), Fault> {
    let (policies, delete) = (cluster.network_policies(id), DeleteParams::default());
    // A copy stands in while it is swapped, so that the pod is never without one. It goes with the pod in any case.
    let mut copy = owned_by(wanted.clone(), pod);
    let copy_name = format!("{}-next", id.name);
    copy.metadata.name = Some(copy_name.clone());
    create(cluster, id, &copy).await?;
    // Another worker may have swapped it since, and removed the copy too.
    let only_that = delete.clone().preconditions(Preconditions { uid, resource_version: None });
    match cluster.call(|| policies.delete(&id.name, &only_that)).await {
        Ok(_) | Err(Fault::Absent(_) | Fault::Refused(409, _)) => {}
        Err(fault) => return Err(fault),
    }
    create(cluster, id, wanted).await?;
    Fault::unless_absent(cluster.call(|| policies.delete(&copy_name, &delete)).await).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_as_kubernetes_writes_them() {
        for (text, value) in [
            ("500m", 0.5),
            ("2", 2.0),
            ("128Mi", 134_217_728.0),
            ("1Ki", 1024.0),
            ("1G", 1e9),
            ("1e3", 1e3),
        ] {
            assert_eq!(amount(&Quantity(text.into())), Some(value), "{text}");
        }
        assert_eq!(amount(&Quantity("1x".into())), None);
    }
}

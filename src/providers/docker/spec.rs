//! Maps a policy onto a container's settings.

use std::collections::HashMap;

use bollard::models::{ContainerCreateBody, HostConfig, Mount, MountType, MountVolumeOptions};

use super::Config;
use crate::config::{Policy, Settings};
use crate::policy::{Claim, Standing};
use crate::providers::container::{Limits, MEBIBYTE, SANDBOX_LABEL, SCRATCH, Toolbox, WORKSPACE};
use crate::providers::lease::{LEASE_KEY, Lease};
use crate::text::pattern;

/// Who a hardened container runs as, if its image runs as root.
pub(super) const HARDENED_USER: &str = "1000:1000";
/// Marks a container that was made with `hardened`. Its value is the version of what that means.
pub(super) const HARDENED_LABEL: &str = "agentkernel.io/hardened";
/// It is among the addresses that the egress proxy is not asked for.
const HOST_NAME: &str = "sandbox";
/// As many as fit if each takes one page. An empty file takes memory that the size does not count.
const FILES_A_MEBIBYTE: i64 = 256;

pub(super) fn labels(config: &Config) -> HashMap<String, String> {
    config
        .identity_labels
        .clone()
        .into_iter()
        .chain([(SANDBOX_LABEL.into(), "true".into())])
        .collect()
}

pub(super) fn claims(settings: &Settings, policy: &Policy) -> Vec<Claim> {
    let limits = Limits::new(settings, policy);
    let mut claims = limits.claims(settings, &["they have Docker's default capabilities"]);
    if limits.workspace_mb.is_none() && settings.attach_to().is_none() {
        let problem = format!(
            "{WORKSPACE} is on the engine's disk, and only the runner keeps a reserve there; set workspace_mb to bound it"
        );
        claims.push(Claim::new(Standing::Open, problem));
    }
    if settings.attach_to().is_none() {
        claims.extend(network_claims(settings, &limits));
    }
    if let Some(pids) =
        settings.pids_limit.or(settings.attach_to().is_none().then_some(Settings::DEFAULT_PIDS))
    {
        claims.push(Claim::new(Standing::Enforced, format!("pids_limit: {pids}")));
    }
    if limits.memory_mb.is_none() && settings.attach_to().is_none() {
        claims.push(Claim::new(Standing::Open, "memory is not limited; set policy.memory_mb"));
    }
    claims
}

fn network_claims(settings: &Settings, limits: &Limits) -> Vec<Claim> {
    if !limits.has_network || settings.network.as_deref() == Some("none") {
        let text = "a network of its own, apart from other sandboxes and from this machine's";
        return vec![Claim::new(Standing::Enforced, text)];
    }
    let cause =
        if settings.network.is_some() { "docker.network" } else { "resident_runner: false" };
    let neighbours = match &settings.network {
        Some(name) if !limits.is_apart => Claim::new(
            Standing::Open,
            format!("network: sandboxes can reach all that is on {}", crate::text::name(name)),
        ),
        _ => Claim::new(
            Standing::Enforced,
            "a network that carries nothing from one sandbox to another",
        ),
    };
    let outside = format!(
        "with {cause}, sandboxes connect directly, so they reach the engine's machine with its published ports, private addresses and a cloud's metadata service"
    );
    vec![neighbours, Claim::new(Standing::Open, outside)]
}

/// The user and the group in `user`, if they are numbers.
pub(super) fn ids(user: &str) -> Option<(&str, &str)> {
    let (uid, gid) = user.split_once(':').unwrap_or((user, "0"));
    (pattern!(r"^[0-9]+$").is_match(uid) && pattern!(r"^[0-9]+$").is_match(gid))
        .then_some((uid, gid))
}

/// What was found out or decided for one container, beyond its limits.
pub(super) struct Particulars {
    /// Who it runs as, if not the image's own.
    pub user: Option<String>,
    /// The variables for open egress.
    pub proxies: Vec<String>,
    pub network_mode: String,
    pub lease: Lease,
    pub is_podman: bool,
}

/// The folders that can be written under a read-only root, and that outlast a restart. They are removed with the container.
fn volumes(limits: &Limits) -> Vec<Mount> {
    // What the image has in the workspace would belong to root. Its /tmp gives the volume the right mode.
    let volume = |(path, is_empty): (&str, bool)| Mount {
        typ: Some(MountType::VOLUME),
        target: Some(path.into()),
        volume_options: Some(MountVolumeOptions { no_copy: Some(is_empty), ..Default::default() }),
        ..Mount::default()
    };
    match limits.is_read_only && limits.workspace_mb.is_none() {
        true => [(WORKSPACE, true), (SCRATCH, false)].map(volume).into(),
        false => Vec::new(),
    }
}

pub(super) fn container(
    config: &Config,
    settings: &Settings,
    limits: &Limits,
    Particulars { user, proxies, network_mode, lease, is_podman }: Particulars,
) -> ContainerCreateBody {
    // Docker mounts a tmpfs `noexec` unless told otherwise, which breaks scripts and compiled wheels.
    let tmpfs = |size: i64| {
        let owner = user.as_deref().and_then(ids).map(|(uid, gid)| format!(",uid={uid},gid={gid}"));
        let more = match is_podman {
            // It refuses both options. This one gives the folder to the container's user.
            true => ",U".into(),
            false => format!(",nr_inodes={}{}", size * FILES_A_MEBIBYTE, owner.unwrap_or_default()),
        };
        format!("rw,exec,nosuid,nodev,mode=1777,size={size}m{more}")
    };
    let mut in_memory = HashMap::new();
    if limits.workspace_mb.is_some() {
        in_memory.insert(WORKSPACE.into(), tmpfs(limits.sizes.workspace));
        in_memory
            .extend(limits.is_read_only.then(|| (SCRATCH.into(), tmpfs(limits.sizes.scratch))));
    }
    let mut env = if limits.has_network { proxies } else { Vec::new() };
    env.extend(limits.is_read_only.then(|| format!("HOME={SCRATCH}")));
    env.retain(|entry| {
        entry.split_once('=').is_none_or(|(name, _)| !settings.env.contains_key(name))
    });
    env.extend(settings.env.iter().map(|(name, value)| format!("{name}={value}")));
    let memory = limits.memory_mb.map(|size| size * MEBIBYTE);
    ContainerCreateBody {
        image: Some(config.image.clone()),
        cmd: Some(Toolbox::for_settings(settings).keeper(&lease)),
        // With no network, the engine gives a container's name no address.
        hostname: (!limits.has_network).then(|| HOST_NAME.into()),
        working_dir: Some(WORKSPACE.into()),
        env: Some(env),
        labels: Some(
            labels(config)
                .into_iter()
                .chain(limits.is_hardened.then(|| (HARDENED_LABEL.into(), "1".into())))
                .chain([(LEASE_KEY.into(), lease.to_json())])
                .collect(),
        ),
        host_config: Some(HostConfig {
            runtime: Some(config.runtime.clone())
                .filter(|name| !matches!(name.as_str(), "" | "docker")),
            network_mode: Some(network_mode),
            extra_hosts: (!limits.has_network).then(|| vec![format!("{HOST_NAME}:127.0.0.1")]),
            mounts: Some(volumes(limits)),
            nano_cpus: limits.cpu.map(|cores| (cores * 1e9) as i64),
            memory,
            // Memory and swap together.
            memory_swap: memory,
            pids_limit: Some(limits.pids.unwrap_or(Settings::DEFAULT_PIDS)),
            readonly_rootfs: Some(limits.is_read_only),
            cap_drop: limits.is_hardened.then(|| vec!["ALL".into()]),
            security_opt: limits.is_hardened.then(|| vec!["no-new-privileges".into()]),
            shm_size: (limits.is_read_only || !in_memory.is_empty())
                .then_some(limits.sizes.shm * MEBIBYTE),
            tmpfs: Some(in_memory),
            ..HostConfig::default()
        }),
        user,
        ..ContainerCreateBody::default()
    }
}

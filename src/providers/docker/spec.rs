//! Maps a policy onto a container's settings.

use std::collections::HashMap;

use bollard::models::{ContainerCreateBody, HostConfig};

use super::Config;
use crate::config::Settings;
use crate::config::{Egress, Policy};
use crate::policy::Gap;
use crate::providers::container::{SANDBOX_LABEL, SCRATCH, Toolbox, WORKSPACE};

/// Docker mounts a tmpfs `noexec` unless told otherwise, which breaks scripts and compiled wheels.
const TMPFS_OPTIONS: &str = "rw,exec,nosuid,nodev,mode=1777";

pub(super) fn labels(config: &Config) -> HashMap<String, String> {
    config
        .identity_labels
        .clone()
        .into_iter()
        .chain([(SANDBOX_LABEL.into(), "true".into())])
        .collect()
}

pub(super) fn gaps(policy: &Policy) -> Vec<Gap> {
    Vec::from_iter((policy.network_egress == Egress::Allowlist).then(|| Gap {
        problem: "docker cannot enforce a network egress allowlist".into(),
        remedy: "use 'deny' or 'allow'",
    }))
}

pub(super) fn container(
    config: &Config,
    settings: &Settings,
    policy: &Policy,
) -> ContainerCreateBody {
    let is_read_only = policy.restricts_filesystem();
    ContainerCreateBody {
        image: Some(config.image.clone()),
        cmd: Some(Toolbox::for_settings(settings).keeper()),
        working_dir: Some(WORKSPACE.into()),
        env: is_read_only.then(|| vec![format!("HOME={SCRATCH}")]),
        labels: Some(labels(config)),
        host_config: Some(HostConfig {
            runtime: Some(config.runtime.clone())
                .filter(|name| !matches!(name.as_str(), "" | "docker")),
            network_mode: (policy.network_egress == Egress::Deny).then(|| "none".into()),
            nano_cpus: policy.cpu.map(|cores| (cores * 1e9) as i64),
            memory: policy.memory_mb.map(|mebibytes| mebibytes.saturating_mul(1024 * 1024)),
            readonly_rootfs: Some(is_read_only),
            tmpfs: is_read_only.then(|| {
                [WORKSPACE, SCRATCH].map(|path| (path.into(), TMPFS_OPTIONS.into())).into()
            }),
            ..HostConfig::default()
        }),
        ..ContainerCreateBody::default()
    }
}

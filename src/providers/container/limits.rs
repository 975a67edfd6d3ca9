//! What a policy and a provider's block ask of a container, and how a real one falls short of that.

use ipnet::IpNet;

use super::{SCRATCH, WORKSPACE};
use crate::config::{Egress, Policy, Settings};
use crate::policy::{Claim, Standing};
use crate::text;

pub const MEBIBYTE: i64 = 1024 * 1024;
/// The size of a folder in memory, where nothing else sets one.
const DEFAULT_FOLDER_MB: i64 = 4096;
/// The engines' own size for /dev/shm.
const DEFAULT_SHM_MB: i64 = 64;
/// The least memory that is left to programs when every folder is full.
const MIN_RESERVE_MB: i64 = 32;

/// The limits that a container must have.
#[derive(Debug, Clone, PartialEq)]
pub struct Limits {
    pub egress: Egress,
    /// Whether it is on a network, where a backend has only that choice.
    pub has_network: bool,
    /// Whether its network must keep it from other sandboxes.
    pub is_apart: bool,
    /// The network that the operator has named for it.
    pub named_network: Option<String>,
    pub networks: Vec<IpNet>,
    pub cpu: Option<f64>,
    pub memory_mb: Option<i64>,
    /// Only if the operator set it.
    pub pids: Option<i64>,
    pub is_read_only: bool,
    pub is_hardened: bool,
    pub is_non_root: bool,
    /// Only if the operator asked for a bounded workspace.
    pub workspace_mb: Option<i64>,
    pub sizes: Sizes,
    pub runtime_class: Option<String>,
}

/// The sizes of the folders that are in memory, in MiB.
///
/// Together they stay under the memory limit, so that filling them is an error and not the container's end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sizes {
    pub workspace: i64,
    pub scratch: i64,
    pub shm: i64,
}

impl Sizes {
    fn new(memory_mb: Option<i64>, workspace_mb: Option<i64>) -> Self {
        let Some(memory) = memory_mb else {
            return Self {
                workspace: workspace_mb.unwrap_or(DEFAULT_FOLDER_MB),
                scratch: DEFAULT_FOLDER_MB,
                shm: DEFAULT_SHM_MB,
            };
        };
        let shm = (memory / 16).clamp(1, DEFAULT_SHM_MB);
        let room = (memory - shm - (memory / 8).max(MIN_RESERVE_MB)).max(2);
        let workspace = workspace_mb.unwrap_or(room / 2).min(room - (room / 8).max(1));
        Self { workspace, scratch: room - workspace, shm }
    }
}

/// What a real container has. `None` is no limit.
#[derive(Debug, Clone, Default)]
pub struct Observed {
    /// Whether it can reach no more than the policy allows.
    pub holds_egress: bool,
    /// Whether it is on a network with the operator's other containers.
    pub has_neighbours: bool,
    /// Whether it is on no network, as a container is that was made to use the proxy.
    pub is_offline: bool,
    /// Whether it has a deadline that is near, and that cannot be put off.
    pub is_ending: bool,
    pub cpu: Option<f64>,
    pub memory_bytes: Option<i64>,
    pub pids: Option<i64>,
    pub is_read_only: bool,
    pub is_non_root: bool,
    /// Whether it has no capabilities, can gain no privileges, and holds no token.
    pub is_unprivileged: bool,
    pub workspace_bytes: Option<i64>,
    pub runtime_class: Option<String>,
}

/// A setting that a container does not meet. It is shown as its config key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shortfall {
    Egress,
    Network,
    Isolation,
    Connection,
    Lifetime,
    Cpu,
    Memory,
    Pids,
    ReadOnly,
    User,
    Hardened,
    Workspace,
    Paths,
    RuntimeClass,
}

impl Shortfall {
    pub fn list(shortfalls: &[Self]) -> String {
        let key = |shortfall: &Self| match shortfall {
            Self::Egress => "network_egress",
            Self::Network => "a network apart from other containers",
            Self::Isolation => "a network apart from the application",
            Self::Connection => "network",
            Self::Lifetime => "idle_timeout",
            Self::Cpu => "cpu",
            Self::Memory => "memory_mb",
            Self::Pids => "pids_limit",
            Self::ReadOnly => "a read-only root",
            Self::User => "user",
            Self::Hardened => "hardened",
            Self::Workspace => "workspace_mb",
            Self::Paths => "read_only_paths",
            Self::RuntimeClass => "runtime_class",
        };
        Vec::from_iter(shortfalls.iter().map(key)).join(", ")
    }
}

impl Limits {
    pub fn new(settings: &Settings, policy: &Policy) -> Self {
        // To the engines, 0 is no limit.
        let memory_mb =
            policy.memory_mb.filter(|size| *size > 0).map(|size| size.min(i64::from(i32::MAX)));
        let sizes = Sizes::new(memory_mb, settings.workspace_mb);
        Self {
            egress: policy.network_egress,
            has_network: policy.network_egress != Egress::Deny && !policy.needs_proxy(settings),
            is_apart: settings.network.as_deref().is_none_or(|name| name == Settings::OWN_NETWORK)
                && settings.attach_to().is_none(),
            named_network: settings.network.clone(),
            networks: policy.allowlist().networks,
            cpu: policy.cpu.filter(|cores| *cores > 0.0),
            memory_mb,
            pids: settings.pids_limit,
            is_read_only: settings.hardened || policy.restricts_filesystem(),
            is_hardened: settings.hardened,
            is_non_root: settings.hardened
                || settings.user.as_deref().is_some_and(|user| !Settings::is_root(user)),
            workspace_mb: ((settings.hardened && settings.hardens_in_memory)
                || settings.workspace_mb.is_some())
            .then_some(sizes.workspace),
            sizes,
            runtime_class: settings.runtime_class.clone(),
        }
    }

    /// How `found` is looser than this.
    pub fn shortfalls(&self, found: &Observed) -> Vec<Shortfall> {
        fn exceeds<T: PartialOrd>(found: Option<T>, limit: Option<T>) -> bool {
            limit.is_some_and(|limit| found.is_none_or(|found| found > limit))
        }
        let bytes = |size: Option<i64>| size.map(|size| size * MEBIBYTE);
        [
            (Shortfall::Egress, self.egress != Egress::Allow && !found.holds_egress),
            (Shortfall::Network, self.is_apart && self.has_network && found.has_neighbours),
            (
                Shortfall::Isolation,
                self.egress == Egress::Allow && !self.has_network && !found.holds_egress,
            ),
            // With a network named it gets no proxy, so it would have no way out.
            (
                Shortfall::Connection,
                found.is_offline && self.named_network.as_ref().is_some_and(|name| name != "none"),
            ),
            (Shortfall::Lifetime, found.is_ending),
            // Kubernetes rounds up to a thousandth of a core.
            (Shortfall::Cpu, exceeds(found.cpu, self.cpu.map(|cores| cores + 0.001))),
            (Shortfall::Memory, exceeds(found.memory_bytes, bytes(self.memory_mb))),
            (Shortfall::Pids, exceeds(found.pids, self.pids)),
            (Shortfall::ReadOnly, self.is_read_only && !found.is_read_only),
            (Shortfall::User, self.is_non_root && !found.is_non_root),
            (Shortfall::Hardened, self.is_hardened && !found.is_unprivileged),
            (Shortfall::Workspace, exceeds(found.workspace_bytes, bytes(self.workspace_mb))),
            (
                Shortfall::RuntimeClass,
                self.runtime_class.is_some() && found.runtime_class != self.runtime_class,
            ),
        ]
        .into_iter()
        .filter_map(|(shortfall, applies)| applies.then_some(shortfall))
        .collect()
    }

    /// What `check` says of the folders, where they are in memory.
    pub fn sizes_claim(&self) -> Claim {
        let Sizes { workspace, scratch, .. } = self.sizes;
        let scratch =
            if self.is_read_only { format!(", and {SCRATCH} {scratch} MB") } else { String::new() };
        Claim::new(
            Standing::Enforced,
            format!("{WORKSPACE} holds {workspace} MB{scratch}, in memory"),
        )
    }

    /// What `check` says of the keys that Docker and Kubernetes share. `unhardened` is what else the backend leaves open.
    pub fn claims(&self, settings: &Settings, unhardened: &[&str]) -> Vec<Claim> {
        let enforced = |text: String| Claim::new(Standing::Enforced, text);
        let mut claims = Vec::from_iter(self.is_hardened.then(|| {
            enforced("hardened: a user that is not root, no capabilities, no new privileges and a read-only root".into())
        }));
        let variables = Vec::from_iter(settings.env.keys().map(|name| text::name(name))).join(", ");
        if settings.attach_to().is_none() {
            claims.extend(settings.user.iter().map(|user| enforced(format!("user: {user}"))));
            claims.extend(
                (!variables.is_empty())
                    .then(|| enforced(format!("env, in new sandboxes: {variables}"))),
            );
        } else {
            claims.extend(self.is_non_root.then(|| enforced("a user that is not root".into())));
            claims.extend((!variables.is_empty()).then(|| {
                Claim::new(
                    Standing::Open,
                    format!(
                        "env does not reach an attach_to target, so set these on it: {variables}"
                    ),
                )
            }));
        }
        claims.extend(self.workspace_mb.map(|_| self.sizes_claim()));
        let open = [
            (!self.is_non_root).then_some("programs may run as root"),
            (!self.is_read_only)
                .then_some("the root file system can be written, with no limit on its size"),
        ];
        let open = Vec::from_iter(open.into_iter().flatten().chain(unhardened.iter().copied()));
        if !self.is_hardened && !open.is_empty() && settings.attach_to().is_none() {
            claims.push(Claim::new(
                Standing::Open,
                format!("{}; set hardened: true", open.join("; ")),
            ));
        }
        claims
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_folders_leave_memory_for_programs() {
        for memory in [64, 128, 160, 512, 1000, 65536] {
            for workspace_mb in [None, Some(1), Some(100), Some(1 << 20)] {
                let Sizes { workspace, scratch, shm } = Sizes::new(Some(memory), workspace_mb);
                assert!(
                    workspace > 0 && scratch > 0 && workspace <= workspace_mb.unwrap_or(memory)
                );
                assert!(
                    workspace + scratch + shm <= memory - MIN_RESERVE_MB,
                    "{memory} {workspace_mb:?}"
                );
            }
        }
    }

    #[test]
    fn only_a_looser_container_falls_short() {
        let limits = Limits::new(
            &Settings::default(),
            &Policy { cpu: Some(1.0), memory_mb: Some(2), ..Policy::default() },
        );
        let with = |cpu, memory_bytes| {
            limits.shortfalls(&Observed { cpu, memory_bytes, ..Observed::default() })
        };

        assert_eq!(with(Some(0.5), Some(2 * MEBIBYTE)), []);
        assert_eq!(with(None, Some(2 * MEBIBYTE + 1)), [Shortfall::Cpu, Shortfall::Memory]);
    }
}

//! What an engine can do, where that is not to be seen in the containers that it makes.

use super::engine::{Engine, Fault};
use crate::providers::container::{Limits, Shortfall};

/// What `/info` and `/version` say.
#[derive(Debug, Clone, Default)]
pub(super) struct Facts {
    pub is_podman: bool,
    pub is_rootless: bool,
    /// The limits that it takes and records, and yet does not apply, as a rootless engine with no control groups does.
    pub unenforced: Vec<Shortfall>,
}

impl Facts {
    pub async fn of(engine: &Engine) -> Result<Self, Fault> {
        let (info, version) =
            tokio::join!(engine.call(engine.api().info()), engine.call(engine.api().version()));
        let info = match info {
            // A proxy in front of the engine may keep these to itself. The container's own state is then all there is.
            Err(Fault::Refused(403 | 404, _)) => Default::default(),
            info => info?,
        };
        let components = version.ok().and_then(|version| version.components);
        let is_podman = components.iter().flatten().any(|part| part.name.contains("Podman"));
        let has_no_groups = info.cgroup_driver.is_some_and(|driver| driver.to_string() == "none");
        let limits = [
            (Shortfall::Cpu, info.cpu_cfs_quota),
            (Shortfall::Memory, info.memory_limit),
            (Shortfall::Pids, info.pids_limit),
        ];
        // Podman reads these from cgroup v1's files, and so denies limits that it applies.
        let is_unenforced =
            |is_supported| has_no_groups || (is_supported == Some(false) && !is_podman);
        Ok(Self {
            is_podman,
            is_rootless: info
                .security_options
                .iter()
                .flatten()
                .any(|option| option.contains("rootless")),
            unenforced: limits
                .into_iter()
                .filter(|(_, is_supported)| is_unenforced(*is_supported))
                .map(|(limit, _)| limit)
                .collect(),
        })
    }

    /// Those of `limits` that it would not apply.
    pub fn ignored(&self, limits: &Limits) -> impl Iterator<Item = Shortfall> {
        self.unenforced.iter().copied().filter(|limit| match limit {
            Shortfall::Cpu => limits.cpu.is_some(),
            Shortfall::Memory => limits.memory_mb.is_some(),
            _ => limits.pids.is_some(),
        })
    }
}

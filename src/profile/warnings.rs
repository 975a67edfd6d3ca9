//! Settings that load, but make installs behave in a way that the operator may not expect.

use super::{Profile, ProviderKind};
use crate::policy::Egress;

impl Profile {
    /// What to tell the operator at start-up. Each entry names its remedy.
    pub fn warnings(&self) -> Vec<String> {
        if self.policy.package_install.is_none() {
            return Vec::new();
        }
        let is_container = matches!(self.provider, ProviderKind::Docker | ProviderKind::Kubernetes);
        [
            (
                self.scope == "per_runtime",
                "with scope: per_runtime every user shares what any of them installs; \
                 use scope: per_session to keep installs apart",
            ),
            (
                self.scope == "per_call",
                "with scope: per_call an install is thrown away when its call ends; \
                 use scope: per_session to keep it",
            ),
            (
                self.policy.network_egress == Egress::Deny,
                "with network_egress: deny the installer cannot reach a registry; \
                 put a mirror in the image, or allow egress",
            ),
            (
                is_container && self.policy.restricts_filesystem(),
                "a filesystem policy makes the root read-only, so an installer that writes outside \
                 the workspace and HOME fails; use one that writes there, such as \
                 [pip, install, --user]",
            ),
        ]
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, warning)| warning.to_owned())
        .collect()
    }
}

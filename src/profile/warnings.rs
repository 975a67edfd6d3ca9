//! Settings that load, but make installs behave in a way that the operator may not expect.

use super::{Profile, ProviderKind};
use crate::packages::Ecosystem;
use crate::policy::Egress;

impl Profile {
    /// What to tell the operator at start-up. Each entry names its remedy.
    pub fn warnings(&self) -> Vec<String> {
        let Some(install) = &self.policy.package_install else { return Vec::new() };
        let lacks_gateway = self.ecosystems_without_gateway().next().is_some();
        let is_denied_from = |name: &String| {
            let entries = Ecosystem::named(name)
                .and_then(|ecosystem| install.deny.as_ref()?.entries(ecosystem));
            entries.is_some_and(|entries| !entries.is_empty())
        };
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
                lacks_gateway && self.policy.network_egress == Egress::Deny,
                "with network_egress: deny the installer cannot reach a registry; \
                 set package_registries to install through the gateway, or put a mirror in the image",
            ),
            (
                lacks_gateway && is_container && self.policy.restricts_filesystem(),
                "a filesystem policy makes the root read-only, so an installer that writes outside \
                 the workspace and HOME fails; use one that writes there, such as \
                 [pip, install, --user]",
            ),
            (
                self.ecosystems_without_gateway().any(is_denied_from),
                "package_install.deny covers what the agent asks for, but not its dependencies; \
                 set package_registries to cover those too",
            ),
        ]
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, warning)| warning.to_owned())
        .collect()
    }
}

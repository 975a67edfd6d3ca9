//! Settings that load, but make calls behave in a way that the operator may not expect.

use super::Enforcement;
use crate::config::{Egress, Profile, Scope};

/// When a queue delivers a request again.
#[derive(Debug, Clone)]
pub struct Redelivery {
    /// The key that sets it, below `sandbox.broker.queue`.
    pub key: String,
    /// The seconds after which it does.
    pub seconds: f64,
    /// How long after a call's limit the worker's backstop ends it.
    pub backstop_seconds: f64,
}

impl Redelivery {
    pub(super) fn warning(&self, profile: &Profile) -> Option<String> {
        let limit = profile.policy.longest_call();
        let create = profile.settings.create_timeout;
        let preinstall = if profile.settings.preinstall.is_empty() {
            0.0
        } else {
            profile.policy.install_limit().seconds
        };
        let longest = create.unwrap_or(0.0) + preinstall + limit.seconds + self.backstop_seconds;
        let parts = if create.is_some() {
            format!("create_timeout and {}", limit.key)
        } else {
            limit.key.into()
        };
        let parts = if preinstall > 0.0 { format!("preinstall and {parts}") } else { parts };
        (longest > self.seconds).then(|| {
            format!(
                "a call may take {longest} s by {parts}, with the backstop, but the queue delivers it again after \
                 {} s, so an install could run twice, and any other call would hold a second consumer; raise sandbox.broker.queue.{}, or lower the limit",
                self.seconds, self.key
            )
        })
    }
}

pub(super) fn about_installs(enforcement: &Enforcement) -> Vec<String> {
    let Profile { scope, policy, settings, .. } = &enforcement.profile;
    let Some(install) = &policy.package_install else { return Vec::new() };
    let without_gateway =
        || enforcement.permitted_ecosystems().filter(|name| !settings.has_gateway(name));
    let lacks_gateway = without_gateway().next().is_some();
    let has_read_only_root = policy.restricts_filesystem()
        && enforcement.capabilities.as_ref().is_some_and(|declared| declared.policy_filesystem);
    [
            (
                *scope == Scope::PerRuntime,
                "with scope: per_runtime every user shares what any of them installs; \
                 use scope: per_session to keep installs apart",
            ),
            (
                *scope == Scope::PerCall,
                "with scope: per_call an install is thrown away when its call ends; \
                 use scope: per_session to keep it",
            ),
            (
                lacks_gateway && policy.network_egress == Egress::Deny,
                "with network_egress: deny the installer cannot reach a registry; \
                 set package_registries to install through the gateway, or put a mirror in the image",
            ),
            (
                lacks_gateway && has_read_only_root,
                "a filesystem policy makes the root read-only, so an installer that writes outside \
                 the workspace and HOME fails; use one that writes there, such as \
                 [pip, install, --user]",
            ),
            (
                without_gateway().any(|name| install.has_denials(name)),
                "package_install.deny covers what the agent asks for, but not its dependencies; \
                 set package_registries to cover those too",
            ),
        ]
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, warning)| warning.to_owned())
.collect()
}

//! Why bwrap did not start, and what mends that.

use std::path::Path;

use crate::error::{Error, ErrorCode};
use crate::text::{self, pattern};

/// Facts about the machine that tell apart causes with the same message.
pub(super) struct Machine {
    is_container: bool,
    has_apparmor_rule: bool,
}

impl Machine {
    pub fn this() -> Self {
        let rule =
            std::fs::read_to_string("/proc/sys/kernel/apparmor_restrict_unprivileged_userns");
        let marks = ["/.dockerenv", "/run/.containerenv", "/var/run/secrets/kubernetes.io"];
        Self {
            is_container: marks.iter().any(|mark| Path::new(mark).exists()),
            has_apparmor_rule: rule.is_ok_and(|value| value.trim() == "1"),
        }
    }

    /// The error for a bwrap that `said` this and exited.
    pub fn explain(&self, said: &str) -> Error {
        let is_apparmor =
            pattern!(r"setting up uid map: Permission denied|Failed RTM_NEWADDR").is_match(said);
        let is_refusal =
            pattern!(r"(?i)namespace|not permitted|permission denied|pivot_root").is_match(said);
        let remedy = if said.contains("Unknown option") {
            "it is older than 0.8, so upgrade the bubblewrap package"
        } else if said.contains("could not change user") {
            "the worker is root, and what bwrap starts is denied the capabilities that it needs to become another user, as under \
             Ubuntu's AppArmor profile bwrap-userns-restrict, so run the worker as an ordinary user"
        } else if !said.contains("bwrap:") {
            "the application's Python does not run in it, so list the folders that it needs under bubblewrap.read_only_paths"
        } else if is_apparmor || (is_refusal && self.has_apparmor_rule && !self.is_container) {
            "Ubuntu's AppArmor rule forbids its user namespace, so install apparmor-profiles and run: sudo apparmor_parser -r \
             /usr/share/apparmor/extra-profiles/bwrap-userns-restrict (copy that file to /etc/apparmor.d to keep it)"
        } else if is_refusal && self.is_container {
            "the worker is inside a container that may not make namespaces, so run it outside one, start that with \
             --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined \
             and a user that is not root, or use the docker or kubernetes provider"
        } else if is_refusal {
            "this user may not make namespaces, so set the sysctls user.max_user_namespaces above 0 and \
             kernel.unprivileged_userns_clone to 1; inside a container, use the docker or kubernetes provider"
        } else {
            "check bubblewrap.workdir and bubblewrap.read_only_paths"
        };
        ErrorCode::NotStarted
            .error(format!("bubblewrap cannot start ({}): {remedy}", text::detail(said)))
    }
}

pub(super) fn not_installed() -> Error {
    ErrorCode::NotStarted.error("bubblewrap is not installed, since bwrap is not on PATH").with_hint("install the bubblewrap package, as with apt install bubblewrap or dnf install bubblewrap")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_refusal_has_another_mend_on_each_kind_of_machine() {
        let explain = |is_container, has_apparmor_rule| {
            let said = "bwrap: Creating new namespace failed: Operation not permitted";
            Machine { is_container, has_apparmor_rule }.explain(said).to_string()
        };

        assert!(explain(true, true).contains("the worker is inside a container"));
        assert!(explain(false, true).contains("bwrap-userns-restrict"));
        assert!(explain(false, false).contains("user.max_user_namespaces"));
    }

    #[test]
    fn a_root_worker_that_cannot_change_user_is_not_blamed_on_python() {
        let machine = Machine { is_container: false, has_apparmor_rule: true };

        let said = machine.explain("could not change user: Operation not permitted").to_string();

        assert!(said.contains("bwrap-userns-restrict") && !said.contains("Python"), "{said}");
    }
}

//! A profile's `access` and `max_sandboxes`: who may use it, and how much.

use serde::{Deserialize, Serialize};

use crate::error::{ErrorCode, Result};

/// The keys of a profile that are about its callers.
#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(default)]
pub struct Callers {
    /// Who may use it. `None` is everyone.
    pub access: Option<AccessList>,
    /// The most sandboxes that one conversation may have of it.
    pub max_sandboxes: i64,
}

impl Default for Callers {
    fn default() -> Self {
        Self { access: None, max_sandboxes: 64 }
    }
}

impl Callers {
    pub(super) fn check(&self) -> Result<()> {
        let mut names =
            self.access.iter().flat_map(|list| [&list.agents, &list.groups, &list.users]).flatten();
        let problem = if self.max_sandboxes < 1 {
            "max_sandboxes must be greater than 0"
        } else if names.any(|name| name.contains('*')) {
            "access takes whole names, and no *; leave the key out to admit everyone"
        } else {
            return Ok(());
        };
        Err(ErrorCode::BadConfig.error(problem))
    }
}

/// The `access` block. Any match admits, so one with no names admits nobody.
#[derive(Debug, Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct AccessList {
    agents: Vec<String>,
    groups: Vec<String>,
    users: Vec<String>,
}

/// Who calls, by the host's own account.
#[derive(Debug, Clone, Copy)]
pub struct Identity<'a> {
    /// The agent that is running.
    pub agent: &'a str,
    /// The principal's `mode`.
    pub mode: &'a str,
    /// The principal's `subject`.
    pub subject: &'a str,
    /// The principal's `groups`.
    pub groups: &'a [String],
}

impl AccessList {
    /// Whether `caller` may use the profile.
    pub fn admits(&self, caller: Identity<'_>) -> bool {
        // The host's default principal has the agent's name, which must not pass for a user's.
        let is_user = caller.mode == "user" || caller.subject != caller.agent;
        self.agents.iter().any(|agent| agent == caller.agent)
            || self.groups.iter().any(|group| caller.groups.contains(group))
            || self.users.iter().any(|user| is_user && user == caller.subject)
    }
}

impl std::fmt::Display for AccessList {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let lists = [("agents", &self.agents), ("groups", &self.groups), ("users", &self.users)];
        let lists = lists.iter().filter(|(_, names)| !names.is_empty());
        match Vec::from_iter(lists.map(|(key, names)| format!("{key} [{}]", names.join(", ")))) {
            lists if lists.is_empty() => formatter.write_str("nobody"),
            lists => formatter.write_str(&format!("only {}", lists.join(", or "))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_match_admits_and_an_agents_name_is_no_users() {
        let list = r#"{"agents": ["analyst"], "groups": ["data"], "users": ["ada"]}"#;
        let list: AccessList = serde_json::from_str(list).unwrap();
        let admits = |agent, mode, subject, groups: &[&str]| {
            let groups = Vec::from_iter(groups.iter().map(ToString::to_string));
            list.admits(Identity { agent, mode, subject, groups: &groups })
        };

        assert!(
            admits("analyst", "user", "bo", &[]) && admits("chat", "user", "bo", &["x", "data"])
        );
        assert!(admits("chat", "user", "ada", &[]) && admits("chat", "agent", "ada", &[]));
        assert!(
            !admits("ada", "agent", "ada", &[]) && !admits("data", "user", "analyst", &["ada"])
        );
    }
}

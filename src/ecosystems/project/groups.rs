//! Which of a project's extras and groups are installed.

use indexmap::IndexSet;

use super::{Reading, Stop};
use crate::text;

/// The group that stands for what a project always needs. Naming it leaves the default groups out.
pub const MAIN: &str = "main";
const MAX_NAMED: usize = 20;

/// The extras and groups of one install, by their normalised names.
#[derive(Debug, Default)]
pub struct Groups {
    /// Those that are installed.
    pub chosen: IndexSet<String>,
    left_out: Vec<String>,
}

impl Groups {
    /// Those that are `asked` for and the `defaults`, out of all that are `offered`.
    pub fn choose(asked: &[String], offered: &[String], defaults: &[String]) -> Reading<Self> {
        let known = IndexSet::<_>::from_iter(offered);
        if let Some(unknown) = asked.iter().find(|name| *name != MAIN && !known.contains(name)) {
            return Err(Stop::invalid(format!(
                "the project has no extra or group '{}' (it has: {})",
                text::name(unknown),
                listed(offered).unwrap_or_else(|| "none".into())
            )));
        }
        let defaults = defaults.iter().filter(|_| !asked.iter().any(|name| name == MAIN));
        let chosen =
            IndexSet::from_iter(defaults.chain(asked).filter(|name| known.contains(name)).cloned());
        let left_out = offered.iter().filter(|name| !chosen.contains(*name)).cloned().collect();
        Ok(Self { chosen, left_out })
    }

    /// What to say of those that are left out. One that `is_included` in a chosen one is not.
    pub fn notice(&self, is_included: impl Fn(&str) -> bool) -> Option<String> {
        listed(&Vec::from_iter(self.left_out.iter().filter(|name| !is_included(name)).cloned()))
            .map(|names| {
                format!("these groups were left out: {names}; name any that you need in groups")
            })
    }
}

fn listed(names: &[String]) -> Option<String> {
    let distinct = IndexSet::<_>::from_iter(names.iter().map(|name| text::name(name)));
    let more = if distinct.len() > MAX_NAMED { " and more" } else { "" };
    (!distinct.is_empty())
        .then(|| Vec::from_iter(distinct.into_iter().take(MAX_NAMED)).join(", ") + more)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(asked: &str) -> Option<(String, Vec<String>)> {
        let names = |text: &str| Vec::from_iter(text.split_whitespace().map(String::from));
        let groups =
            Groups::choose(&names(asked), &names("dev docs"), &names("dev absent")).ok()?;
        Some((Vec::from_iter(groups.chosen).join(" "), groups.left_out))
    }

    #[test]
    fn what_is_asked_for_adds_to_the_defaults_unless_main_is() {
        assert_eq!(choose(""), Some(("dev".into(), vec!["docs".into()])));
        assert_eq!(choose("docs"), Some(("dev docs".into(), vec![])));
        assert_eq!(choose("main docs"), Some(("docs".into(), vec!["dev".into()])));
        assert_eq!(choose("absent"), None);
    }

    #[test]
    fn as_many_groups_as_a_manifest_can_hold_are_chosen_in_time() {
        let names = Vec::from_iter((0..130_000).map(|number| format!("g{number:06}")));
        let began = std::time::Instant::now();

        let groups = Groups::choose(&[], &names, &names).unwrap();

        assert_eq!(groups.chosen.len(), names.len());
        assert!(began.elapsed().as_secs() < 20);
    }
}

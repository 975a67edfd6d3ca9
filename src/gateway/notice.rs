//! What the agent is told of an install, in words.

use indexmap::IndexSet;

use super::refusal::Refusal;
use crate::ecosystems::registry::Hide;
use crate::text;

/// Past this, findings give only their packages' names, so that a reply has room for the rest.
const MAX_DETAILED_CHARS: usize = 700;
const MAX_NAMED_CHARS: usize = 300;
const MAX_FINDING_CHARS: usize = 700;

/// One thing that a rule or a registry did to an install.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Finding {
    /// The package that it is about, safe to show.
    pub package: String,
    /// What happened, and by which rule.
    pub text: String,
    /// The way forward, if `text` does not give it.
    pub remedy: Option<&'static str>,
    /// Whether a package was kept out as unsafe or not permitted, which the operator is warned of.
    pub is_block: bool,
}

impl Finding {
    pub(super) fn new(package: &str, text: impl Into<String>) -> Self {
        Self {
            package: text::name(package),
            text: text::detail(&text::clip(&text.into(), MAX_FINDING_CHARS)),
            remedy: None,
            is_block: false,
        }
    }

    /// `what` is the version that is hidden, and `consequence` what came of that.
    pub(super) fn hidden(package: &str, what: &str, why: &Hide, consequence: &str) -> Self {
        let choose_another =
            "choose another package or version, or tell the user that it is not permitted";
        let (reason, remedy) = match why {
            Hide::Denied(entry) => (format!("by package_install.deny ({entry})"), choose_another),
            Hide::BundlesDenied(entry) => {
                (format!("by package_install.deny ({entry}), which it bundles"), choose_another)
            }
            Hide::TooYoung(age) => (
                format!("by min_release_age ({age})"),
                "use an older release, or wait until it is old enough",
            ),
            Hide::NoDate => (
                "by min_release_age, since the registry gives no date".into(),
                "the operator can set dates_from on the registry",
            ),
            Hide::NoHash => (
                "since the registry gives no usable hash".into(),
                "the operator can set require_hashes: false on the registry",
            ),
            Hide::NeedsBuild => (
                "by install_scripts: false, since there is no wheel for this sandbox".into(),
                "use a release that has a wheel, or ask the operator for build_from_source",
            ),
            Hide::BuildFailed(cause) => (
                format!("since its build failed ({cause})"),
                "use a release that has a wheel, or tell the user why the build failed",
            ),
            Hide::OtherHash(file) => (
                format!("since the registry's file does not have the hash that {file} gives"),
                "find out why the hashes differ before you change the lock file",
            ),
            Hide::NotLocked(file) => (
                format!("since {file} has hashes for all that may be installed, and lacks it"),
                "add it there with its hashes",
            ),
            Hide::Direct { name, from } => (
                format!("since it takes {name} from {from}"),
                "use a release or an extra whose dependencies are all in the registry",
            ),
            Hide::Unreadable => {
                ("since what it depends on cannot be read".into(), "use another release")
            }
        };
        let is_block =
            matches!(why, Hide::Denied(_) | Hide::BundlesDenied(_) | Hide::Direct { .. });
        Self {
            remedy: Some(remedy),
            is_block,
            ..Self::new(package, format!("{what} {reason}{consequence}"))
        }
    }

    pub(super) fn of(package: &str, refusal: &Refusal) -> Self {
        match refusal {
            Refusal::Hidden(None, why) => Self::hidden(package, "blocked", why, ""),
            Refusal::Hidden(Some(version), why) => {
                Self::hidden(package, &format!("{} hidden", text::name(version)), why, "")
            }
            Refusal::NothingLeft => Self::new(package, "hidden by the sandbox's package rules"),
            Refusal::OutOfScope(version) => {
                let which =
                    version.as_ref().map_or("it".into(), |version| format!("version {version}"));
                Self {
                    remedy: Some(
                        "remove it from the project's manifest or lock file, or ask the operator to permit it",
                    ),
                    is_block: true,
                    ..Self::new(
                        package,
                        format!(
                            "not served, since package_install.allow or the operator's rule does not permit {which} and no permitted package depends on it"
                        ),
                    )
                }
            }
            Refusal::NotFound => Self::new(package, "no such package exists in the registry"),
            Refusal::NotListed => Self::new(
                package,
                "the registry does not list a file that was asked for; a lock file may name a release that is gone",
            ),
            Refusal::Limit(text) | Refusal::Failure(text) => Self::new(package, text),
        }
    }
}

/// The notice for `findings`, the most important first, or `None` if there are none.
pub fn notice(findings: &[Finding]) -> Option<String> {
    let (mut told, mut remedies) = (Vec::new(), IndexSet::new());
    let mut rest = findings.iter().peekable();
    while let Some(finding) =
        rest.next_if(|_| told.iter().map(String::len).sum::<usize>() < MAX_DETAILED_CHARS)
    {
        told.push(format!("{}: {}", finding.package, finding.text));
    }
    let others: IndexSet<_> = rest.map(|finding| finding.package.as_str()).collect();
    if !others.is_empty() {
        let mut length = 0;
        let fits = |name: &&&str| {
            length += name.len() + 2;
            length <= MAX_NAMED_CHARS
        };
        let named: Vec<_> = others.iter().take_while(fits).copied().collect();
        let more = if named.len() < others.len() { ", ..." } else { "" };
        told.push(format!("{} more were affected: {}{more}", others.len(), named.join(", ")));
    }
    remedies.extend(findings.iter().filter_map(|finding| finding.remedy).take(64));
    let remedies = Vec::from_iter(remedies.into_iter().take(4)).join("; ");
    let way_forward =
        if remedies.is_empty() { remedies } else { format!(". To go on: {remedies}") };
    (!told.is_empty()).then(|| format!("registry gateway: {}{way_forward}", told.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_findings_make_a_short_notice_with_each_remedy_once() {
        let young = |number| {
            Finding::hidden(
                &format!("package-{number}"),
                "2.0 hidden",
                &Hide::TooYoung("7d".into()),
                "",
            )
        };
        let findings: Vec<_> = (0..500).map(young).collect();

        let told = notice(&findings).unwrap();

        assert!(told.starts_with(
            "registry gateway: package-0: 2.0 hidden by min_release_age (7d); package-1: "
        ));
        assert!(told.len() < 1300 && told.contains("more were affected: package-"), "{told}");
        assert_eq!(told.matches("wait until").count(), 1);
        assert_eq!(notice(&[]), None);
    }
}

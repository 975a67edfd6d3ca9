//! What the agent is told of an install, in words.

use indexmap::IndexSet;

use crate::ecosystems::registry::{Flagged, Hide};
use crate::gateway::refusal::Refusal;
use crate::notice::{Code, Notice};
use crate::text::{self, pattern};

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
    /// The rule that kept the package out, if one did.
    pub block: Option<Block>,
}

/// A rule that kept a package out, as the audit log has it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Block {
    /// The key that decided, `dependencies` for a release whose own cannot be vetted, or `registry` for a page that forbids its use.
    pub rule: &'static str,
    /// The release, unless it is the whole package.
    pub version: Option<String>,
    /// The ids of the worst advisories against it.
    pub advisories: Vec<String>,
    /// Whether it is unsafe or not permitted, which the operator is warned of. Others only wait for a date or a wheel.
    pub is_unsafe: bool,
}

impl Block {
    fn by(rule: &'static str, is_unsafe: bool) -> Self {
        Self { rule, version: None, advisories: Vec::new(), is_unsafe }
    }

    fn of(why: &Hide) -> Option<Self> {
        Some(match why {
            Hide::Denied(entry) | Hide::BundlesDenied(entry) => Self::by(entry.rule(), true),
            Hide::Advisory(flagged) | Hide::BundlesAdvisory(_, flagged) => Self {
                advisories: flagged.advisories.iter().map(|(id, _)| id.clone()).collect(),
                ..Self::by("advisories", true)
            },
            Hide::YoungProject(_) => Self::by("min_project_age", true),
            Hide::NoProjectDate => Self::by("min_project_age", false),
            Hide::TooYoung(_) | Hide::NoDate => Self::by("min_release_age", false),
            Hide::NoHash => Self::by("require_hashes", false),
            Hide::NeedsBuild => Self::by("install_scripts", false),
            Hide::Direct { .. } => Self::by("dependencies", true),
            Hide::Unreadable => Self::by("dependencies", false),
            Hide::BuildFailed(_) | Hide::OtherHash(_) => return None,
        })
    }
}

/// Such as `advisory MAL-1 (malware)`.
pub fn name_advisories(Flagged { advisories, others, .. }: &Flagged) -> String {
    let named =
        Vec::from_iter(advisories.iter().map(|(id, severity)| format!("{id} ({severity})")));
    let more = if *others > 0 { format!(" and {others} more") } else { String::new() };
    format!(
        "{} {}{more}",
        if named.len() > 1 { "advisories" } else { "advisory" },
        named.join(", ")
    )
}

/// The releases to take in place of a flagged one.
fn ways_round(why: &Hide) -> String {
    let Hide::Advisory(flagged) = why else { return String::new() };
    let clean = &flagged.clean;
    let young_fix = &flagged.young_fix;
    let nearest = match clean {
        [Some(before), Some(after)] => {
            format!("the nearest clean releases are {before} and {after}")
        }
        [Some(only), None] | [None, Some(only)] => format!("the nearest clean release is {only}"),
        [None, None] => "no clean release can be installed".into(),
    };
    let mended = young_fix
        .as_ref()
        .map(|(fix, age)| format!(", and min_release_age ({age}) hides {fix}, which mends it"));
    format!("{}, and {nearest}", mended.unwrap_or_default())
}

impl Finding {
    pub(crate) fn new(package: &str, text: impl Into<String>) -> Self {
        Self {
            package: text::name(package),
            text: text::detail(&text::clip(&text.into(), MAX_FINDING_CHARS)),
            remedy: None,
            block: None,
        }
    }

    /// The same for an install that succeeded, after which there is nothing that the agent must do.
    pub fn without_remedy(self) -> Self {
        Self { remedy: None, ..self }
    }

    /// That `version` is hidden. `consequence` is what came of that.
    pub(crate) fn release(package: &str, version: &str, why: &Hide, consequence: &str) -> Self {
        Self::release_alone(package, version, why, &format!("{consequence}{}", ways_round(why)))
    }

    /// [`Self::release`] for a release that was judged with no page at hand, so that nothing is known of the others.
    pub(crate) fn release_alone(
        package: &str,
        version: &str,
        why: &Hide,
        consequence: &str,
    ) -> Self {
        let version = if version.len() <= 256 && pattern!(r"^[\w.+!-]+$").is_match(version) {
            version.to_owned()
        } else {
            text::name(version)
        };
        let mut finding = Self::explained(package, &format!("{version} hidden"), why, consequence);
        finding.block.iter_mut().for_each(|block| block.version = Some(version.clone()));
        finding
    }

    /// That a package is neither among those that were approved nor needed by one.
    pub(crate) fn not_approved(package: &str, version: Option<&str>) -> Self {
        let which = version.map_or("it".into(), |version| format!("version {version}"));
        Self {
            remedy: Some("ask for it too, or remove it from the project's manifest or lock file"),
            block: Some(Block {
                version: version.map(String::from),
                ..Block::by("approver", true)
            }),
            ..Self::new(
                package,
                format!(
                    "not served, since package_install.approver has not approved {which} and no approved package depends on it"
                ),
            )
        }
    }

    /// `what` is the version that is hidden, and `consequence` what came of that.
    pub(crate) fn hidden(package: &str, what: &str, why: &Hide, consequence: &str) -> Self {
        Self::explained(package, what, why, &format!("{consequence}{}", ways_round(why)))
    }

    fn explained(package: &str, what: &str, why: &Hide, consequence: &str) -> Self {
        let choose_another =
            "choose another package or version, or tell the user that it is not permitted";
        let (reason, remedy) = match why {
            Hide::Denied(entry) => (format!("by {entry}"), choose_another),
            Hide::BundlesDenied(entry) => (format!("by {entry}, which it bundles"), choose_another),
            Hide::Advisory(flagged) => (
                format!("by {}", name_advisories(flagged)),
                match flagged.young_fix {
                    Some(_) => {
                        "ask the operator to list the release that mends it under min_release_age_exempt, or wait"
                    }
                    None => {
                        "use a clean release or another package, or tell the user that it is not permitted"
                    }
                },
            ),
            Hide::BundlesAdvisory(release, flagged) => (
                format!("by {} against {release}, which it bundles", name_advisories(flagged)),
                choose_another,
            ),
            Hide::YoungProject(age) => (
                format!("by min_project_age ({age}), since the project's first release is younger"),
                "check the name, since a new project may squat a mistaken one; the operator can list it under min_release_age_exempt",
            ),
            Hide::NoProjectDate => (
                "by min_project_age, since the registry gives no date".into(),
                "the operator can set dates_from on the registry",
            ),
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
                "if the lock file was made for another interpreter or platform, make it again for this one; if not, find out why the hashes differ",
            ),
            Hide::Direct { name, from } => (
                format!("since it takes {name} from {from}"),
                "use a release or an extra whose dependencies are all in the registry",
            ),
            Hide::Unreadable => {
                ("since what it depends on cannot be read".into(), "use another release")
            }
        };
        Self {
            remedy: Some(remedy),
            block: Block::of(why),
            ..Self::new(package, format!("{what} {reason}{consequence}"))
        }
    }

    pub(crate) fn of(package: &str, refusal: &Refusal) -> Self {
        match refusal {
            Refusal::Hidden(None, why) => Self::hidden(package, "blocked", why, ""),
            Refusal::Hidden(Some(version), why) => Self::release(package, version, why, ""),
            Refusal::NothingLeft => Self::new(package, "hidden by the sandbox's package rules"),
            Refusal::OutOfScope(version) => {
                let which =
                    version.as_ref().map_or("it".into(), |version| format!("version {version}"));
                Self {
                    remedy: Some(
                        "remove it from the project's manifest or lock file, or ask the operator to permit it",
                    ),
                    block: Some(Block { version: version.clone(), ..Block::by("allow", true) }),
                    ..Self::new(
                        package,
                        format!(
                            "not served, since package_install.allow or the operator's rule does not permit {which} and no permitted package depends on it"
                        ),
                    )
                }
            }
            Refusal::Unusable(reason) => Self {
                block: Some(Block::by("registry", true)),
                ..Self::new(package, format!("not served, since {reason}"))
            },
            Refusal::NotFound => Self::new(package, "no such package exists in the registry"),
            Refusal::NotListed => Self::new(
                package,
                "the registry does not list a file that was asked for; a lock file may name a release that is gone",
            ),
            Refusal::OnlyAsBuilt => Self::new(
                package,
                "its source archive is not served, since no package's build may run in this sandbox; use install_project or install_packages, which have it built in another",
            ),
            Refusal::Advisories(cause) => Self {
                remedy: Some("tell the operator, who must mend the source of advisories"),
                ..Self::new(
                    package,
                    format!(
                        "no release can be checked for advisories, so the install was stopped: {cause}"
                    ),
                )
            },
            Refusal::Limit(text) | Refusal::Failure(text) => Self::new(package, text),
        }
    }
}

/// The notice for `findings`, the most important first, or `None` if there are none.
pub fn notice(findings: &[Finding]) -> Option<Notice> {
    let mut told = Vec::new();
    let mut remedies = IndexSet::new();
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
        if remedies.is_empty() { remedies } else { format!(". What you can do: {remedies}") };
    (!told.is_empty()).then(|| Code::Gateway.saying(told.join("; ") + &way_forward))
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

        let told = notice(&findings).unwrap().to_string();

        assert!(told.starts_with(
            "registry gateway: package-0: 2.0 hidden by min_release_age (7d); package-1: "
        ));
        assert!(told.len() < 1300 && told.contains("more were affected: package-"), "{told}");
        assert_eq!(told.matches("wait until").count(), 1);
        assert_eq!(notice(&[]), None);
    }
}

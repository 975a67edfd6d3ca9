//! Which install scripts `allow_scripts` lets run, and which were skipped.

use super::notice::Finding;
use super::receipt::Receipt;
use super::vetting::Vetting;

impl Vetting {
    /// The folders of the packages that the install added, and whose scripts are now to be run.
    pub fn permitted_scripts(&self, receipt: &Receipt) -> Vec<String> {
        if self.rules.permits_scripts() {
            return Vec::new();
        }
        let ecosystem = self.rules.ecosystem;
        let permitted = receipt.with_scripts.iter().filter(|package| {
            let mut allowed = self.rules.policy.allow_scripts.iter();
            ecosystem.tooling().known_scripts().contains(&package.name.as_str())
                || allowed.any(|list| list.includes(ecosystem, &package.name, &package.version))
        });
        permitted
            .filter_map(|package| package.folder.clone())
            .filter(|folder| folder.starts_with('/') && !folder.contains('\0'))
            .collect()
    }

    /// Those of `findings` that an agent needs after an install that succeeded. It has what it asked for if a rule has only
    /// chosen among the releases of a dependency, and the operator's log has those.
    pub fn worth_telling(&self, findings: Vec<Finding>, receipt: &Receipt) -> Vec<Finding> {
        let installed = std::collections::HashSet::<_>::from_iter(
            receipt.installed.iter().map(|line| &line.name),
        );
        let is_routine = |finding: &Finding| {
            finding.block.is_some()
                && installed.contains(&finding.package)
                && !self.is_requested(&finding.package)
        };
        findings
            .into_iter()
            .filter(|finding| !is_routine(finding))
            .map(Finding::without_remedy)
            .collect()
    }

    /// What to say of the scripts that were not run.
    pub fn skipped_scripts(&self, receipt: &Receipt) -> Vec<Finding> {
        if self.rules.permits_scripts() {
            return Vec::new();
        }
        let remedy = match self.plan.is_command {
            true => {
                "if a package does not work without its script, use install_packages, which runs those that allow_scripts lists"
            }
            false => {
                "if a package does not work without its script, ask the operator to list it under allow_scripts"
            }
        };
        let packages = receipt.with_scripts.iter().map(|package| Finding {
            remedy: Some(remedy),
            ..Finding::new(
                &package.name,
                "its install script was skipped by install_scripts: false, which matters only if it does not work",
            )
        });
        // An installer that is given names does not run the project's own scripts anyway.
        let own = self.survey().own_scripts.iter().take(5).filter(|_| !self.plan.upgrades).map(
            |script| Finding {
                remedy: Some("run a script of the project's own as a command, if it is needed"),
                ..Finding::new(
                    "project",
                    format!(
                        "its own {} script was skipped by install_scripts: false",
                        crate::text::name(script)
                    ),
                )
            },
        );
        packages.chain(own).collect()
    }
}

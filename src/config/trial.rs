//! `report_only`: rules that are tried before they are enforced.

use serde::{Deserialize, Deserializer, Serialize};

use super::{AdvisoryPolicy, InstallPolicy, Severity};

/// A key of `package_install` that `report_only` can name.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct TrialRule(String);

const RULES: [&str; 5] = ["allow", "deny", "min_release_age", "min_project_age", "advisories"];

impl TryFrom<String> for TrialRule {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        RULES.contains(&written.as_str()).then_some(Self(written)).ok_or_else(|| {
            format!(
                "report_only takes {}, and malware is blocked whatever it says",
                RULES.join(", ")
            )
        })
    }
}

impl InstallPolicy {
    /// The keys under `report_only`.
    pub fn rules_on_trial(&self) -> impl Iterator<Item = &'static str> {
        RULES.into_iter().filter(|rule| self.report_only.iter().flatten().any(|one| one.0 == *rule))
    }

    /// Moves the rules under `report_only` to `on_trial`, where nothing that enforces a rule looks.
    fn set_trial_apart(mut self) -> Self {
        let mut trial =
            Self { min_release_age_exempt: self.min_release_age_exempt.clone(), ..Self::default() };
        for rule in Vec::from_iter(self.rules_on_trial()) {
            match rule {
                "allow" => trial.allow = self.allow.take(),
                "deny" => trial.deny = self.deny.take(),
                "min_release_age" => {
                    trial.min_release_age = self.min_release_age.take();
                }
                "min_project_age" => {
                    trial.min_project_age = self.min_project_age.take();
                }
                _ => {
                    trial.advisories = self.advisories.clone();
                    self.advisories = self.advisories.map(AdvisoryPolicy::only_malware);
                }
            }
        }
        let has_any = self.rules_on_trial().next().is_some();
        self.on_trial = has_any.then(|| Box::new(trial));
        self
    }
}

impl AdvisoryPolicy {
    /// The same, where nothing less than malware is blocked.
    pub fn only_malware(self) -> Self {
        Self { block: Severity::Malware, ..self }
    }
}

/// Reads the `package_install` of a policy.
pub(super) fn enforced<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<InstallPolicy>, D::Error> {
    Ok(Option::<InstallPolicy>::deserialize(input)?.map(InstallPolicy::set_trial_apart))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rule_on_trial_is_not_enforced_and_malware_still_is() {
        let block = json!({
            "deny": {"python": ["a"]}, "min_release_age": "7d", "advisories": {"block": "low"},
            "report_only": ["advisories", "deny", "advisories", "deny"],
        });

        let install = enforced(block).unwrap().unwrap();

        let trial = install.on_trial.as_ref().unwrap();
        assert!(install.deny.is_none() && trial.has_denials("python"));
        assert!(install.min_release_age.is_some() && trial.min_release_age.is_none());
        assert_eq!(install.advisories.as_ref().unwrap().block, Severity::Malware);
        assert_eq!(trial.advisories.as_ref().unwrap().block, Severity::Low);
        assert!(enforced(json!({"report_only": ["malware"]})).is_err());
    }
}

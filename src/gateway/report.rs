//! What the agent is told of an install: its receipt, and what was blocked.

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::Listed;
use crate::packages::Ecosystem;

const MAX_REMARKS: usize = 8;
const MAX_REMEMBERED: usize = 4096;

/// One line of a receipt.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Installed {
    /// The package's normalised name.
    pub name: String,
    /// Its version.
    pub version: String,
    /// The hash of the file that was served, as `algorithm:hex`.
    pub hash: String,
}

/// The versions of one package that rules hid, by the rule's wording.
#[derive(Debug, Default)]
pub(super) struct Hidden(BTreeMap<String, IndexSet<String>>);

impl Hidden {
    pub fn add(&mut self, version: &str, reason: String) {
        self.0.entry(reason).or_default().insert(version.to_owned());
    }

    /// Describes the versions of which no file is left.
    pub fn describe<'a>(mut self, served: impl Iterator<Item = &'a str>) -> Option<String> {
        let served: IndexSet<_> = served.collect();
        self.0
            .values_mut()
            .for_each(|versions| versions.retain(|version| !served.contains(version.as_str())));
        let clauses = self.0.iter().filter_map(|(reason, versions)| {
            let more = if versions.len() > 1 {
                format!(" and {} more", versions.len() - 1)
            } else {
                String::new()
            };
            Some(format!("{}{more} hidden {reason}", versions.last()?))
        });
        clauses.reduce(|a, b| format!("{a}, {b}"))
    }
}

#[derive(Default)]
pub(super) struct Report {
    refusals: IndexSet<String>,
    hidden: IndexMap<String, String>,
    served: IndexMap<(String, String), Arc<Listed>>,
}

impl Report {
    pub fn refused(&mut self, message: &str) {
        if self.refusals.len() < MAX_REMEMBERED {
            self.refusals.insert(message.to_owned());
        }
    }

    pub fn hid(&mut self, name: &str, description: String) {
        self.hidden.insert(name.to_owned(), description);
    }

    pub fn served(&mut self, name: &str, file: &Arc<Listed>) {
        self.served.insert((name.to_owned(), file.version.clone()), Arc::clone(file));
    }

    /// Hidden versions of a dependency matter only if the install failed, and the last read most.
    pub fn notice(&self, requested: &[String], has_failed: bool) -> Option<String> {
        let hidden =
            self.hidden.iter().rev().filter(|(name, _)| has_failed || requested.contains(name));
        let remarks = self
            .refusals
            .iter()
            .cloned()
            .chain(hidden.map(|(name, versions)| format!("{name}: {versions}")));
        remarks
            .take(MAX_REMARKS)
            .reduce(|a, b| format!("{a}; {b}"))
            .map(|remarks| format!("registry gateway: {remarks}"))
    }

    /// What was served, less what pip or uv says that it only looked at or built with.
    pub fn receipt(&self, ecosystem: Ecosystem, installer_output: &str) -> Vec<Installed> {
        let normalise = |text: &str| Ecosystem::Python.normalise(&text.replace("==", "-"));
        let summaries = installer_output.lines().filter_map(|line| {
            line.strip_prefix("Successfully installed ").or(line.strip_prefix(" + "))
        });
        let reported: IndexSet<_> =
            summaries.flat_map(str::split_whitespace).map(normalise).collect();
        let is_installed = |name: &str, version: &str| {
            ecosystem == Ecosystem::Node
                || reported.is_empty()
                || reported.contains(&normalise(&format!("{name}-{version}")))
        };
        let mut receipt: Vec<_> = (self.served.iter())
            .filter(|((name, version), _)| is_installed(name, version))
            .filter_map(|((name, version), file)| {
                Some(Installed {
                    name: name.clone(),
                    version: version.clone(),
                    hash: file.digest.as_ref()?.to_string(),
                })
            })
            .collect();
        receipt.sort();
        receipt
    }
}

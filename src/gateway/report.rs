//! What the agent is told of an install: its receipt, and what was blocked.

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use crate::ecosystems::registry::RegistryFile;

const MAX_REMARKS: usize = 8;
const MAX_REMEMBERED: usize = 4096;

/// One line of a receipt.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Installed {
    /// The package's normalised name.
    pub name: String,
    /// Its version.
    pub version: String,
    /// The hash of the file that was served, as `algorithm:hex`.
    pub hash: String,
}

/// The versions of one package that rules hid, by the rule's wording. Files come oldest first.
#[derive(Debug, Default)]
pub(super) struct Hidden {
    by_reason: BTreeMap<String, IndexSet<String>>,
    served: IndexSet<String>,
    newest: String,
}

/// The versions that were hidden, in words.
pub(super) struct HiddenSummary {
    pub all: String,
    /// The part about the newest release, if that is hidden.
    newest: Option<String>,
}

impl Hidden {
    pub fn hide(&mut self, version: &str, reason: String) {
        version.clone_into(&mut self.newest);
        self.by_reason.entry(reason).or_default().insert(version.to_owned());
    }

    pub fn keep(&mut self, version: &str) {
        version.clone_into(&mut self.newest);
        self.served.insert(version.to_owned());
    }

    /// Describes the versions of which no file is left.
    pub fn summary(self) -> Option<HiddenSummary> {
        let (mut clauses, mut newest) = (Vec::new(), None);
        for (reason, mut versions) in self.by_reason {
            versions.retain(|version| !self.served.contains(version));
            let Some(last) = versions.last() else { continue };
            let more = if versions.len() > 1 {
                format!(" and {} more", versions.len() - 1)
            } else {
                String::new()
            };
            clauses.push(format!("{last}{more} hidden {reason}"));
            if *last == self.newest {
                newest = clauses.last().cloned();
            }
        }
        (!clauses.is_empty()).then(|| HiddenSummary { all: clauses.join(", "), newest })
    }
}

#[derive(Default)]
pub(super) struct Report {
    refusals: IndexSet<String>,
    hidden: IndexMap<String, HiddenSummary>,
    served: IndexMap<(String, String), Arc<RegistryFile>>,
}

impl Report {
    pub fn refused(&mut self, message: &str) {
        if self.refusals.len() < MAX_REMEMBERED {
            self.refusals.insert(message.to_owned());
        }
    }

    pub fn hid(&mut self, name: &str, remark: HiddenSummary) {
        self.hidden.insert(name.to_owned(), remark);
    }

    pub fn served(&mut self, name: &str, file: &Arc<RegistryFile>) {
        self.served.insert((name.to_owned(), file.version.clone()), Arc::clone(file));
    }

    /// After a success, only a hidden newest release of what was asked for is worth telling.
    pub fn notice(&self, requested: &[String], has_failed: bool) -> Option<String> {
        // The page read last is the likeliest cause of a failure.
        let hidden = self.hidden.iter().rev().filter_map(|(name, remark)| {
            let newest = remark.newest.as_ref().filter(|_| requested.contains(name));
            Some(format!("{name}: {}", if has_failed { &remark.all } else { newest? }))
        });
        let remarks = self.refusals.iter().cloned().chain(hidden);
        remarks
            .take(MAX_REMARKS)
            .reduce(|a, b| format!("{a}; {b}"))
            .map(|remarks| format!("registry gateway: {remarks}"))
    }

    /// The releases that were served and for which `is_installed` holds.
    pub fn receipt(&self, is_installed: impl Fn(&str, &str) -> bool) -> Vec<Installed> {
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

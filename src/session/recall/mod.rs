//! Recalls a release that a sandbox has, and that has since been revoked, denied or flagged as malware.
//!
//! This finds such releases from the sandbox's record. Until `cleaning.rs` has taken them out, its proxy is closed.

mod cleaning;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use indexmap::IndexSet;
use tokio_util::sync::CancellationToken;

use super::records::LOOK_INTERVAL;
use super::{Session, Sessions};
use crate::audit::AuditContext;
use crate::config::{InstallPolicy, PackageList};
use crate::ecosystems::registry::Denial;
use crate::ecosystems::{self, Ecosystem};
use crate::egress::Hold;
use crate::error::Result;
use crate::exec::Limit;
use crate::state::{Package, REVOCATIONS_INTERVAL};
use crate::sync::lock;
use crate::text;

/// This long after a release is revoked, no worker starts a call or a request by what it knew before.
pub const RECALL_DELAY: Duration = LOOK_INTERVAL.saturating_add(REVOCATIONS_INTERVAL);
/// How long a call waits for the source of advisories, and how long that is then left alone if it fails.
const ADVISORY_SECONDS: f64 = 10.0;
const ADVISORY_PAUSE: Duration = Duration::from_secs(60);

/// A release that must go.
#[derive(Clone)]
struct Recalled {
    ecosystem: &'static dyn Ecosystem,
    package: Package,
    /// `revoked`, `deny` or `advisories`.
    rule: &'static str,
    reason: String,
}

/// What one worker knows of one sandbox's recalled releases.
#[derive(Default)]
pub(super) struct Recall {
    found: Vec<Recalled>,
    /// The `deny` of its latest request.
    asked: Option<PackageList>,
    /// When the look that found them began.
    looked_at: Option<Instant>,
    /// A digest of all that it went by.
    terms: Option<u64>,
}

impl Recall {
    fn is_fresh(&self) -> bool {
        self.looked_at.is_some_and(|then| then.elapsed() < LOOK_INTERVAL)
    }
}

impl Sessions {
    /// Brings `recall` up to date.
    async fn look_for_recalls(&self, id: &str, recall: &mut Recall) {
        if recall.is_fresh() {
            return;
        }
        let began = Instant::now();
        let known = self.activity.all().get(id).and_then(|entry| {
            entry
                .record_seen
                .is_some_and(|then| then.elapsed() < LOOK_INTERVAL)
                .then_some(entry.packages)
        });
        let packages = match known {
            Some(digest) => digest,
            None => self.records().read(id).await.and_then(|record| record.digest_of_packages()),
        };
        if packages.is_none() {
            (recall.found, recall.looked_at, recall.terms) = (Vec::new(), Some(began), None);
            return;
        }
        // A request's policy may lack rules that its own operation does not need.
        let own = self.own_profile().policy.and_then(|policy| policy.package_install);
        let own = own.unwrap_or_default();
        let revoked = self.gateway.revocations.now().await;
        let edition = self.edition_of_advisories().await;
        let mut hasher = DefaultHasher::new();
        let denied = [own.deny.as_ref(), recall.asked.as_ref()];
        (packages, revoked.generation, edition).hash(&mut hasher);
        denied
            .iter()
            .flatten()
            .flat_map(|list| list.all())
            .for_each(|entry| entry.written.hash(&mut hasher));
        let terms = Some(hasher.finish());
        if recall.terms != terms {
            let packages = self.records().read(id).await.unwrap_or_default().packages;
            let mut found = by_lists(&packages, &revoked.list, denied);
            let flagged = match edition {
                Some(_) => Box::pin(self.flagged_as_malware(&packages, &own)).await,
                None => None,
            };
            let terms = terms.filter(|_| edition.is_none() || flagged.is_some());
            // With no answer, what was known to be malware still is.
            let is_flagged =
                |one: &&Recalled| one.rule == "advisories" && packages.contains(&one.package);
            found.extend(
                flagged
                    .unwrap_or_else(|| recall.found.iter().filter(is_flagged).cloned().collect()),
            );
            (recall.found, recall.terms) = (found, terms);
        }
        recall.looked_at = Some(began);
    }

    /// `None` if there is no source, or it is being left alone.
    async fn edition_of_advisories(&self) -> Option<u64> {
        let failed_at = *lock(&self.advisories_failed_at);
        if failed_at.is_some_and(|then| then.elapsed() < ADVISORY_PAUSE) {
            return None;
        }
        let limit = Limit::new(ADVISORY_SECONDS, CancellationToken::new());
        let edition = limit.run(self.gateway.edition_of_advisories()).await;
        edition.inspect_err(|_| self.leave_advisories_alone("its folder does not answer")).ok()?
    }

    /// A source that fails stops installs. It does not stop calls, or an outage there would stop every sandbox.
    fn leave_advisories_alone(&self, cause: &str) {
        *lock(&self.advisories_failed_at) = Some(Instant::now());
        tracing::warn!(target: "ak.sandbox.installs", "Installed packages cannot be checked for malware, which is tried again in a minute: {}", text::detail(cause));
    }

    /// `None` if the source could not say.
    async fn flagged_as_malware(
        &self,
        packages: &[Package],
        own: &InstallPolicy,
    ) -> Option<Vec<Recalled>> {
        let advisories = Some(own.advisories.clone().unwrap_or_default().only_malware());
        let rules = InstallPolicy { advisories, ..InstallPolicy::default() };
        let review = async {
            let mut found = Vec::new();
            for ecosystem in
                ecosystems::ALL.iter().filter_map(|known| self.gateway.serves(known.name()))
            {
                let packages =
                    Vec::from_iter(packages.iter().filter(|one| one.ecosystem == ecosystem.name()));
                let releases = packages.iter().map(|one| (one.name.clone(), one.version.clone()));
                let verdicts =
                    self.gateway.review(ecosystem, releases.collect(), rules.clone()).await?;
                found.extend(packages.into_iter().zip(verdicts).filter_map(
                    |(package, verdict)| {
                        let rule = verdict.rule.filter(|rule| *rule == "advisories")?;
                        Some(Recalled {
                            ecosystem,
                            package: package.clone(),
                            rule,
                            reason: verdict.hidden?,
                        })
                    },
                ));
            }
            Ok(found)
        };
        let limit = Limit::new(ADVISORY_SECONDS, CancellationToken::new());
        let found = limit.bound("reading the advisories", review).await;
        found.inspect_err(|error| self.leave_advisories_alone(&error.to_string())).ok()
    }
}

fn by_lists(
    packages: &[Package],
    revoked: &PackageList,
    denied: [Option<&PackageList>; 2],
) -> Vec<Recalled> {
    let judge = |package: &Package| {
        let ecosystem = ecosystems::named(&package.ecosystem)?;
        let entry = |list: &PackageList| {
            Some(list.denies(ecosystem, &package.name, Some(&package.version))?.written.clone())
        };
        let by_deny = || denied.into_iter().flatten().find_map(entry).map(Denial::Deny);
        let denial = entry(revoked).map(Denial::Revoked).or_else(by_deny)?;
        Some(Recalled {
            ecosystem,
            package: package.clone(),
            rule: denial.rule(),
            reason: denial.to_string(),
        })
    };
    packages.iter().filter_map(judge).collect()
}

/// Each release once, with why it must go.
fn described(found: &[Recalled]) -> IndexSet<String> {
    let describe = |one: &Recalled| {
        let spec = one.ecosystem.pin(&one.package.name, &one.package.version);
        format!("{}, by {}", text::detail(&spec), text::detail(&one.reason))
    };
    found.iter().map(describe).collect()
}

impl Session {
    fn has_recalls(&self) -> bool {
        !self.shared.settings.package_registries.is_empty()
    }

    /// Whether it is known, without waiting, to have nothing that is recalled.
    pub(super) fn is_known_clean(&self) -> bool {
        let is_clean = |recall: &Recall| recall.is_fresh() && recall.found.is_empty();
        !self.has_recalls()
            || self.shared.activity.with(self.id(), |entry| {
                entry.recall.try_lock().is_ok_and(|recall| is_clean(&recall))
            })
    }

    /// Takes out what is recalled. If that cannot be done, the sandbox is removed, and the error says that it has gone.
    pub(super) async fn recall(
        &self,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<()> {
        if self.is_known_clean() {
            return Ok(());
        }
        let recall = self.shared.activity.with(self.id(), |entry| Arc::clone(&entry.recall));
        let mut recall =
            crate::providers::cancellable(cancel, async { Ok(recall.lock().await) }).await?;
        if !recall.found.is_empty() {
            // Another worker may have cleaned it since, and started what must not be ended.
            (recall.looked_at, recall.terms) = (None, None);
        }
        recall.asked =
            self.policy().package_install.as_ref().and_then(|install| install.deny.clone());
        self.shared.look_for_recalls(self.id(), &mut recall).await;
        if !recall.found.is_empty() {
            Box::pin(self.clean(&recall.found, audit_context, cancel)).await?;
            (recall.found, recall.looked_at, recall.terms) = Default::default();
        }
        Ok(())
    }

    /// What closes its proxy while it has anything that is recalled.
    pub(super) fn quarantine(&self) -> Option<Arc<dyn Hold>> {
        let shared = Arc::downgrade(&self.shared);
        let quarantine = || Quarantine { shared, id: self.id().into() };
        self.has_recalls().then(|| Arc::new(quarantine()) as _)
    }
}

struct Quarantine {
    /// Weak, since that holds the proxy which holds this.
    shared: Weak<Sessions>,
    id: String,
}

#[async_trait]
impl Hold for Quarantine {
    async fn is_held(&self) -> bool {
        let Some(shared) = self.shared.upgrade() else { return true };
        let recall = shared.activity.all().get(&self.id).map(|entry| Arc::clone(&entry.recall));
        let Some(recall) = recall else { return true };
        let mut recall = recall.lock().await;
        shared.look_for_recalls(&self.id, &mut recall).await;
        !recall.found.is_empty()
    }
}

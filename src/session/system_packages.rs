//! Programs and libraries for the whole sandbox: naming those that a call lacked, and fetching a project's runtime.

use std::sync::Arc;

use super::install::InstallJob;
use super::{Caller, Outcome, Session};
use crate::ecosystems::plan::{Plan, Step, Target};
use crate::ecosystems::project::Runtime;
use crate::ecosystems::system::SystemPackages;
use crate::ecosystems::{self, Ecosystem};
use crate::error::{Error, Result};
use crate::exec::Limit;
use crate::notice::{Code, Notice};
use crate::policy::{Decision, Operation};
use crate::text;

/// How much of the end of each stream, and of the start of a command, is searched.
const SEARCHED_BYTES: usize = 16 * 1024;

pub(super) fn end_of(text: &str) -> &str {
    let start = text.ceil_char_boundary(text.len().saturating_sub(SEARCHED_BYTES));
    text.get(start..).unwrap_or_default()
}

/// The call that installs `specs`, as a model would write it.
fn call_for(ecosystem: &dyn Ecosystem, specs: &[String]) -> String {
    format!("install_packages({specs:?}, ecosystem={:?})", ecosystem.name())
}

impl Session {
    /// The ecosystem of programs and libraries, if the agent may install from one.
    pub(super) fn system_packages(
        &self,
    ) -> Option<(&'static dyn Ecosystem, &'static dyn SystemPackages)> {
        let permitted = &self.policy().package_install.as_ref()?.ecosystems;
        let found = self.shared.settings.system_ecosystem();
        found.filter(|(ecosystem, _)| permitted.iter().any(|name| name == ecosystem.name()))
    }

    pub(super) fn has_system_packages(&self) -> bool {
        self.system_packages().is_some()
    }

    /// Names the call that installs what `outcome` shows to be missing, as far as `allow` and `deny` permit that.
    pub(super) fn what_is_missing(&self, command: &str, outcome: &Outcome) -> Option<Notice> {
        let (ecosystem, system) = self.system_packages()?;
        let rules = self.policy().package_install.as_ref()?;
        let output = [end_of(&outcome.stdout), end_of(&outcome.stderr)].join("\n");
        let command = command.get(..command.floor_char_boundary(SEARCHED_BYTES))?;
        let mut wanted = system.wanted_by(command, &output);
        wanted.retain(|name| {
            rules.allow.iter().all(|allow| allow.allows(ecosystem, name))
                && rules.deny.iter().all(|deny| deny.denies(ecosystem, name, None).is_none())
        });
        (!wanted.is_empty()).then(|| {
            Code::MissingTool.saying(format!(
                "this sandbox gets programs and libraries with no root and no apt: call {}",
                call_for(ecosystem, &wanted)
            ))
        })
    }

    /// Gives `job` the runtime that its project asks for, if the agent could have asked for that. Says what came of it.
    pub(super) async fn fetch_runtime(
        &self,
        job: &mut InstallJob,
        runtime: &Runtime,
        caller: &Caller,
        limit: &Limit,
    ) -> Result<Option<Notice>> {
        let Some((ecosystem, system)) = self.system_packages() else { return Ok(None) };
        let told = |what: String| {
            let place = &runtime.place;
            Ok(Some(Code::Project.saying(format!("{place} asks for {}, {what}", runtime.asked))))
        };
        let Some(version) = &runtime.version else {
            return told("and no such version can be used in a sandbox".into());
        };
        let Some((spec, folder)) = system.runtime(job.ecosystem.name(), version) else {
            return Ok(None);
        };
        let specs = vec![spec.clone()];
        let operation = Operation::InstallPackages {
            ecosystem: ecosystem.name().into(),
            specs: Ok(specs.clone()),
        };
        let rule = self.shared.own_profile().rules.get(ecosystem.name()).cloned();
        let refusal = match (self.decide(&operation, caller), &rule) {
            (Decision::Refuse(reason), _) => Some(reason.to_string()),
            (_, Some(rule)) => {
                let asked = async { Ok(rule.check(specs.clone()).await.err()) };
                limit.bound("the operator's package rule", asked).await?
            }
            (Decision::AskRule(name), None) => Some(format!("rule '{name}' has not accepted it")),
            (Decision::Permit, None) => None,
        };
        if let Some(refusal) = refusal {
            return told(format!("and {spec} is not permitted: {}", text::detail(&refusal)));
        } else if self.policy().package_install.iter().any(|rules| rules.approver.is_some()) {
            let call = call_for(ecosystem, &specs);
            return told(format!(
                "which needs approval: call {call}, and install the project again"
            ));
        }
        let plan = Plan {
            is_self_contained: true,
            steps: vec![Step::new(&specs)],
            specs,
            target: Target::Folder,
            folder: folder.clone(),
            ..Plan::default()
        };
        let caller = Caller { audit_context: caller.audit_context.apart(), ..Caller::default() };
        let own = InstallJob { plan: Arc::new(plan), ..self.job(ecosystem, rule, &caller)? };
        match self.carry_out_unasked(&own, "for_project", limit).await {
            Ok(Outcome { exit_code: 0, .. }) => {
                job.runtime = Some(folder);
                let has_interpreter =
                    self.shared.settings.stateful && job.ecosystem.name() == ecosystems::DEFAULT;
                let more = if has_interpreter { ", with which run_code starts afresh" } else { "" };
                told(format!("so its install uses {spec} from {}{more}", ecosystem.name()))
            }
            Err(error @ (Error::Timeout(_) | Error::Cancelled | Error::Gone(_))) => Err(error),
            failed => {
                let cause =
                    failed.map_or_else(|error| error.to_string(), |outcome| outcome.cause());
                told(format!("and {spec} could not be installed: {}", text::detail(&cause)))
            }
        }
    }
}

impl Outcome {
    /// Why an install has failed, in its notices or else in its installer's last words.
    pub(super) fn cause(&self) -> String {
        let last = || self.stderr.trim_end().lines().last().unwrap_or_default().into();
        self.notices.text().unwrap_or_else(last)
    }
}

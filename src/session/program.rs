//! An agent's own code and commands: their figures, and an installer that is run by hand.

use serde::Serialize;

use super::{Outcome, Session};
use crate::config::Egress;
use crate::ecosystems::{self, tooling::ByHand};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::python::Report;
use crate::exec::{Limit, Output};
use crate::notice::{Code, Notice};
use crate::providers::Task;

/// Of all the figures in one result.
const MAX_FIGURE_BYTES: usize = 8 * 1024 * 1024;
const FIGURE_SECONDS: f64 = 5.0;

/// The host's `SandboxFile`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Figure {
    path: String,
    content: bytes::Bytes,
    mime_type: &'static str,
}

impl Session {
    /// Runs `task`, whose code or command is `source`.
    pub(super) async fn run_program(
        &self,
        source: &str,
        task: Task,
        limit: &Limit,
    ) -> Result<Outcome> {
        let is_code = matches!(task, Task::Code { .. });
        let installers = self.stranded_installers(source);
        let variables = installers.iter().flat_map(|installer| installer.without_retries);
        let variables =
            Vec::from_iter(variables.map(|(name, value)| ((*name).into(), (*value).into())));
        let sandbox = if variables.is_empty() {
            self.sandbox.clone()
        } else {
            self.sandbox.with_env(variables)?
        };
        let mut outcome = Self { sandbox, ..self.clone() }.execute(task, limit).await?;
        let has_failed = |installer: &ByHand| {
            [&outcome.stdout, &outcome.stderr].iter().any(|said| installer.failure.is_match(said))
        };
        if installers.iter().any(has_failed) {
            outcome.notices.prepend([Code::InstallerInCommand.saying(match self.policy().package_install {
                Some(_) => "an installer cannot reach a registry from inside this sandbox; use install_packages",
                None => "an installer cannot reach a registry from inside this sandbox, and its profile permits no installs",
            })]);
        } else if outcome.exit_code != 0 && self.went_round_the_proxy(&outcome) {
            outcome.notices.prepend(self.why_not_connected());
        }
        if is_code && let Some(report) = Report::take(&mut outcome.stderr) {
            outcome.notices.prepend(report.notices());
            self.fetch_figures(report.files, &mut outcome, limit).await?;
        }
        Ok(outcome)
    }

    /// Whether a program failed as one does that ignores the proxy variables.
    fn went_round_the_proxy(&self, outcome: &Outcome) -> bool {
        let failure = crate::text::pattern!(
            r"Temporary failure in name resolution|Network is unreachable|bad address|EAI_AGAIN|ENETUNREACH"
        );
        self.shared.backend.uses_proxy(&self.shared.settings, self.policy())
            && failure.is_match(&outcome.stderr)
    }

    /// What to say of a program that could not connect. Under an allowlist, every call is told that there is no proxy.
    fn why_not_connected(&self) -> Option<Notice> {
        match &self.no_way_out {
            Some(notice) => (self.policy().network_egress == Egress::Allow).then(|| notice.clone()),
            None => Some(Code::Egress.saying(
                "a program tried to connect directly, but this sandbox's only way out is the HTTP proxy in $https_proxy; \
                 use a client that takes it, such as curl, requests or httpx, or pass trust_env=True to aiohttp",
            )),
        }
    }

    /// The installers that `source` seems to run, if this sandbox has no way to a registry.
    fn stranded_installers(&self, source: &str) -> Vec<ByHand> {
        let settings = &self.shared.settings;
        let policy = self.policy();
        let is_held = self.shared.backend.has_proxy && settings.can_limit_egress();
        let is_served = |name: &str| {
            policy.serves_commands()
                && policy
                    .package_install
                    .iter()
                    .any(|install| install.ecosystems.iter().any(|own| own == name))
        };
        let is_stranded = |name: &str| match policy.network_egress {
            _ if is_served(name) => false,
            Egress::Allow => false,
            Egress::Deny => is_held,
            Egress::Allowlist => {
                is_held && policy.needs_proxy(settings) && settings.has_gateway(name)
            }
        };
        let stranded = ecosystems::ALL.iter().filter(|ecosystem| is_stranded(ecosystem.name()));
        stranded
            .map(|ecosystem| ecosystem.tooling().by_hand())
            .filter(|installer| installer.command.is_match(source))
            .collect()
    }

    /// The code has succeeded, so a figure that cannot be fetched is only a notice.
    async fn fetch_figures(
        &self,
        paths: Vec<String>,
        outcome: &mut Outcome,
        limit: &Limit,
    ) -> Result<()> {
        let limit = Limit::new(FIGURE_SECONDS, limit.cancellation().clone());
        let mut room = MAX_FIGURE_BYTES;
        for path in &paths {
            let max_bytes = room.min(self.shared.settings.max_file_bytes);
            let mut output = Output::whole(max_bytes, ErrorCode::TooLarge.error(String::new()));
            match self
                .run(Task::Read { path: self.locate(path)?, max_bytes }, &mut output, &limit)
                .await
            {
                Ok(_) => {
                    let content = bytes::Bytes::from(output.into_file());
                    room -= content.len();
                    outcome.output_files.push(Figure {
                        path: path.clone(),
                        content,
                        mime_type: "image/png",
                    });
                }
                Err(Error::Cancelled) => return Err(Error::Cancelled),
                Err(_) => {}
            }
        }
        let missing = paths.len() - outcome.output_files.len();
        outcome.notices.prepend((missing > 0).then(|| {
            Code::FiguresOmitted.saying(format!("{missing} of the figures could not be returned with the result, most likely for their size; look for them in the workspace"))
        }));
        outcome.files = (!paths.is_empty()).then_some(paths);
        Ok(())
    }
}

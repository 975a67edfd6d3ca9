//! An agent's own code and commands: their figures, and connections that fail.

use serde::Serialize;

use super::system_packages::end_of;
use super::{Outcome, Session};
use crate::config::Egress;
use crate::ecosystems;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::python::{self, Report};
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
    /// Runs the agent's code or command.
    pub(super) async fn run_program(&self, task: Task, limit: &Limit) -> Result<Outcome> {
        let is_code = matches!(task, Task::Code { .. });
        let source = match &task {
            Task::Command(source) | Task::Code { source, .. } => {
                self.has_system_packages().then(|| source.clone())
            }
            _ => None,
        };
        let mut outcome = self.for_agent()?.execute_shown(task, limit).await?;
        outcome.notices.prepend(source.and_then(|source| self.what_is_missing(&source, &outcome)));
        outcome.notices.prepend(self.why_not_connected(&outcome));
        outcome.notices.prepend(self.why_not_installed(&outcome));
        if is_code && let Some(report) = Report::take(&mut outcome.stderr) {
            outcome.notices.prepend(report.notices());
            self.fetch_figures(report.files, &mut outcome, limit).await?;
        }
        if is_code && outcome.exit_code != 0 {
            outcome.notices.prepend(python::about_magic(&outcome.stderr));
        }
        Ok(outcome)
    }

    /// This session, with the variables that the agent's own programs get.
    pub(super) fn for_agent(&self) -> Result<Self> {
        let sandbox = match self.stranded_installers() {
            variables if variables.is_empty() => self.sandbox.clone(),
            variables => self.sandbox.with_env(variables)?,
        };
        Ok(Self { sandbox, ..self.clone() })
    }

    /// What to say of a program that failed to connect by itself, which no proxy has seen.
    pub(super) fn why_not_connected(&self, outcome: &Outcome) -> Option<Notice> {
        let failure = crate::text::pattern!(
            r"Temporary failure in name resolution|Could not resolve host|Network is unreachable|bad address|EAI_AGAIN|ENETUNREACH"
        );
        let egress = self.policy().network_egress;
        let has_proxy = self.shared.backend.uses_proxy(&self.shared.settings, self.policy());
        if egress == Egress::Deny && self.is_held() {
            // A pipe hides the exit code, and moves what was said.
            let has_tried =
                [&outcome.stdout, &outcome.stderr].iter().any(|said| failure.is_match(said));
            return has_tried.then(|| self.no_network());
        } else if !has_proxy || outcome.exit_code == 0 || !failure.is_match(&outcome.stderr) {
            return None;
        }
        match &self.no_way_out {
            // Under an allowlist, every call is told that there is no proxy.
            Some(notice) => (egress == Egress::Allow).then(|| notice.clone()),
            None => Some(Code::Egress.saying(
                "a program tried to connect directly, but this sandbox's only way out is the HTTP proxy in $https_proxy; \
                 use a client that takes it, such as curl, requests or httpx, or pass trust_env=True to aiohttp",
            )),
        }
    }

    /// The way forward for an installer that the agent started.
    fn why_not_installed(&self, outcome: &Outcome) -> Option<Notice> {
        let ecosystems = ecosystems::ALL.iter().filter(|_| self.policy().serves_commands());
        let mut hints = ecosystems.flat_map(|ecosystem| {
            [&outcome.stdout, &outcome.stderr]
                .map(|said| ecosystem.tooling().command_hint(end_of(said)))
        });
        Some(Code::MissingTool.saying(hints.find_map(|hint| hint)?))
    }

    /// Says that there is no network, and how things do get into the sandbox.
    fn no_network(&self) -> Notice {
        let installs = self.policy().package_install.iter().flat_map(|install| &install.ecosystems);
        let served = installs.filter(|name| self.shared.settings.has_gateway(name));
        let packages = match crate::text::list(served.map(String::as_str)) {
            names if names.is_empty() => String::new(),
            names => format!("; install_packages can still bring {names} packages"),
        };
        Code::Egress.saying(format!(
            "this sandbox has no network, so no host can be reached{packages}; ask the user for any other file that you need"
        ))
    }

    /// Whether the provider holds the sandbox to its egress policy.
    fn is_held(&self) -> bool {
        self.shared.backend.has_proxy && self.shared.settings.can_limit_egress()
    }

    /// The variables with which the installers that have no way to a registry fail at once.
    fn stranded_installers(&self) -> Vec<(String, String)> {
        let settings = &self.shared.settings;
        let policy = self.policy();
        let is_held = self.is_held();
        let is_stranded = |name: &str| match policy.network_egress {
            _ if policy.serves_commands() => false,
            Egress::Allow => false,
            Egress::Deny => is_held,
            Egress::Allowlist => is_held && settings.has_gateway(name),
        };
        let stranded = ecosystems::ALL.iter().filter(|ecosystem| is_stranded(ecosystem.name()));
        let variables = stranded.flat_map(|ecosystem| ecosystem.tooling().without_retries());
        variables.map(|(name, value)| ((*name).into(), (*value).into())).collect()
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
                        mime_type: match path.rsplit('.').next() {
                            Some("html") => "text/html",
                            Some("svg") => "image/svg+xml",
                            Some("jpeg") => "image/jpeg",
                            _ => "image/png",
                        },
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

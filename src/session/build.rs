//! Builds a source archive in a sandbox of its own: the same image, with no network, workspace or credentials.

use std::sync::Arc;

use async_trait::async_trait;
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::TaskTracker;
use tracing::{Instrument, Span};

use super::install::InstallJob;
use super::{Outcome, Session};
use crate::ecosystems::plan::{Plan, Step};
use crate::ecosystems::recipe::{Phase, Progress, Recipe};
use crate::ecosystems::registry::Platform;
use crate::ecosystems::system::RUNTIME;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{KILLED, Limit, Output, Stream};
use crate::gateway::{BuildFailure, Builder, Built, Destination, Order};
use crate::notice::Code;
use crate::providers::container::WORKSPACE;
use crate::providers::{Access, Provider, Task, blocking};
use crate::state::Package;
use crate::text;

/// A build, a build of one of its tools, and a build of one of that one's.
const MAX_DEPTH: usize = 3;
const MAX_TOOLS: usize = 256;
const PART_BYTES: usize = 4 * 1024 * 1024;
const MAX_ANSWER_BYTES: usize = 1024 * 1024;

/// The builds of one install.
#[derive(Clone)]
pub(super) struct SandboxBuilder {
    /// The sandbox that the install is for.
    session: Session,
    provider: Arc<dyn Provider>,
    recipe: &'static dyn Recipe,
    /// The ecosystem from which the agent may install what a build lacks.
    system: Option<&'static str>,
    job: InstallJob,
    limit: Limit,
    builds: TaskTracker,
    /// The install's, since a build runs as a task of its own.
    span: Span,
}

impl SandboxBuilder {
    /// `None` unless the policy has builds in the job's ecosystem.
    pub fn new(session: &Session, job: &InstallJob, limit: &Limit) -> Result<Option<Self>> {
        let has_builds =
            session.policy().package_install.as_ref().is_some_and(|install| install.has_builds());
        let Some(recipe) = job.ecosystem.recipe().filter(|_| has_builds) else { return Ok(None) };
        let provider = session.shared.for_builds.clone().ok_or_else(|| {
            ErrorCode::Unenforceable.error("build_from_source cannot be enforced, since this worker's provider has no sealed sandbox to build in").with_hint("use bubblewrap, docker or kubernetes")
        })?;
        Ok(Some(Self {
            session: session.clone(),
            provider,
            recipe,
            system: session.system_packages().map(|(ecosystem, _)| ecosystem.name()),
            job: job.clone(),
            limit: limit.child(),
            builds: TaskTracker::new(),
            span: Span::current(),
        }))
    }

    /// Stops the builds that are left, and waits until their sandboxes are gone.
    pub async fn finish(&self) {
        self.limit.cancellation().cancel();
        self.builds.close();
        self.builds.wait().await;
    }

    fn access(&self) -> Arc<Access> {
        self.session.throwaway_access(true)
    }

    /// By the record of the agent's sandbox, since what is built for it is kept for others.
    async fn system_packages(&self) -> &[Package] {
        let shared = &self.session.shared;
        let read = async || {
            let Some((ecosystem, _)) = shared.settings.system_ecosystem() else {
                return Vec::new();
            };
            let mut all =
                shared.records().read(self.session.id()).await.unwrap_or_default().packages;
            all.retain(|package| package.ecosystem == ecosystem.name());
            all.sort_by(|one, other| (&one.folder, &one.name).cmp(&(&other.folder, &other.name)));
            all
        };
        self.job.system_packages.get_or_init(read).await
    }

    /// What tells `image`, with the system packages that a build is given, from any other.
    async fn with_system_packages(&self, image: String) -> String {
        let packages = self.system_packages().await.iter();
        let facts = packages.map(|one| format!("\n{} {} {}", one.folder, one.hash, one.requested));
        [image].into_iter().chain(facts).collect()
    }

    /// Gives the build's sandbox the libraries, the compilers and the `runtime` that the agent's has.
    async fn install_system_packages(&self, runtime: Option<&String>) -> Result<(), BuildFailure> {
        let session = &self.session;
        let Some((ecosystem, _)) = session.shared.settings.system_ecosystem() else {
            return Ok(());
        };
        let is_needed =
            |package: &&Package| package.folder.is_empty() || Some(&package.folder) == runtime;
        let packages = Vec::from_iter(self.system_packages().await.iter().filter(is_needed));
        let rules = session.policy().package_install.clone().unwrap_or_default();
        let (session, jobs) =
            session.exact_jobs(ecosystem, &packages, rules, &self.job.audit_context)?;
        for job in jobs {
            let job = InstallJob { requester: self.job.requester.clone(), ..job };
            let outcome = session.carry_out(&job, &self.limit).await?;
            if outcome.exit_code != 0 {
                let cause = format!(
                    "the sandbox's {} packages could not be installed where it is built: {}",
                    ecosystem.name(),
                    outcome.cause()
                );
                return Err(BuildFailure::Failed(cause, text::clip(&outcome.stderr, 4096).into()));
            }
        }
        Ok(())
    }

    async fn run(mut self, order: Order) -> Result<Built, BuildFailure> {
        // Before the session is the build's own.
        self.system_packages().await;
        self.job.runtime = order.target.get(RUNTIME).cloned();
        let access = self.access();
        let shared = Arc::clone(&self.session.shared);
        let cancel = self.limit.cancellation().clone();
        let audit_context = self.job.audit_context.clone();
        let provider = Arc::clone(&self.provider);
        self.job.requester = format!("{} build_of={}", self.job.requester, text::name(&order.name));
        self.job.building.push(order.name.clone());
        let build = |session| async move { Self { session, ..self }.build_here(order).await };
        shared.in_throwaway(provider.as_ref(), access, &audit_context, &cancel, build).await?
    }

    async fn build_here(&self, order: Order) -> Result<Built, BuildFailure> {
        let Order { name, version, filename, archive, target, destination } = order;
        // Before any of the package's code has run, so that it can be believed.
        let image = self.provider.image(self.session.id(), &self.session.access).await?;
        let image = self.with_system_packages(image).await;
        self.install_system_packages(self.job.runtime.as_ref()).await?;
        let platform = self.session.read_survey(&self.job, &self.limit).await?.platform;
        if self.recipe.target(&platform) != target {
            return Err(failed(
                "the profile's image has changed since this sandbox was made; start a new sandbox session",
            ));
        }
        self.upload(archive).await?;
        let unpacked = self.drive(&Phase::Unpack { filename: &filename }).await?;
        let (declared, backend) = self.recipe.prepare(&unpacked.manifest).map_err(failed)?;
        let mut tools = self.install_tools(&declared, &platform, "tools-0").await?;
        let mut more = self.drive(&Phase::Ask { backend: &backend }).await?.requires;
        more.retain(|tool| !declared.contains(tool));
        tools.extend(self.install_tools(&more, &platform, "tools-1").await?);
        let built = self.drive(&Phase::Build { backend: &backend, part_bytes: PART_BYTES }).await?;
        if !self.recipe.is_release(&built.filename, &name, &version) {
            return Err(failed(format!(
                "it builds into {}, which is another package or version",
                text::name(&built.filename)
            )));
        }
        let file = self.download(built.parts, destination).await?;
        tools.sort_unstable();
        tools.dedup();
        Ok(Built { file, image, tools })
    }

    /// Installs what the package says that its build needs, as dependencies of it. Returns all that came in.
    async fn install_tools(
        &self,
        lines: &[String],
        platform: &Platform,
        folder: &str,
    ) -> Result<Vec<String>, BuildFailure> {
        let ecosystem = self.job.ecosystem;
        let mut specs = Vec::new();
        for tool in lines.iter().filter_map(|line| ecosystem.protocol().dependency(line, platform))
        {
            let spec = Some(self.recipe.spec(&tool))
                .filter(|spec| tool.direct.is_none() && ecosystem.parse_spec(spec).is_ok());
            specs.push(spec.ok_or_else(|| {
                failed(format!(
                    "it needs {} to build, and not as a release in the registry",
                    text::name(&tool.name)
                ))
            })?);
        }
        if specs.is_empty() {
            return Ok(Vec::new());
        } else if specs.len() > MAX_TOOLS {
            return Err(failed(format!("it needs over {MAX_TOOLS} packages to build")));
        }
        let plan = Plan { steps: vec![Step::new(specs.clone())], specs, ..Plan::default() };
        let installer =
            self.recipe.installer(&self.job.installer, &format!("{WORKSPACE}/{folder}"));
        let job = InstallJob { installer, plan: Arc::new(plan), ..self.job.clone() };
        match self.session.carry_out(&job, &self.limit).await? {
            Outcome { exit_code: 0, installed, .. } => {
                Ok(installed.into_iter().flatten().map(|line| line.name).collect())
            }
            Outcome { notices, stderr, .. } => {
                // The gateway will quote this in a notice of its own, which has the heading.
                let why =
                    notices.message_of(Code::Gateway).map(String::from).or_else(|| notices.text());
                let why = why.map(|why| format!(": {why}"));
                let cause = format!(
                    "what it needs to build could not be installed{}",
                    why.unwrap_or_default()
                );
                Err(BuildFailure::Failed(cause, text::clip(&stderr, 4096).into()))
            }
        }
    }

    async fn drive(&self, phase: &Phase<'_>) -> Result<Progress, BuildFailure> {
        let task = Task::Helper {
            program: self.recipe.driver_program(),
            input: serde_json::json!({"runtime": self.job.runtime, "request": phase})
                .to_string()
                .into(),
            loopback: None,
        };
        let unreadable = "its build backend gave an answer that cannot be read";
        let mut output =
            Output::whole(MAX_ANSWER_BYTES, ErrorCode::BackendFailed.error(unreadable));
        let code = self.session.run(task, &mut output, &self.limit).await?.code;
        let end = output.text(Stream::Stderr);
        match code {
            0 => serde_json::from_slice(&output.into_file()).map_err(|_| failed(unreadable)),
            KILLED => Err(BuildFailure::Failed(
                "it was killed, most likely for passing policy.memory_mb".into(),
                end,
            )),
            _ => Err(BuildFailure::Failed(self.recipe.cause(&end, self.system), end)),
        }
    }

    async fn upload(&self, archive: std::fs::File) -> Result<()> {
        let mut archive = tokio::fs::File::from_std(archive);
        for number in 0.. {
            let mut part = Vec::new();
            if (&mut archive)
                .take(PART_BYTES as u64)
                .read_to_end(&mut part)
                .await
                .map_err(on_the_worker)?
                == 0
            {
                break;
            }
            let path = self.session.locate(&format!("in/{number}"))?;
            self.session.execute(Task::Write { path, content: part.into() }, &self.limit).await?;
        }
        Ok(())
    }

    /// Downloads the result to the first place that has room.
    async fn download(&self, parts: usize, destination: Destination) -> Result<NamedTempFile> {
        let mut fault = std::io::ErrorKind::StorageFull.into();
        for attempt in 0.. {
            let make = Arc::clone(&destination);
            let Some(made) = blocking(move || make(attempt)).await? else { break };
            fault = match made.and_then(|file| Ok((file.as_file().try_clone()?, file))) {
                Ok((writer, file)) => match self.download_to(parts, writer).await? {
                    Ok(()) => return Ok(file),
                    Err(error) => error,
                },
                Err(error) => error,
            };
        }
        Err(on_the_worker(fault))
    }

    /// The inner error is the worker's disk's.
    async fn download_to(
        &self,
        parts: usize,
        destination: std::fs::File,
    ) -> Result<std::io::Result<()>> {
        let mut destination = tokio::fs::File::from_std(destination);
        let mut size = 0;
        let most = self.session.shared.settings.max_package_bytes;
        let too_large = ErrorCode::TooLarge
            .error(format!("what it builds into is over the limit of {most} bytes"))
            .with_hint("the operator can raise max_package_bytes");
        if parts.saturating_sub(1) as u64 > most / PART_BYTES as u64 {
            return Err(too_large);
        }
        for number in 0..parts {
            let path = self.session.locate(&format!("out/{number}"))?;
            let mut output = Output::whole(PART_BYTES, too_large.clone());
            self.session
                .run(Task::Read { path, max_bytes: PART_BYTES }, &mut output, &self.limit)
                .await?;
            let part = output.into_file();
            size += part.len() as u64;
            if size > most {
                return Err(too_large);
            }
            if let Err(error) = destination.write_all(&part).await {
                return Ok(Err(error));
            }
        }
        Ok(destination.flush().await)
    }
}

#[async_trait]
impl Builder for SandboxBuilder {
    fn refusal(&self, name: &str) -> Option<&'static str> {
        if self.job.building.iter().any(|building| building == name) {
            Some("it is needed for its own build")
        } else {
            (self.job.building.len() >= MAX_DEPTH)
                .then_some("builds that need other builds go at most 3 deep")
        }
    }

    async fn image(&self) -> Result<String> {
        let image = self.provider.image(self.session.id(), &self.access()).await?;
        Ok(self.with_system_packages(image).await)
    }

    /// It runs as a task of its own, so that its sandbox is removed even if the installer hangs up.
    async fn build(&self, order: Order) -> Result<Built, BuildFailure> {
        let builder = Self { limit: self.limit.child(), ..self.clone() };
        let _stop = builder.limit.cancellation().clone().drop_guard();
        self.builds
            .spawn(builder.run(order).instrument(self.span.clone()))
            .await
            .unwrap_or(Err(BuildFailure::Interrupted))
    }
}

fn failed(cause: impl Into<String>) -> BuildFailure {
    BuildFailure::Failed(cause.into(), String::new())
}

fn on_the_worker(error: std::io::Error) -> Error {
    ErrorCode::BackendFailed.error(format!("the worker's disk failed ({error})"))
}

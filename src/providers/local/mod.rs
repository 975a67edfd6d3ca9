//! `local_subprocess`: a directory for each sandbox and a process for each call. It isolates nothing.

mod child;
mod environment;
mod files;
mod kill;
mod watchdog;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use self::child::LocalProcess;
use self::environment::Environment;
use self::files::Transfer;
use self::kill::Selection;
use self::watchdog::Watchdog;
use super::{
    Access, Attached, Backend, Found, Lease, Provider, Sandbox, Search, Task, blocking, idle,
    unknown_language,
};
use crate::config::Settings;
use crate::ecosystems::Installer;
use crate::error::{ErrorCode, Result};
use crate::exec::{Limit, MAX_ARGUMENT_BYTES, Process, Program};
use crate::policy::Capabilities;
use crate::policy::paths::WorkspacePath;
use crate::text;

/// Only directories named like this are ever deleted.
const DIRECTORY_PREFIX: &str = "ak-sandbox-";

/// The `local_subprocess` backend.
pub static BACKEND: Backend = Backend {
    name: "local_subprocess",
    default_settings: || Settings {
        package_installers: Installer::default(),
        ..Settings::default()
    },
    declares: |_| Capabilities {
        languages: vec!["python".into(), "bash".into()],
        ..Capabilities::basic("none")
    },
    can_limit_resources: || true,
    has_own_env: false,
    has_builds: false,
    has_jobs: true,
    has_proxy: false,
    gaps: |_, _| Vec::new(),
    claims: environment::claims,
    build: |parts| {
        parts.settings.refuse_system_ecosystem()?;
        Ok(Arc::new(LocalProvider::new(parts.config()?, Arc::clone(&parts.settings))))
    },
};

/// The `local_subprocess` block, and what the application tells the provider about itself.
#[derive(Debug, Clone, Deserialize)]
pub struct Config {
    /// Where sandboxes' directories are made. `None` is the system's temporary directory.
    pub workdir: Option<PathBuf>,
    /// The application's Python interpreter.
    pub interpreter: String,
    /// The file that gives git an identity if it has no other.
    #[serde(default)]
    pub git_config: Option<String>,
    /// What tells this profile's directories from other deployments'.
    #[serde(default)]
    pub identity_labels: BTreeMap<String, String>,
    /// The profile's `idle_timeout`.
    #[serde(default)]
    pub idle_timeout: i64,
}

/// The local provider.
pub struct LocalProvider {
    config: Config,
    settings: Arc<Settings>,
    watchdog: Arc<Watchdog>,
}

impl LocalProvider {
    /// A provider whose sandboxes get their own environments if `settings` declares an installer.
    pub fn new(config: Config, settings: Arc<Settings>) -> Self {
        Self { config, settings, watchdog: Arc::default() }
    }

    fn workdir(&self) -> PathBuf {
        self.config
            .workdir
            .clone()
            .filter(|base| !base.as_os_str().is_empty())
            .unwrap_or_else(std::env::temp_dir)
    }

    /// How the names of this profile's directories start.
    fn prefix(&self) -> String {
        idle::prefix(DIRECTORY_PREFIX, &self.config.identity_labels)
    }

    fn sandbox(&self, directory: &Path, access: &Access) -> Arc<dyn Sandbox> {
        let Config { identity_labels, idle_timeout, .. } = &self.config;
        idle::set_lease(directory, &Lease::new(identity_labels, *idle_timeout, &access.policy));
        Arc::new(LocalSandbox {
            watchdog: Arc::clone(&self.watchdog),
            id: directory.to_string_lossy().into_owned(),
            environment: Environment::new(directory, &self.config, Arc::clone(&self.settings)),
        })
    }
}

#[async_trait]
impl Provider for LocalProvider {
    async fn create(&self, access: &Access, _: &CancellationToken) -> Result<Arc<dyn Sandbox>> {
        let base = self.workdir();
        let make = async {
            let name = format!("{}{}", self.prefix(), uuid::Uuid::new_v4().simple());
            let directory = std::path::absolute(base.join(name))?;
            tokio::fs::create_dir_all(&base).await?;
            tokio::fs::DirBuilder::new().mode(0o700).create(&directory).await?;
            Ok(self.sandbox(&directory, access))
        };
        make.await.map_err(|error: std::io::Error| {
            ErrorCode::NotStarted.error(crate::descriptors::shortage(&error).unwrap_or_else(|| {
                format!("could not make a sandbox directory in {}: {error}; check local_subprocess.workdir", base.display())
            }))
        })
    }

    async fn attach(&self, id: &str, access: &Access, _: &CancellationToken) -> Result<Attached> {
        use std::io::ErrorKind::{NotADirectory, NotFound};
        let shown = text::name(id);
        match tokio::fs::metadata(id).await {
            Ok(metadata) if metadata.is_dir() => Ok(self.sandbox(Path::new(id), access).into()),
            Err(error) if !matches!(error.kind(), NotFound | NotADirectory) => {
                Err(ErrorCode::NotStarted
                    .error(format!("could not open sandbox working directory '{shown}': {error}")))
            }
            _ => Err(ErrorCode::Gone
                .error(format!("sandbox working directory '{shown}' no longer exists"))),
        }
    }

    async fn find(&self, search: &Search<'_>) -> Result<Vec<Found>> {
        let mut found =
            idle::list(self.workdir(), DIRECTORY_PREFIX, &self.config.identity_labels, search)
                .await?;
        found.retain(|sandbox| (search.is_wanted)(&sandbox.id, sandbox.stray.as_ref()));
        Ok(found)
    }

    async fn destroy(&self, id: &str) -> Result<()> {
        let directory = PathBuf::from(id);
        let name = directory.file_name().and_then(|name| name.to_str());
        if !name.is_some_and(|name| name.starts_with(DIRECTORY_PREFIX)) {
            return Ok(());
        }
        kill::kill(Selection::sandbox(id)).await;
        blocking(move || files::remove_tree(&directory)).await?.map_err(|error| {
            ErrorCode::NotRemoved.error(format!("could not remove '{}': {error}", text::name(id)))
        })
    }
}

struct LocalSandbox {
    id: String,
    environment: Environment,
    watchdog: Arc<Watchdog>,
}

impl Sandbox for LocalSandbox {
    fn id(&self) -> &str {
        &self.id
    }

    fn class_name(&self) -> &'static str {
        "LocalSubprocessSandbox"
    }

    fn locate(&self, path: &str) -> Result<WorkspacePath> {
        WorkspacePath::new(path, &self.id)
    }

    fn process(self: Arc<Self>, task: Task, _: &Limit) -> Result<Box<dyn Process>> {
        let source_in = |language: &str, source: &str| {
            let interpreter = match language {
                "python" => self.environment.agents_python(),
                "bash" => "bash".into(),
                _ => return Err(unknown_language(self.as_ref(), language)),
            };
            let runtime = [interpreter, "-c".into()];
            let program = Program::for_code(&runtime, language, source, MAX_ARGUMENT_BYTES)?;
            Ok(Program { is_agents: true, ..program })
        };
        let program = match task {
            Task::Code { language, source } => source_in(&language, &source)?,
            Task::Command(command) => source_in("bash", &command)?.unbuffered(&Default::default()),
            Task::Install(program) => self.environment.installer(program),
            Task::Helper { program, input, loopback } => Program {
                stdin: input,
                loopback,
                ..Program::new([&self.environment.python(), "-I", "-S", "-c", &program.source()])
            },
            Task::Job { source, is_agents } => {
                let python = [&self.environment.python(), "-I", "-S", "-c"].map(String::from);
                Program { is_agents, ..Program::for_source(&python, "python", &source, 0)? }
            }
            Task::Write { path, content } => return Ok(Transfer::write(&self.id, path, content)),
            Task::Read { path, max_bytes } => return Ok(Transfer::read(&self.id, path, max_bytes)),
        };
        Ok(Box::new(LocalProcess::new(
            self.environment.clone(),
            program,
            Arc::clone(&self.watchdog),
        )))
    }
}

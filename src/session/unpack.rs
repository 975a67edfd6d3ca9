//! Completes the packages that an installer was given skeletons of, and has them compiled for the next sandbox.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::install::InstallJob;
use super::{Outcome, Session, Sessions};
use crate::audit::AuditContext;
use crate::ecosystems::Digest;
use crate::ecosystems::tooling::{SCRATCH, UnpackRequest, Unpacking};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Limit, Loopback, Program};
use crate::gateway::{Compilation, Install};
use crate::providers::{Provider, Task, blocking};
use crate::text;

/// So that the agent's first import has the processor.
const COMPILE_DELAY: Duration = Duration::from_secs(3);
const COMPILE_SECONDS: f64 = 600.0;
/// How long a file that could not be compiled is not tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(3600);
const MAX_REMEMBERED: usize = 4096;

/// The files that are waiting to be compiled, one at a time, or that have failed to be.
#[derive(Default)]
pub(super) struct Compiler {
    taken: Mutex<HashMap<Digest, Instant>>,
    turn: tokio::sync::Mutex<()>,
}

impl Compiler {
    /// Whether `digest` is now the caller's to compile.
    fn take(&self, digest: &Digest) -> bool {
        let mut taken = self.taken.lock().unwrap_or_else(PoisonError::into_inner);
        taken.retain(|_, since| since.elapsed() < RETRY_PAUSE);
        let is_free = taken.len() < MAX_REMEMBERED && !taken.contains_key(digest);
        taken.extend(is_free.then(|| (digest.clone(), Instant::now())));
        is_free
    }

    fn release(&self, digest: &Digest) {
        self.taken.lock().unwrap_or_else(PoisonError::into_inner).remove(digest);
    }
}

impl Sessions {
    pub(super) fn has_store(&self) -> bool {
        self.for_builds.is_some()
            && self.settings.package_store
            && self.settings.package_cache_bytes > 0
    }
}

impl Session {
    /// Goes beside one run of the installer, and completes what that has installed by the time that it has `ended`.
    pub(super) async fn unpack(
        &self,
        job: &InstallJob,
        install: &Arc<Install>,
        ended: CancellationToken,
        limit: &Limit,
    ) -> Result<Outcome> {
        let (Some(unpacking), Some(provider)) =
            (install.unpacking(&ended).await, &self.shared.for_builds)
        else {
            return Ok(Outcome::default());
        };
        let image = limit
            .run(self.interpreter(self.shared.provider.as_ref()))
            .await
            .ok()
            .and_then(Result::ok);
        let delivery = Arc::new(install.delivery(image.clone(), ended));
        let request = UnpackRequest::Unpack {
            installer: &job.installer,
            environment: install.vetting.survey().environment(),
            key_prefix: delivery.key_prefix(),
            must_compile: job.is_prewarm,
        };
        let env = vec![("TMPDIR".into(), install.vetting.survey().temporary(SCRATCH))];
        let outcome =
            self.run_unpacking(unpacking, &request, Arc::clone(&delivery) as _, env, limit).await?;
        let Some(image) = image else { return Ok(outcome) };
        for digest in
            delivery.uncompiled().into_iter().filter(|digest| self.shared.compiler.take(digest))
        {
            let task = Compile {
                session: self.clone(),
                provider: Arc::clone(provider),
                unpacking,
                audit_context: job.audit_context.apart(),
            };
            self.shared.background.spawn(task.run(digest, image.clone()));
        }
        Ok(outcome)
    }

    /// What identifies the interpreter that this sandbox was made with. The sandbox has no say in it.
    async fn interpreter(&self, provider: &dyn Provider) -> Result<String> {
        let image = provider.image(self.id(), &self.access).await?;
        let settings = &self.shared.settings;
        Ok(format!("{:?}", (image, settings.isolated_python(), settings.env.get("PATH"))))
    }

    async fn run_unpacking(
        &self,
        unpacking: &dyn Unpacking,
        request: &UnpackRequest<'_>,
        files: Arc<dyn Loopback>,
        env: Vec<(String, String)>,
        limit: &Limit,
    ) -> Result<Outcome> {
        let argv = self
            .shared
            .settings
            .isolated_python()
            .into_iter()
            .chain([unpacking.program().source()]);
        let stdin = serde_json::to_vec(request).unwrap_or_default().into();
        let program =
            Program { stdin, env, loopback: Some(files), needs_runner: true, ..Program::new(argv) };
        self.execute(Task::Install(program), limit).await
    }
}

/// Each file is compiled in a sandbox of its own, so that not even a fault in the compiler lets one change another.
struct Compile {
    session: Session,
    provider: Arc<dyn Provider>,
    unpacking: &'static dyn Unpacking,
    audit_context: AuditContext,
}

impl Compile {
    async fn run(self, digest: Digest, image: String) {
        let shared = Arc::clone(&self.session.shared);
        let wait = async {
            tokio::time::sleep(COMPILE_DELAY).await;
            shared.compiler.turn.lock().await
        };
        let Some(_turn) = shared.background.stop.run_until_cancelled(wait).await else { return };
        let sessions = Arc::clone(&shared);
        let wanted = digest.clone();
        let compiled = match blocking(move || sessions.gateway.compilation(wanted, &image)).await {
            Ok(Some(compilation)) => self.compile(Arc::new(compilation)).await,
            other => other.map(drop),
        };
        match compiled {
            Ok(()) | Err(Error::Cancelled) => shared.compiler.release(&digest),
            Err(error) => tracing::warn!(
                target: "ak.sandbox.installs",
                "Sandbox package {digest} could not be compiled for the store, so sandboxes compile it as they import it: {}",
                text::detail(&error.to_string()),
            ),
        }
    }

    async fn compile(&self, compilation: Arc<Compilation>) -> Result<()> {
        let shared = &self.session.shared;
        let provider = self.provider.as_ref();
        let compile = |session: Session| async move {
            let image = session.interpreter(provider).await?;
            let limit = Limit::new(COMPILE_SECONDS, shared.background.stop.clone());
            let request = UnpackRequest::Compile { compile: &compilation.key };
            let ran = session
                .run_unpacking(
                    self.unpacking,
                    &request,
                    Arc::clone(&compilation) as _,
                    Vec::new(),
                    &limit,
                )
                .await?;
            if ran.exit_code != 0 {
                return Err(ErrorCode::BackendFailed
                    .error(format!("exit code {} {}", ran.exit_code, ran.stderr)));
            }
            blocking(move || compilation.keep(&image))
                .await?
                .map_err(|error| ErrorCode::BackendFailed.error(error.to_string()))
        };
        // No package's code runs, so a cluster that cannot deny egress will do.
        let access = self.session.throwaway_access(false);
        shared
            .in_throwaway(provider, access, &self.audit_context, &shared.background.stop, compile)
            .await?
    }
}

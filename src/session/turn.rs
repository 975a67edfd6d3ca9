//! A sandbox's turn to install, which makes an install all or nothing.
//!
//! A program in the sandbox, `install_turn.py`, holds the turn, so workers need share nothing and one that dies gives it
//! up. The survey before the install writes a journal there, which that program then undoes or closes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::{FutureExt, OptionFuture};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::holder::{self, DONE, Holder, Question};
use super::survey::not_prepared;
use super::{Outcome, Session};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::Limit;
use crate::notice::{Code, Notice};
use crate::providers::Task;
use crate::state::SandboxRecord;

/// How long the sandbox has to undo an install or to keep it, also past the call's limit.
const ENDING: Duration = Duration::from_secs(20);
/// How long past the call's limit the turn may be held: for the kill of the installer, the report and the ending.
const HOLDING_GRACE: Duration = Duration::from_secs(40);
const RELEASE: Duration = Duration::from_secs(2);

/// What came of undoing an install.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Undone {
    /// No journal was open.
    NoJournal,
    /// The install had changed nothing.
    Unchanged,
    Wholly,
    /// The installer had written over files of which there was no copy, or the agent has since worked among its files.
    Partly,
}

impl Undone {
    fn from_byte(byte: u8) -> Option<Self> {
        match byte {
            b'n' => Some(Self::NoJournal),
            b's' => Some(Self::Unchanged),
            b'u' => Some(Self::Wholly),
            b'p' => Some(Self::Partly),
            _ => None,
        }
    }

    /// What the agent is told of `install`, if anything.
    pub fn notice(self, install: &str) -> Option<Notice> {
        let message = match self {
            Self::NoJournal | Self::Unchanged => return None,
            Self::Wholly => {
                format!("{install} was undone, so the packages are as they were before it")
            }
            Self::Partly => format!(
                "{install} was undone, but not all that it had changed could be put back; install the project again, or the packages that no longer load"
            ),
        };
        Some(Code::Undone.saying(message))
    }
}

/// The turn. If it is dropped, the next call on the sandbox undoes the install.
pub(super) struct Turn {
    session: Session,
    pub holder: Arc<Holder>,
    questions: mpsc::Sender<Question>,
    program: JoinHandle<Result<Outcome>>,
    stop: DropGuard,
    is_left_open: AtomicBool,
}

impl Turn {
    /// Waits for the turn, and undoes any install that the last holder left unfinished.
    ///
    /// The holder keeps its runner, so another is started meanwhile if the install is likely to run its installer.
    pub async fn take(session: &Session, runs_installer: bool, limit: &Limit) -> Result<Self> {
        let turn = Self::start(session, true, limit);
        let runner = OptionFuture::from(runs_installer.then(|| session.sandbox.warm_up()));
        let ready = async { Ok(tokio::join!(turn.recover(), runner).0) };
        match limit.bound("the wait for this sandbox's turn to install", ready).await {
            Ok(true) => {
                turn.update(|record| record.before_install = Some(record.packages.clone())).await;
                Ok(turn)
            }
            Ok(false) => {
                let Outcome { exit_code, stderr, .. } = turn.release().await?;
                Err(not_prepared(exit_code, &stderr))
            }
            Err(error) => {
                turn.kill().await;
                Err(error)
            }
        }
    }

    fn start(session: &Session, waits: bool, limit: &Limit) -> Self {
        let (holder, questions) = Holder::new();
        let (stop, ended) = (CancellationToken::new(), holder.ended.clone());
        let seconds =
            limit.remaining().map_or(f64::INFINITY, |left| (left + HOLDING_GRACE).as_secs_f64());
        let (own_limit, sandbox) = (Limit::new(seconds, stop.clone()), session.clone());
        let task = Task::Helper {
            program: holder::PROGRAM,
            input: serde_json::json!({"waits": waits}).to_string().into(),
            loopback: Some(Arc::clone(&holder) as _),
        };
        let run = async move {
            let _ended = ended.drop_guard();
            sandbox.execute(task, &own_limit).await
        };
        // Its first step takes the sandbox's runner, which a caller can then count on.
        let mut run = Box::pin(run);
        let program = match (&mut run).now_or_never() {
            Some(ended) => tokio::spawn(std::future::ready(ended)),
            None => tokio::spawn(run),
        };
        Self {
            session: session.clone(),
            holder,
            questions,
            program,
            stop: stop.drop_guard(),
            is_left_open: AtomicBool::new(false),
        }
    }

    /// Says whether the turn is held, with no earlier install left unfinished.
    async fn recover(&self) -> bool {
        let Some(undone) = self.holder.ask("recover").await.and_then(Undone::from_byte) else {
            return false;
        };
        self.update(move |record| record.end_install(undone != Undone::NoJournal)).await;
        self.leave_notice(undone.notice("an earlier install that did not finish")).await;
        true
    }

    /// Has the sandbox's next result tell `notice`.
    pub async fn leave_notice(&self, notice: Option<Notice>) {
        if notice.is_some() {
            self.update(move |record| record.add_notices(notice.clone())).await;
            self.session.shared.activity.with(self.session.id(), |entry| entry.has_notices = true);
        }
    }

    /// Puts back what the install has changed. `None` if the sandbox did not say that it has.
    pub async fn undo(&self) -> Option<Undone> {
        let undone = self.end_with("undo").await.and_then(Undone::from_byte);
        self.is_left_open.store(undone.is_none(), Ordering::Relaxed);
        let undone = undone?;
        if undone != Undone::NoJournal {
            self.update(|record| record.packages = record.packages_before_install()).await;
        }
        Some(undone)
    }

    /// Whether an undo did not end, so that what is in the sandbox must not be kept.
    pub fn is_left_open(&self) -> bool {
        self.is_left_open.load(Ordering::Relaxed)
    }

    /// Keeps what is in the sandbox now, and gives the turn up. It fails if the next call may undo that.
    pub async fn keep(self) -> Result<()> {
        if self.end_with("keep").await != Some(DONE) {
            self.abandon().await;
            return Err(ErrorCode::UnreadableSandbox
                .error("the sandbox did not confirm the end of the install, so it may be undone")
                .with_hint("install again"));
        }
        self.update(|record| record.end_install(false)).await;
        drop(self.release().await);
        Ok(())
    }

    /// Gives the turn up, and leaves the install for the next call to undo.
    pub async fn abandon(self) {
        let session = self.session.clone();
        self.kill().await;
        session.shared.activity.with(session.id(), |entry| entry.record_seen = None);
    }

    async fn end_with(&self, line: &str) -> Option<u8> {
        tokio::time::timeout(ENDING, self.holder.ask(line)).await.ok()?
    }

    async fn update(&self, change: impl Fn(&mut SandboxRecord) + Send + Sync + 'static) {
        self.session.shared.records().update(self.session.id(), change).await;
    }

    /// Gives what the holder left.
    async fn release(self) -> Result<Outcome> {
        let Self { questions, mut program, stop, .. } = self;
        drop(questions);
        let ended = match tokio::time::timeout(RELEASE, &mut program).await {
            Ok(ended) => ended,
            Err(_) => {
                drop(stop);
                program.await
            }
        };
        ended.map_err(|_| Error::Cancelled)?
    }

    async fn kill(self) {
        drop(self.stop);
        drop(self.program.await);
    }
}

impl Session {
    /// Undoes an install whose worker died. One that is still under way is left to it.
    pub(super) async fn recover_install(&self, cancel: &CancellationToken) {
        let limit = Limit::new(ENDING.as_secs_f64(), cancel.clone());
        let turn = Turn::start(self, false, &limit);
        match limit.run(turn.recover()).await {
            Ok(_) => drop(turn.release().await),
            Err(_) => turn.kill().await,
        }
    }
}

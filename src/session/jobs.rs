//! Starts jobs and looks at them. All that is known of a job is in its sandbox, so any worker can answer for it.

use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Caller, Outcome, Session};
use crate::admission::{JobId, Watch};
use crate::audit;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Limit, MAX_ARGUMENT_BYTES, Output};
use crate::guest::{GuestProgram, literal};
use crate::notice::{Code, Notice, Notices};
use crate::providers::Task;
use crate::reply::{Excerpt, Page};
use crate::state::SandboxRecord;
use crate::text;

/// `job_supervisor.py` has the same code.
const TOO_MANY: i32 = 69;
const NOT_FOUND: i32 = 127;
const KILLED: i32 = 137;
/// What a look may take beside its wait. A cancel takes up to half of it.
const LOOK_SECONDS: f64 = 8.0;
const MAX_HEADER_BYTES: usize = 256;

/// How a job is doing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    /// Its command has not ended.
    Running,
    /// Its command has.
    Exited,
    /// It was ended at `job_timeout`.
    TimedOut,
    /// It was ended on request.
    Cancelled,
    /// Nothing says how it ended, since its sandbox has stopped or gone.
    #[default]
    Lost,
}

/// What one look at a job has found.
#[derive(Debug, Clone, Default, Serialize)]
pub struct JobReport {
    /// How it is doing.
    pub state: JobState,
    /// Its command's, once that has exited.
    pub exit_code: Option<i32>,
    /// The part of its output that was asked for.
    pub page: Page,
    /// What the agent should know.
    #[serde(rename = "notice")]
    pub notices: Notices,
}

impl JobReport {
    /// Of a job of which nothing is left.
    pub fn lost() -> Self {
        let notice = "the job is no longer running, since its sandbox or its processes were stopped; start it again if it is needed";
        Self { notices: Code::ProcessesLost.saying(notice).into(), ..Self::default() }
    }
}

/// What `job_watch.py` has printed.
struct Answer<'a> {
    state: JobState,
    code: i32,
    excerpt: Excerpt<'a>,
    /// Whether no earlier look has found that the job has ended.
    is_first_word: bool,
    is_any_running: bool,
}

impl<'a> Answer<'a> {
    fn read(printed: &'a [u8]) -> Option<Self> {
        let (header, rest) = printed.split_at(memchr::memchr(b'\n', printed)?);
        let words = Vec::from_iter(std::str::from_utf8(header).ok()?.split(' '));
        let [state, code, start, total, is_first_word, is_any_running] = words[..] else {
            return None;
        };
        let state = serde_json::from_value(json!(state)).ok()?;
        let excerpt = Excerpt {
            start: start.parse().ok()?,
            bytes: rest.get(1..)?,
            total: total.parse().ok()?,
            has_ended: state != JobState::Running,
        };
        Some(Self {
            state,
            code: code.parse().ok()?,
            excerpt,
            is_first_word: is_first_word == "1",
            is_any_running: is_any_running == "1",
        })
    }
}

impl Session {
    pub(super) async fn start_job(
        &self,
        id: &JobId,
        command: &str,
        limit: &Limit,
    ) -> Result<Outcome> {
        let settings = &self.shared.settings;
        if settings.max_jobs == 0 {
            return Err(ErrorCode::TooManyJobs
                .error("this profile has no background jobs (max_jobs is 0)")
                .with_hint("run the command without background"));
        }
        if command.len() > MAX_ARGUMENT_BYTES {
            return Err(ErrorCode::SourceTooLong
                .error(format!("a job's command is limited to {MAX_ARGUMENT_BYTES} bytes"))
                .with_hint("write it to a file and run that"));
        }
        let argv = json!([settings.shell.argv(), vec![command.to_owned()]].concat());
        let source = GuestProgram("job_supervisor").called_with(&format!(
            "{}, {argv}, {}, {}",
            literal(id.as_str()),
            settings.max_jobs,
            settings.job_timeout
        ));
        let task = Task::Job { source, is_agents: true };
        let outcome = self.for_agent()?.execute(task, limit).await?;
        match outcome.exit_code {
            0 => {
                self.expect_jobs().await;
                Ok(Outcome { notices: outcome.notices, ..Outcome::default() })
            }
            TOO_MANY => Err(ErrorCode::TooManyJobs
                .error(format!(
                    "the sandbox already runs {} jobs, which is its limit (max_jobs)",
                    settings.max_jobs
                ))
                .with_hint("cancel one, or wait for one to end")),
            code => {
                Err(failure("start the job", code, &outcome.stderr).with_notices(outcome.notices))
            }
        }
    }

    /// Keeps the sandbox and its proxy for as long as a job that starts now may run.
    async fn expect_jobs(&self) {
        let life = Duration::from_secs_f64(self.shared.settings.job_timeout);
        self.shared
            .activity
            .with(self.id(), |entry| entry.jobs_until = Some(Instant::now() + life));
        let until = Timestamp::now().checked_add(life).ok();
        let note =
            move |record: &mut SandboxRecord| record.jobs_until = record.jobs_until.max(until);
        self.shared.records().update(self.id(), note).await;
    }

    /// Lets the sandbox become idle, unless a job has started since the look that `began` then.
    async fn expect_no_jobs(&self, began: Instant) {
        let life = Duration::from_secs_f64(self.shared.settings.job_timeout);
        self.shared
            .activity
            .with(self.id(), |entry| entry.jobs_until.take_if(|until| *until <= began + life));
        let ahead =
            SignedDuration::from_secs_f64(life.as_secs_f64() - began.elapsed().as_secs_f64());
        let latest = Timestamp::now().checked_add(ahead).ok();
        let clear = move |record: &mut SandboxRecord| {
            if record.jobs_until.take_if(|until| Some(*until) <= latest).is_some() {
                record.used_at = Timestamp::now();
            }
        };
        self.shared.records().update(self.id(), clear).await;
    }

    pub(super) async fn watch_job(
        &self,
        id: &JobId,
        watch: &Watch,
        caller: &Caller,
        limit: &Limit,
    ) -> Result<JobReport> {
        let Watch { cancels, wait, window } = watch;
        let wait = wait.min(limit.seconds()).max(0.0);
        let limit = Limit::new(wait + LOOK_SECONDS, limit.cancellation().clone());
        // The worker that had the job's proxy may have stopped.
        let route = self.route(caller).await?;
        self.through(route.as_deref(), &limit).await?;
        let source = GuestProgram("job_watch").called_with(&format!(
            "{}, {}, {}, {}, {}, {wait}",
            literal(id.as_str()),
            if *cancels { "True" } else { "False" },
            window.first_byte(),
            window.max_bytes(),
            window.news_beyond().map_or("None".into(), |size| size.to_string()),
        ));
        let unreadable = || failure("read the job's files", 1, "they have been changed");
        let mut output = Output::whole(window.max_bytes() + MAX_HEADER_BYTES, unreadable());
        let began = Instant::now();
        let exit = match self.run(Task::Job { source, is_agents: false }, &mut output, &limit).await
        {
            Err(Error::Gone(_)) => return Ok(JobReport::lost()),
            exit => exit?,
        };
        if exit.code != 0 {
            let said = output.text(crate::exec::Stream::Stderr);
            return Err(failure("look at the job", exit.code, &said));
        }
        let printed = output.into_file();
        let answer = Answer::read(&printed).ok_or_else(unreadable)?;
        if !answer.is_any_running {
            self.expect_no_jobs(began).await;
        }
        let mut report = self.job_report(&answer, window.page(&answer.excerpt));
        report.notices.prepend(exit.notices);
        if answer.is_first_word {
            let outcome = match (answer.state, answer.code) {
                (JobState::Exited, 0) => "succeeded",
                (JobState::TimedOut, _) => "timed_out",
                (JobState::Cancelled, _) => "cancelled",
                _ => "failed",
            };
            caller.audit_context.write("job_ended", outcome, || {
                json!({"sandbox_id": audit::name(self.id()), "task_id": id.as_str(), "exit_code": report.exit_code})
            });
        }
        Ok(report)
    }

    fn job_report(&self, answer: &Answer<'_>, page: Page) -> JobReport {
        let mut notices = match answer.state {
            JobState::Lost => JobReport::lost().notices,
            JobState::TimedOut => Code::ProcessesLost
                .saying(format!(
                    "the job was ended after {} s, which is its limit (job_timeout)",
                    self.shared.settings.job_timeout
                ))
                .into(),
            JobState::Exited if answer.code == KILLED => {
                let limit = self.policy().memory_mb.filter(|limit| *limit > 0);
                limit.map(Notice::out_of_memory).into_iter().collect()
            }
            _ => Notices::default(),
        };
        let seen =
            Outcome { stderr: page.output.clone(), exit_code: answer.code, ..Outcome::default() };
        notices.extend(self.why_not_connected(&seen));
        notices.extend(self.what_is_missing("", &seen));
        let exit_code = (answer.state == JobState::Exited).then_some(answer.code);
        JobReport { state: answer.state, exit_code, page, notices }
    }
}

fn failure(action: &str, code: i32, said: &str) -> Error {
    match code {
        NOT_FOUND => ErrorCode::BadRequest
            .error("a background job needs Python 3.8 or later in the sandbox's image")
            .with_hint("end the command with `>log 2>&1 &` instead, and read that file"),
        _ => ErrorCode::NotStarted
            .error(format!("could not {action}: {} (exit code {code})", text::detail(said.trim()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_a_header_and_then_output() {
        let answer = Answer::read(b"exited 3 10 14 1 0\na\nb\n").unwrap();

        assert_eq!((answer.state, answer.code), (JobState::Exited, 3));
        assert_eq!((answer.excerpt.start, answer.excerpt.bytes), (10, &b"a\nb\n"[..]));
        assert!(answer.is_first_word && !answer.is_any_running);
    }

    #[test]
    fn what_the_sandbox_has_made_up_is_no_answer() {
        for printed in ["", "exited 0 0 0 1 0", "won 0 0 0 1 0\n", "exited 0 -1 0 1 0\n", "a b\n"] {
            assert!(Answer::read(printed.as_bytes()).is_none(), "{printed:?}");
        }
    }
}

//! Deadlines, cancellation, kills and output caps, on a paused clock.
#![cfg(test)]

mod common;

use std::time::Duration;

use ak_sandbox::error::{Error, ErrorCode, Result};
use ak_sandbox::exec::{Exit, KILL_TIMEOUT, Kill, Limit, Output, Process, Stream, supervise};
use ak_sandbox::text::clip;
use async_trait::async_trait;
use proptest::prelude::*;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// Prints a line, and ends as told after ten seconds.
struct Scripted {
    ending: Result<Exit>,
    kill_takes: Duration,
    started: bool,
    killed: bool,
}

impl Scripted {
    fn new(ending: Result<Exit>) -> Self {
        Self { ending, kill_takes: Duration::ZERO, started: false, killed: false }
    }

    async fn under(&mut self, seconds: f64, cancel: CancellationToken) -> Result<Exit> {
        supervise(self, &mut Output::capped(100), &Limit::new(seconds, cancel)).await
    }
}

#[async_trait]
impl Process for Scripted {
    async fn run(&mut self, output: &mut Output) -> Result<Exit> {
        self.started = true;
        output.write(Stream::Stdout, b"started\n")?;
        tokio::time::sleep(Duration::from_secs(10)).await;
        self.ending.clone()
    }

    async fn kill(&mut self) -> Kill {
        tokio::time::sleep(self.kill_takes).await;
        self.killed = true;
        Kill::Confirmed
    }
}

#[tokio::test(start_paused = true)]
async fn work_within_its_limit_is_left_alone() {
    for seconds in [11.0, 1e300, f64::INFINITY] {
        let mut process = Scripted::new(Ok(3.into()));
        assert_eq!(process.under(seconds, CancellationToken::new()).await.unwrap().code, 3);
        assert!(!process.killed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_kills_and_carries_the_output_on_one_line() {
    let mut process = Scripted::new(Ok(0.into()));
    let Err(Error::Timeout(problem)) = process.under(1.0, CancellationToken::new()).await else {
        panic!("no timeout");
    };
    let message = problem.to_string();
    assert!(process.killed);
    assert_eq!(problem.output.unwrap().0, "started\n");
    assert_eq!(
        message,
        r#"sandbox work exceeded timeout 1s; it was killed; stdout so far: "started\n""#
    );
}

#[tokio::test(start_paused = true)]
async fn a_kill_that_hangs_is_given_up_and_reported() {
    let mut process =
        Scripted { kill_takes: Duration::from_secs(999), ..Scripted::new(Ok(0.into())) };
    let started = Instant::now();
    let error = process.under(1.0, CancellationToken::new()).await.unwrap_err();
    assert_eq!(started.elapsed(), Duration::from_secs(1) + KILL_TIMEOUT);
    assert!(error.to_string().contains("could not be confirmed"));
}

#[tokio::test(start_paused = true)]
async fn cancellation_kills_before_it_returns() {
    let mut process = Scripted::new(Ok(0.into()));
    let cancel = CancellationToken::new();
    let (outcome, ()) = tokio::join!(process.under(99.0, cancel.clone()), async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        cancel.cancel();
    });
    assert!(matches!(outcome, Err(Error::Cancelled)) && process.started && process.killed);
}

#[tokio::test(start_paused = true)]
async fn nothing_starts_under_a_spent_limit() {
    for seconds in [0.0, -1.0, f64::NAN] {
        let mut process = Scripted::new(Ok(0.into()));
        assert!(process.under(seconds, CancellationToken::new()).await.is_err());
        assert!(!process.started);
    }
}

#[tokio::test(start_paused = true)]
async fn a_broken_stream_kills_unless_the_sandbox_is_gone() {
    for (error, killed) in
        [(ErrorCode::ConnectionLost.error("cut"), true), (ErrorCode::Gone.error("gone"), false)]
    {
        let mut process = Scripted::new(Err(error));
        assert!(process.under(99.0, CancellationToken::new()).await.is_err());
        assert_eq!(process.killed, killed);
    }
}

proptest! {
    #![proptest_config(common::seeded(256))]

    #[test]
    fn the_cap_keeps_whole_characters_of_head_and_tail(
        text in "[a€é😀]{0,80}", cap in 0usize..200, chunk in 1usize..20,
    ) {
        let mut output = Output::capped(cap);
        for bytes in text.as_bytes().chunks(chunk) {
            output.write(Stream::Stderr, bytes).unwrap();
        }
        let kept = output.text(Stream::Stderr);
        prop_assert_eq!(output.notice().is_some(), text.len() > cap);
        if text.len() <= cap {
            prop_assert_eq!(kept, text);
        } else {
            let lines: Vec<_> = kept.split('\n').collect();
            prop_assert!(text.starts_with(lines[0]) && text.ends_with(lines[2]));
            prop_assert!((cap.saturating_sub(6)..=cap).contains(&(lines[0].len() + lines[2].len())));
        }
    }

    #[test]
    fn clipping_fits_and_keeps_the_end(text in ".{1,300}", limit in 1usize..200) {
        let clipped = clip(&text, limit);
        prop_assert!(clipped.chars().count() <= limit);
        prop_assert!(limit <= 40 || clipped.chars().last() == text.chars().last());
    }
}

//! Starts a program that is sent more input than a pipe holds.
//!
//! If such a program ends early, containerd holds its exit back for as long as nothing reads the rest. If something does, it
//! resets the connection on which the rest is still arriving, which can lose the exit. Podman resets it in any case.
//! So a wrapper tells the exit code on standard error, after a NUL, and then discards input until we hang up.

use bytes::Bytes;
use futures_util::StreamExt;

use super::{Container, Event, Exec, Streams, Toolbox};
use crate::error::{ErrorCode, Result};
use crate::exec::Stream;

/// What a pipe holds with nobody reading it.
pub(super) const PIPE_BYTES: usize = 64 * 1024;
/// An exit code and its newline.
const MAX_REPORT_BYTES: usize = 4;

/// As [`Container::exec`]. The standard output of a program that fails may be cut short.
pub(super) async fn exec(
    container: &dyn Container,
    toolbox: &Toolbox,
    exec: Exec,
) -> Result<Streams> {
    let argv = toolbox.reporting_exit(exec.argv);
    let Streams { events, stdin } = container.exec(Exec { argv, ..exec }).await?;
    let mut report = Report::default();
    let events = events.flat_map(move |event| futures_util::stream::iter(report.read(event)));
    Ok(Streams { events: events.boxed(), stdin })
}

/// What has come after the NUL, once that has come.
#[derive(Default)]
struct Report(Option<Vec<u8>>);

impl Report {
    fn code(&self) -> Option<i32> {
        str::from_utf8(self.0.as_ref()?.strip_suffix(b"\n")?).ok()?.parse().ok()
    }

    /// The program's own events, for one of the wrapper's.
    fn read(&mut self, event: Result<Event>) -> Vec<Result<Event>> {
        match event {
            Ok(Event::Output(Stream::Stderr, bytes)) => {
                let own = Event::Output(Stream::Stderr, self.take_from(bytes));
                let failure = self.code().filter(|code| *code != 0).map(Event::Exit);
                [own].into_iter().chain(failure).map(Ok).collect()
            }
            Ok(Event::Exit(0)) if self.code() != Some(0) => {
                let message = "the sandbox's stream ended before its program had";
                vec![Err(ErrorCode::ConnectionLost.error(message))]
            }
            event => vec![event],
        }
    }

    /// Keeps the part of `bytes` that belongs to the report, and gives the rest.
    fn take_from(&mut self, bytes: Bytes) -> Bytes {
        let (own, start) = match (&self.0, bytes.iter().position(|byte| *byte == 0)) {
            (Some(_), _) => (0, 0),
            (None, Some(nul)) => (nul, nul + 1),
            (None, None) => return bytes,
        };
        let report = self.0.get_or_insert_default();
        report.extend(bytes.iter().skip(start).take(MAX_REPORT_BYTES - report.len()));
        bytes.slice(..own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exec::Output;

    /// The exit code and the standard error of a wrapper that writes `pieces` there, and then exits with `exit`.
    async fn outcome(pieces: &[&'static str], exit: Option<i32>) -> Option<(i32, String)> {
        let mut report = Report::default();
        let said = pieces.iter().map(|piece| Event::Output(Stream::Stderr, Bytes::from(*piece)));
        let events = said.chain(exit.map(Event::Exit)).flat_map(|event| report.read(Ok(event)));
        let mut events = futures_util::stream::iter(Vec::from_iter(events)).boxed();
        let mut output = Output::capped(100);
        let code = Streams::copy(&mut events, &mut output).await.ok()?;
        Some((code, output.text(Stream::Stderr)))
    }

    #[tokio::test]
    async fn a_failure_needs_no_exit_however_its_report_is_split() {
        for pieces in [&["full\n\x00137\n"][..], &["full", "\n\0", "13", "7\n"]] {
            assert_eq!(outcome(pieces, None).await, Some((137, "full\n".into())));
        }
    }

    #[tokio::test]
    async fn a_success_needs_both_its_report_and_its_exit() {
        assert_eq!(outcome(&["\x000\n"], Some(0)).await, Some((0, String::new())));
        assert_eq!(outcome(&["\x000\n"], None).await, None);
        for pieces in [&[][..], &["\x000"], &["\x00000000\n"]] {
            assert_eq!(outcome(pieces, Some(0)).await, None);
        }
    }
}

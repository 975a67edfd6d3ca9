//! One command on a runner's channel.

use super::channel::{Channel, RUNNER_MARGIN_SECONDS};
use super::frame::{MAX_CHUNK_BYTES, Request, Response, garbled};
use super::tunnel::Tunnel;
use crate::error::{ErrorCode, Result};
use crate::exec::{Limit, MARKER_ENV, MAX_CONNECTIONS, Marker, Output, Program};

impl Channel {
    /// Sends the command, once, and copies its output until it exits.
    pub async fn run_command(
        &mut self,
        mut program: Program,
        marker: &Marker,
        limit: &Limit,
        output: &mut Output,
    ) -> Result<i32> {
        let mut tunnel = None;
        if let Some(service) = program.loopback.take() {
            Channel::send(&self.requests, Request::Listen).await;
            let Response::Listening(port @ 1..) = self.next().await? else {
                return Err(ErrorCode::BackendFailed
                    .error("the runner could not listen on the sandbox's loopback"));
            };
            service.announce(&mut program, port);
            tunnel = Some(Tunnel::new(service, self.requests.clone(), MAX_CONNECTIONS));
        }
        let description = describe(&program, marker, limit);
        let requests = self.requests.clone();
        let stdin = &program.stdin;
        let feed = async {
            Channel::send(&requests, Request::Run(&description)).await;
            for chunk in stdin.chunks(MAX_CHUNK_BYTES) {
                Channel::send(&requests, Request::Input(chunk)).await;
            }
            std::future::pending().await
        };
        let follow = async {
            loop {
                match self.next().await? {
                    Response::Output(stream, bytes) => output.write(stream, &bytes)?,
                    Response::Starved(starved) => self.starved = Some(starved),
                    Response::Interpreter(found) => self.interpreter = Some(found),
                    Response::Lost(loss) if self.losses.contains(&loss) => {}
                    Response::Lost(loss) => self.losses.push(loss),
                    Response::Exit(code) => return Ok(code),
                    Response::Connection(id, traffic) => {
                        tunnel.as_mut().ok_or_else(garbled)?.handle(id, traffic)?
                    }
                    _ => return Err(garbled()),
                }
            }
        };
        tokio::select! {
            code = follow => code,
            never = feed => never,
        }
    }

    /// Asks the runner to kill the command, and returns whether it confirmed that.
    pub async fn kill_command(&mut self) -> Result<bool> {
        let requests = self.requests.clone();
        let answer = async {
            loop {
                match self.next().await? {
                    Response::Killed(is_confirmed) => return Ok(is_confirmed),
                    Response::Interpreter(found) => self.interpreter = Some(found),
                    _ => {}
                }
            }
        };
        tokio::join!(Channel::send(&requests, Request::Kill), answer).1
    }
}

/// The fields of the runner's `Run` request.
fn describe(program: &Program, marker: &Marker, limit: &Limit) -> Vec<String> {
    // The deadline is ours. The runner's only ends a command whose worker has died; 0 is none.
    let seconds = limit.remaining().map(|left| left.as_secs() + RUNNER_MARGIN_SECONDS);
    let seconds = seconds.and_then(|seconds| i32::try_from(seconds).ok()).unwrap_or(0);
    let variables = program.env.iter().map(|(name, value)| format!("{name}={value}"));
    [
        marker.lock_limit().to_string(),
        seconds.to_string(),
        u8::from(program.is_sealed).to_string(),
        u8::from(program.is_agents).to_string(),
        program.stdin.len().to_string(),
        (program.env.len() + 1).to_string(),
    ]
    .into_iter()
    .chain([format!("{MARKER_ENV}={}", marker.as_str())])
    .chain(variables)
    .chain(program.argv.iter().cloned())
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_request_has_its_counts_then_its_variables_then_its_argv() {
        let program = Program {
            env: vec![("A".into(), "b=c".into())],
            stdin: "xyz".into(),
            ..Program::new(["echo", ""])
        };
        let marker = Marker::parse("m").unwrap();

        let fields = describe(&program, &marker, &Limit::new(f64::INFINITY, Default::default()));

        assert_eq!(fields[1..], ["0", "0", "0", "3", "2", "AK_EXEC_ID=m", "A=b=c", "echo", ""]);
        assert_eq!(Request::Run(&fields[7..]).encode(), &b"R\0\0\0\x0bA=b=c\0echo\0"[..]);
    }
}

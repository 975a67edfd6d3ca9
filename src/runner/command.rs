//! One command on a runner's channel.

use super::channel::{Channel, RUNNER_MARGIN_SECONDS};
use super::frame::{MAX_CHUNK_BYTES, Progress, Request, Response, garbled};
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
        self.command = self.command.wrapping_add(1);
        let id = self.command;
        let mut tunnel = None;
        if let Some(service) = program.loopback.take() {
            Channel::send(&self.requests, Request::Listen).await;
            let Response::Listening(port @ 1..) = self.next().await? else {
                return Err(ErrorCode::BackendFailed
                    .error("the runner could not listen on the sandbox's loopback"));
            };
            service.announce(&mut program, port);
            tunnel =
                Some(Tunnel::new(service, self.requests.clone(), MAX_CONNECTIONS).for_downloads());
        }
        let description = describe(&program, marker, limit);
        let requests = self.requests.clone();
        let stdin = &program.stdin;
        let feed = async {
            Channel::send(&requests, Request::Run(id, &description)).await;
            for chunk in stdin.chunks(MAX_CHUNK_BYTES) {
                Channel::send(&requests, Request::Input(id, chunk)).await;
            }
            std::future::pending().await
        };
        let follow = async {
            loop {
                match self.next().await? {
                    Response::Command(of, progress) if of == id => match progress {
                        Progress::Output(stream, bytes) => output.write(stream, &bytes)?,
                        Progress::Starved(starved) => self.starved = Some(starved),
                        Progress::Interpreter(found) => self.interpreter = Some(found),
                        Progress::Lost(loss) if self.losses.contains(&loss) => {}
                        Progress::Lost(loss) => self.losses.push(loss),
                        Progress::Exit(code) => return Ok(code),
                        Progress::Killed(_) => return Err(garbled()),
                    },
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
        let id = self.command;
        let answer = async {
            loop {
                match self.next().await? {
                    Response::Command(of, Progress::Killed(is_confirmed)) if of == id => {
                        return Ok(is_confirmed);
                    }
                    Response::Command(of, Progress::Interpreter(found)) if of == id => {
                        self.interpreter = Some(found)
                    }
                    _ => {}
                }
            }
        };
        tokio::join!(Channel::send(&requests, Request::Kill(id)), answer).1
    }
}

/// The fields of the runner's `Run` request.
fn describe(program: &Program, marker: &Marker, limit: &Limit) -> Vec<(&'static str, String)> {
    // The deadline is ours. The runner's only ends a command whose worker has died; 0 is none.
    let seconds = limit.remaining().map(|left| left.as_secs() + RUNNER_MARGIN_SECONDS);
    let seconds = seconds.and_then(|seconds| i32::try_from(seconds).ok()).unwrap_or(0);
    let mut fields = vec![
        ("mark", marker.lock_limit().to_string()),
        ("seconds", seconds.to_string()),
        ("input_bytes", program.stdin.len().to_string()),
        ("variable", format!("{MARKER_ENV}={}", marker.as_str())),
    ];
    fields.extend((!program.folder.is_empty()).then(|| ("folder", program.folder.clone())));
    fields.extend(program.is_sealed.then(|| ("is_sealed", String::new())));
    fields.extend(program.is_agents.then(|| ("is_agents", String::new())));
    fields.extend(program.env.iter().map(|(name, value)| ("variable", format!("{name}={value}"))));
    fields.extend(program.argv.iter().map(|argument| ("argument", argument.clone())));
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_request_has_its_id_and_names_each_field() {
        let program = Program {
            env: vec![("A".into(), "b=c".into())],
            stdin: "xyz".into(),
            ..Program::new(["echo", ""])
        };
        let marker = Marker::parse("m").unwrap();

        let fields = describe(&program, &marker, &Limit::new(f64::INFINITY, Default::default()));

        let frame = Request::Run(7, &fields[1..]).encode();

        let body = "seconds=0\0input_bytes=3\0variable=AK_EXEC_ID=m\0variable=A=b=c\0argument=echo\0argument=";
        assert_eq!(
            frame,
            [b"R\0\0\0\x07\0\0\0", &[body.len() as u8][..], body.as_bytes()].concat()
        );
    }
}

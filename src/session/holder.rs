//! The way to `install_turn.py`, which holds a sandbox's turn to install, and to the programs that it forks.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::exec::{Connection, Loopback, Program, Service};
use crate::gateway::Saver;
use crate::guest::GuestProgram;
use crate::sync::lock;

pub(super) const PROGRAM: GuestProgram = GuestProgram("install_turn");
pub(super) const DONE: u8 = b'd';
const PORT_VARIABLE: &str = "AK_TURN_PORT";
const MAX_FAILURE_BYTES: u64 = 4096;

/// A line for the holder, and where its answer goes.
pub(super) type Question = (String, oneshot::Sender<u8>);

pub(super) struct Holder {
    /// Weak, so that the turn ends with its owner.
    questions: mpsc::WeakSender<Question>,
    /// Taken by the first that connects.
    unasked: Mutex<Option<mpsc::Receiver<Question>>>,
    /// What the next fork says first on its connection, and where that then goes.
    awaited: Mutex<Option<(Uuid, oneshot::Sender<Connection>)>>,
    pub ended: CancellationToken,
}

impl Holder {
    /// Its program ends once the sender has been dropped.
    pub fn new() -> (Arc<Self>, mpsc::Sender<Question>) {
        let (questions, receiver) = mpsc::channel(1);
        let holder = Self {
            questions: questions.downgrade(),
            unasked: Mutex::new(Some(receiver)),
            awaited: Mutex::default(),
            ended: CancellationToken::new(),
        };
        (Arc::new(holder), questions)
    }

    /// `None` if the program has ended.
    pub async fn ask(&self, line: &str) -> Option<u8> {
        let (answer, answered) = oneshot::channel();
        let exchange = async {
            self.questions.upgrade()?.send((format!("{line}\n"), answer)).await.ok()?;
            answered.await.ok()
        };
        self.ended.run_until_cancelled(exchange).await?
    }

    /// Has the program carry out one of its commands, and says whether it did.
    pub async fn has_done(&self, command: &str, arguments: serde_json::Value) -> bool {
        self.ask(&format!("{command} {arguments}")).await == Some(DONE)
    }

    /// Starts `program` as a fork of the holder, which kills it at the next fork or at the install's end.
    ///
    /// One that `needs_current_variables` is refused if a new process would have other variables than the holder has.
    pub async fn fork(&self, program: GuestProgram, needs_current_variables: bool) -> Option<Fork> {
        let (token, (sender, connection)) = (Uuid::new_v4(), oneshot::channel());
        *lock(&self.awaited) = Some((token, sender));
        let arguments = json!({
            "program": program.module(),
            "source": program.imported_beside(PROGRAM),
            "token": token.simple().to_string(),
            "needs_current_variables": needs_current_variables,
        });
        self.has_done("fork", arguments).await.then_some(())?;
        let connection = self.ended.run_until_cancelled(connection).await?.ok()?;
        Some(Fork(BufReader::new(connection)))
    }
}

impl Service for Holder {
    fn serve(
        self: Arc<Self>,
        mut connection: Connection,
    ) -> BoxFuture<'static, std::io::Result<()>> {
        let questions = lock(&self.unasked).take();
        Box::pin(async move {
            let Some(mut questions) = questions else {
                let token = Uuid::from_u128(connection.read_u128().await?);
                let awaited = lock(&self.awaited).take_if(|(expected, _)| *expected == token);
                let (_, sender) = awaited.ok_or(std::io::ErrorKind::ConnectionRefused)?;
                drop(sender.send(connection));
                return Ok(());
            };
            while let Some((line, answer)) = questions.recv().await {
                connection.write_all(line.as_bytes()).await?;
                let _ = answer.send(connection.read_u8().await?);
            }
            Ok(())
        })
    }
}

impl Loopback for Holder {
    fn announce(&self, program: &mut Program, port: u16) {
        program.env.push((PORT_VARIABLE.into(), port.to_string()));
    }
}

#[async_trait]
impl Saver for Holder {
    async fn save(&self, name: &str, paths: &[String]) -> bool {
        self.has_done("save", json!({"name": name, "paths": paths})).await
    }
}

/// How a fork ended.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Printed(Vec<u8>),
    Failed(String),
    PrintedTooMuch,
    /// It was killed, or the way to it is gone.
    Lost,
}

/// The input and output of a program that the holder has forked. `forked.py` is the other end.
pub(super) struct Fork(BufReader<Connection>);

impl Fork {
    /// Sends a line of JSON. A program that has stopped reading says why as it ends.
    pub async fn tell(&mut self, json: &str) {
        let _ = self.0.write_all(format!("{json}\n").as_bytes()).await;
    }

    pub async fn ending(mut self, max_bytes: usize) -> Ending {
        let (mut printed, mut failure) = (Vec::new(), Vec::new());
        let _ = (&mut self.0).take(max_bytes as u64 + 1).read_until(0, &mut printed).await;
        if printed.pop_if(|byte| *byte == 0).is_none() {
            return if printed.len() > max_bytes { Ending::PrintedTooMuch } else { Ending::Lost };
        }
        let _ = self.0.take(MAX_FAILURE_BYTES).read_until(b'\n', &mut failure).await;
        match &failure[..] {
            [] => Ending::Lost,
            b"\n" => Ending::Printed(printed),
            _ => Ending::Failed(String::from_utf8_lossy(&failure).into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_fork_that_says_so_has_succeeded() {
        for (said, ending) in [
            ("{}\0\n", Ending::Printed(b"{}".into())),
            ("[12]\0\n", Ending::Printed(b"[12]".into())),
            ("[123]\0\n", Ending::PrintedTooMuch),
            ("{\0no room\n", Ending::Failed("no room\n".into())),
            ("{}\0", Ending::Lost),
            ("{}", Ending::Lost),
            ("", Ending::Lost),
        ] {
            let fork = Fork(BufReader::new(Box::new(std::io::Cursor::new(Vec::from(said)))));

            assert_eq!(fork.ending(4).await, ending, "{said:?}");
        }
    }
}

//! The line to an adapter over a vendor's SDK.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::error::{Error, ErrorCode, Opaque, Result};
use crate::exec::Stream;
use crate::text;

/// How long a request that runs nothing may take.
pub(super) const CONTROL_TIMEOUT: Duration = Duration::from_secs(30);

/// Carries requests to an SDK.
pub trait Adapter: Send + Sync {
    /// Starts `request`. Closing the other end of `answers` abandons it.
    fn send(&self, request: Request, answers: mpsc::UnboundedSender<Answer>);
}

/// One call of an adapter's method.
#[derive(Default)]
pub struct Request {
    /// The method.
    pub method: &'static str,
    /// Its keyword arguments.
    pub arguments: Value,
    /// The SDK's own object for the sandbox.
    pub sandbox: Option<Opaque>,
    /// A file's content.
    pub content: Option<Bytes>,
}

impl Request {
    pub(super) fn new(method: &'static str, arguments: Value) -> Self {
        Self { method, arguments, ..Self::default() }
    }

    pub(super) fn on(self, sandbox: &Opaque) -> Self {
        Self { sandbox: Some(Arc::clone(sandbox)), ..self }
    }
}

/// What an adapter reports: any amount of output, and then how the request ended.
pub enum Answer {
    /// Output of a process, or part of a file.
    Output(Stream, Vec<u8>),
    /// The end.
    Done(Result<Reply, Failure>),
}

/// What a method returned.
#[derive(Default)]
pub struct Reply {
    /// Its plain data.
    pub value: Value,
    /// The SDK's own object for the sandbox.
    pub sandbox: Option<Opaque>,
}

impl Reply {
    pub(super) fn text(&self, pointer: &str) -> &str {
        self.value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    pub(super) fn list(&self, pointer: &str) -> impl Iterator<Item = &str> {
        self.value
            .pointer(pointer)
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
    }

    pub(super) fn exit_code(&self, pointer: &str) -> Option<i32> {
        self.value.pointer(pointer)?.as_i64()?.try_into().ok()
    }
}

/// An exception of the SDK, undigested.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Failure {
    /// The names of its class and of that class's bases.
    pub classes: Vec<String>,
    /// Its HTTP status.
    pub status: Option<u16>,
    /// Its AWS error code.
    pub code: Option<String>,
    /// Its text.
    pub message: String,
    /// The exception itself.
    #[serde(skip)]
    pub cause: Option<Opaque>,
}

impl Failure {
    /// A failure that is not the SDK's.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    pub(super) fn is(&self, class: &str) -> bool {
        self.classes.iter().any(|name| name == class)
    }

    pub(super) fn provisioning(&self, action: &str) -> Error {
        ErrorCode::NotStarted.error(format!("could not {action}: {self}"))
    }

    pub(super) fn during(&self, action: &str) -> Error {
        ErrorCode::BackendFailed.error(format!("could not {action}: {self}"))
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let status = self.status.map(|status| format!("HTTP {status}"));
        for label in self.classes.first().into_iter().chain(&status) {
            write!(formatter, "{label}: ")?;
        }
        formatter.write_str(&text::detail(&self.message))
    }
}

/// What the host's `SecretManager` has at `key`, which is empty if it has nothing.
pub async fn host_secret(adapter: &Arc<dyn Adapter>, key: &str) -> Result<String, Failure> {
    let request = Request::new("secret", json!({"name": key}));
    Ok(Sdk::new(Arc::clone(adapter)).call(request).await?.text("/value").into())
}

/// An adapter, with the API key that its requests carry and its failures must not.
#[derive(Clone)]
pub(super) struct Sdk {
    adapter: Arc<dyn Adapter>,
    key: Option<String>,
}

impl Sdk {
    pub fn new(adapter: Arc<dyn Adapter>) -> Self {
        Self { adapter, key: None }
    }

    /// Reads the key now, so that a rotated one is picked up. As in the host, a variable comes before a secret.
    pub async fn with_key(&self, provider: &str, variable: &str) -> Result<Self> {
        let mut key = std::env::var(variable).unwrap_or_default();
        if key.is_empty() {
            let secret = host_secret(&self.adapter, variable).await;
            let action = format!("read the secret {}", text::name(variable));
            key = secret.map_err(|failure| failure.provisioning(&action))?;
        }
        let key = key.trim().to_owned();
        if key.is_empty() || !key.chars().all(|c| c.is_ascii_graphic()) {
            return Err(ErrorCode::Credentials.error(format!(
                "the {provider} provider needs its API key, and nothing else, in the environment variable or the secret {}",
                text::name(variable)
            )));
        }
        Ok(Self { adapter: Arc::clone(&self.adapter), key: Some(key) })
    }

    pub fn start(&self, mut request: Request) -> Pending {
        if let (Some(key), Some(arguments), None) =
            (&self.key, request.arguments.as_object_mut(), &request.sandbox)
        {
            arguments.insert("api_key".into(), key.clone().into());
        }
        let (sender, answers) = mpsc::unbounded_channel();
        self.adapter.send(request, sender);
        Pending { answers, key: self.key.clone() }
    }

    /// Makes a request whose output does not matter.
    pub async fn call(&self, request: Request) -> Result<Reply, Failure> {
        self.start(request).finish(CONTROL_TIMEOUT).await
    }
}

/// A request in flight. Dropping it abandons the request.
pub(super) struct Pending {
    answers: mpsc::UnboundedReceiver<Answer>,
    key: Option<String>,
}

impl Pending {
    pub async fn next(&mut self) -> Answer {
        match self.answers.recv().await {
            Some(Answer::Done(Err(mut failure))) => {
                if let Some(key) = &self.key {
                    failure.message = failure.message.replace(key, "<key>");
                }
                Answer::Done(Err(failure))
            }
            answer => answer
                .unwrap_or_else(|| Answer::Done(Err(Failure::new("the request was abandoned")))),
        }
    }

    /// Waits for the end, and discards output. `None` means that the request is still in flight.
    pub async fn ends_within(&mut self, timeout: Duration) -> Option<Result<Reply, Failure>> {
        let end = async {
            loop {
                if let Answer::Done(outcome) = self.next().await {
                    return outcome;
                }
            }
        };
        tokio::time::timeout(timeout, end).await.ok()
    }

    pub async fn finish(&mut self, timeout: Duration) -> Result<Reply, Failure> {
        let silence = || {
            Err(Failure::new(format!("the service did not answer within {} s", timeout.as_secs())))
        };
        self.ends_within(timeout).await.unwrap_or_else(silence)
    }
}

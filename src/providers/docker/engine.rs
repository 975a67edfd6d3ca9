//! Calls to the engine that end in bounded time, with their failures classified.

use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error as ApiError;
use bollard::models::{ContainerInspectResponse, ContainerStateStatusEnum as Status};

use super::endpoint::Client;
use crate::error::{Error, ErrorCode};
use crate::text;

/// The longest that one request may take on an engine that is otherwise answering.
const REQUEST_BOUND: Duration = Duration::from_secs(120);
const PING_INTERVAL: Duration = Duration::from_millis(500);

/// Why a call to the engine failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("{0}")]
    Gone(String),
    #[error("the Docker engine answered {0}: {1}")]
    Refused(u16, String),
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Silent(String),
}

impl Fault {
    pub fn status(&self) -> Option<u16> {
        if let Self::Refused(status, _) = self { Some(*status) } else { None }
    }

    /// The error for a sandbox that could not be made or reached.
    pub fn provisioning(self, action: &str) -> Error {
        match self {
            Self::Gone(message) => ErrorCode::Gone.error(message),
            fault => ErrorCode::NotStarted.error(format!("could not {action}: {fault}")),
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Gone(message) => ErrorCode::Gone.error(message),
            fault => ErrorCode::BackendFailed.error(fault.to_string()),
        }
    }
}

/// Whether `id` can name a container. bollard puts ids into URLs unescaped.
pub(super) fn is_id(id: &str) -> bool {
    text::pattern!(r"^[A-Za-z0-9][A-Za-z0-9_.-]*$").is_match(id)
}

#[derive(Clone)]
pub(super) struct Engine {
    client: Client,
    timeout: Duration,
}

impl Engine {
    pub fn new(client: Client, timeout: Duration) -> Self {
        Self { client, timeout }
    }

    pub fn api(&self) -> &Docker {
        &self.client.api
    }

    pub fn address(&self) -> &str {
        &self.client.address
    }

    /// Makes one request for containers. Podman has states that bollard cannot read, all of them not running.
    pub async fn read<T: serde::de::DeserializeOwned>(
        &self,
        request: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, Fault> {
        self.watch(request).await?.or_else(|error| {
            let ApiError::JsonDataError { contents, .. } = &error else {
                return Err(self.classify(error));
            };
            let states = text::pattern!(
                r#""(Status|State)"\s*:\s*"(stopped|configured|initialized|unknown)""#
            );
            serde_json::from_str(&states.replace_all(contents, r#""$1":"exited""#))
                .map_err(|_| self.classify(error))
        })
    }

    /// Makes one request.
    pub async fn call<T>(
        &self,
        request: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, Fault> {
        self.watch(request).await?.map_err(|error| self.classify(error))
    }

    /// Waits for `work` while the engine answers pings: a busy engine is slow, a hung one silent.
    pub async fn watch<T>(&self, work: impl Future<Output = T>) -> Result<T, Fault> {
        let silence = async {
            loop {
                tokio::time::sleep(PING_INTERVAL).await;
                let allowed = self.timeout.saturating_sub(PING_INTERVAL);
                if tokio::time::timeout(allowed, self.api().ping()).await.is_err() {
                    return self.timeout;
                }
            }
        };
        let waited = tokio::select! {
            outcome = work => return Ok(outcome),
            waited = silence => waited,
            () = tokio::time::sleep(REQUEST_BOUND) => REQUEST_BOUND,
        };
        Err(Fault::Silent(format!(
            "the Docker engine at {} did not answer within {} s",
            self.client.address,
            waited.as_secs_f64()
        )))
    }

    pub fn classify(&self, error: ApiError) -> Fault {
        match error {
            // A bare 404 may come from a proxy in front of the engine.
            ApiError::DockerResponseServerError { status_code: 404, message }
                if message.to_lowercase().contains("no such container") =>
            {
                Fault::Gone(format!("the container no longer exists ({})", text::detail(&message)))
            }
            ApiError::DockerResponseServerError { status_code, message } => {
                Fault::Refused(status_code, text::detail(&message))
            }
            ApiError::DockerStreamError { error } => Fault::Refused(500, text::detail(&error)),
            error => Fault::Unreachable(self.client.unreachable(&text::causes(&error))),
        }
    }

    /// The container's state. One that is being removed counts as gone.
    pub async fn inspect(&self, id: &str) -> Result<ContainerInspectResponse, Fault> {
        let gone = || Fault::Gone(format!("container '{}' no longer exists", text::name(id)));
        if !is_id(id) {
            return Err(gone());
        }
        let found = self.read(self.api().inspect_container(id, None)).await?;
        match found.state.as_ref().and_then(|state| state.status) {
            Some(Status::REMOVING | Status::DEAD) => Err(gone()),
            _ => Ok(found),
        }
    }
}

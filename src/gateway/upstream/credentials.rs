//! An index's login: from its URL, from a variable, or from a command that prints it.

use std::time::Duration;

use base64::Engine;
use percent_encoding::percent_decode_str;
use reqwest::header::HeaderValue;
use tokio::time::Instant;
use url::Url;

use crate::config::Registry;
use crate::error::{ErrorCode, Result};
use crate::text::pattern;

/// How long a command's answer is used. The shortest tokens that registries give last 15 minutes.
const MAX_AGE: Duration = Duration::from_secs(600);

pub enum Credentials {
    None,
    Fixed(HeaderValue),
    Variable(String),
    /// With its last answer. The lock makes requests that come together share one run.
    Command(Vec<String>, tokio::sync::Mutex<Option<(HeaderValue, Instant)>>),
}

impl Credentials {
    pub fn new(registry: &Registry, url: &Url) -> Result<Self> {
        Ok(match (&registry.credentials_env, &registry.credentials_command) {
            (Some(variable), _) => Self::Variable(variable.clone()),
            (_, Some(argv)) => Self::Command(argv.clone(), tokio::sync::Mutex::default()),
            _ if url.username().is_empty() && url.password().is_none() => Self::None,
            _ => {
                let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
                Self::Fixed(header(&percent_decode_str(&pair).collect::<Vec<_>>())?)
            }
        })
    }

    /// Fails if it is already known that there will be no login.
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Variable(variable) => from_variable(variable).map(drop),
            _ => Ok(()),
        }
    }

    /// The `Authorization` header. If the command's answer is the `rejected` one, it is run again.
    pub async fn get(&self, rejected: Option<&HeaderValue>) -> Result<Option<HeaderValue>> {
        let (argv, last) = match self {
            Self::None => return Ok(None),
            Self::Fixed(value) => return Ok(Some(value.clone())),
            Self::Variable(variable) => return from_variable(variable).map(Some),
            Self::Command(argv, last) => (argv, last),
        };
        let mut last = last.lock().await;
        if last
            .as_ref()
            .is_none_or(|(value, since)| Some(value) == rejected || since.elapsed() > MAX_AGE)
        {
            *last = Some((from_command(argv).await?, Instant::now()));
        }
        Ok(last.as_ref().map(|(value, _)| value.clone()))
    }
}

/// From `user:password`, or a token.
fn header(login: &[u8]) -> Result<HeaderValue> {
    let value = match login.contains(&b':') {
        true => format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(login))
            .into_bytes(),
        false => [b"Bearer ", login].concat(),
    };
    let mut value = HeaderValue::try_from(value).map_err(|_| {
        ErrorCode::Credentials.error("the registry's token has characters that a header cannot")
    })?;
    value.set_sensitive(true);
    Ok(value)
}

fn from_variable(variable: &str) -> Result<HeaderValue> {
    // Whatever does not look like a variable's name may be the secret itself.
    let is_name = pattern!(r"^[A-Z]{1,16}(_[A-Z]{1,16}\d?)*$").is_match(variable);
    match std::env::var(variable).unwrap_or_default().trim() {
        "" if is_name => Err(ErrorCode::Credentials.error(format!(
            "the registry's credentials_env names {variable}, which is not set in the worker"
        ))),
        "" => Err(ErrorCode::Credentials
            .error("the registry's credentials_env names no variable that is set in the worker")
            .with_hint("it takes a variable's name, not the secret")),
        login => header(login.as_bytes()),
    }
}

async fn from_command(argv: &[String]) -> Result<HeaderValue> {
    let login = crate::credential_command::run(argv).await.map_err(|how| {
        ErrorCode::Credentials
            .error(format!("the registry's credentials_command {how}"))
            .with_hint("the operator must check it")
    })?;
    header(&login)
}

//! Reaches an engine through the system's `ssh`, as the docker command does.
//!
//! bollard's own ssh transport cannot take a port, and trusts host keys that it has not seen.

use std::io;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bollard::BollardRequest;
use bollard::errors::Error as ApiError;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;
use tokio::process::{ChildStderr, Command};

use crate::error::{ErrorCode, Result};
use crate::sync::lock;
use crate::text;

const MAX_IDLE_CONNECTIONS: usize = 4;

/// Names the body type of bollard's requests, which it does not export.
pub(super) trait HasBody {
    type Body;
}

impl<B> HasBody for hyper::Request<B> {
    type Body = B;
}

type Sender = SendRequest<<BollardRequest as HasBody>::Body>;

struct Connection {
    sender: Sender,
    complaints: ChildStderr,
}

pub(super) struct SshTransport {
    arguments: Vec<String>,
    /// Kept between requests, because each new one costs a login.
    idle: Mutex<Vec<Connection>>,
}

impl SshTransport {
    #[allow(clippy::new_ret_no_self)]
    pub fn new(
        address: &str,
    ) -> Result<
        impl Fn(BollardRequest) -> BoxFuture<'static, Result<Response<Incoming>, ApiError>> + use<>,
    > {
        let uri: Uri = address.parse().map_err(|_| {
            ErrorCode::BadEndpoint.error("write the Docker address as ssh://user@host:port")
        })?;
        let destination =
            format!("ssh://{}", uri.authority().map_or("", |authority| authority.as_str()));
        let mut arguments =
            ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30", "--", &destination, "docker"]
                .map(String::from)
                .to_vec();
        if uri.path().len() > 1 {
            arguments.push(crate::ecosystems::shell_command(&[format!(
                "--host=unix://{}",
                uri.path()
            )])?);
        }
        arguments.push("system dial-stdio".into());
        let transport = Arc::new(Self { arguments, idle: Mutex::default() });
        Ok(move |request| -> BoxFuture<'static, _> {
            let transport = Arc::clone(&transport);
            Box::pin(async move { Ok(transport.send(request).await?) })
        })
    }

    async fn send(&self, mut request: BollardRequest) -> io::Result<Response<Incoming>> {
        let path = request.uri().path_and_query().cloned();
        *request.uri_mut() = path.map(Uri::from).unwrap_or_default();
        request
            .headers_mut()
            .insert(hyper::header::HOST, hyper::header::HeaderValue::from_static("docker"));
        let mut connection = match self.take_idle() {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        match connection.sender.send_request(request).await {
            Ok(response) => {
                let mut idle = lock(&self.idle);
                if response.status() != StatusCode::SWITCHING_PROTOCOLS
                    && idle.len() < MAX_IDLE_CONNECTIONS
                {
                    idle.push(connection);
                }
                Ok(response)
            }
            Err(error) => {
                let mut said = String::new();
                let mut complaints = connection.complaints.take(4096);
                let _ = tokio::time::timeout(
                    Duration::from_secs(1),
                    complaints.read_to_string(&mut said),
                )
                .await;
                Err(io::Error::other(format!("ssh: {} {error}", text::detail(&said))))
            }
        }
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut idle = lock(&self.idle);
        idle.retain(|connection| !connection.sender.is_closed());
        let ready = idle.iter().position(|connection| connection.sender.is_ready())?;
        Some(idle.swap_remove(ready))
    }

    async fn connect(&self) -> io::Result<Connection> {
        let mut ssh = Command::new("ssh")
            .args(&self.arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let (Some(stdin), Some(stdout), Some(complaints)) =
            (ssh.stdin.take(), ssh.stdout.take(), ssh.stderr.take())
        else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        // The reader owns the process, so that it ends when the connection is dropped.
        let stdout = tokio_util::io::InspectReader::new(stdout, move |_| {
            let _owned = &ssh;
        });
        let stream = TokioIo::new(tokio::io::join(stdout, stdin));
        let (sender, driver) = http1::handshake(stream).await.map_err(io::Error::other)?;
        tokio::spawn(driver.with_upgrades());
        Ok(Connection { sender, complaints })
    }
}

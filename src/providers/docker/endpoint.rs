//! Finds the engine as the docker command does: `DOCKER_HOST`, then the context, then the socket.

use std::path::PathBuf;

use bollard::{API_DEFAULT_VERSION, Docker};
use sha2::{Digest, Sha256};

use super::ssh::SshTransport;
use crate::error::{ErrorCode, Result};
use crate::text;

const DEFAULT_ADDRESS: &str = "unix:///var/run/docker.sock";
/// bollard's own timeout covers only a response's headers. Ours are in `engine`.
const HEADER_TIMEOUT_SECONDS: u64 = 3600;

/// A way to reach the engine. It holds no connection that a restart of the engine would spoil.
#[derive(Clone)]
pub(super) struct Client {
    pub api: Docker,
    pub address: String,
}

impl Client {
    pub fn unreachable(&self, cause: &str) -> String {
        unreachable(&self.address, cause)
    }
}

fn unreachable(address: &str, cause: &str) -> String {
    format!(
        "the Docker engine at {address} cannot be reached ({cause}); start it, or check DOCKER_HOST"
    )
}

struct Endpoint {
    address: String,
    /// The folder with ca.pem, cert.pem and key.pem.
    certificates: Option<PathBuf>,
}

pub(super) fn connect() -> Result<Client> {
    let Endpoint { address, certificates } = find()?;
    let timeout = HEADER_TIMEOUT_SECONDS;
    let version = API_DEFAULT_VERSION;
    let api = match (address.split_once("://").unwrap_or(("tcp", &address)), certificates) {
        (("unix" | "http+unix", path), _) => Docker::connect_with_unix(
            &format!("/{}", path.trim_start_matches('/')),
            timeout,
            version,
        ),
        (("ssh", _), _) => Docker::connect_with_custom_transport(
            SshTransport::new(&address)?,
            Some("http://docker"),
            timeout,
            version,
        ),
        (("tcp" | "http", host), None) => {
            Docker::connect_with_http(&with_port(host, 2375), timeout, version)
        }
        (("tcp" | "http" | "https", host), folder) => {
            let file = |name| folder.clone().unwrap_or_else(config_folder).join(name);
            let key = file("key.pem");
            let certificate = file("cert.pem");
            let authority = file("ca.pem");
            Docker::connect_with_ssl(
                &with_port(host, 2376),
                &key,
                &certificate,
                &authority,
                timeout,
                version,
            )
        }
        _ => {
            return Err(ErrorCode::BadEndpoint.error(format!(
                "the Docker address '{}' must start with unix://, tcp:// or ssh://",
                text::name(&address)
            )));
        }
    };
    let api = api.map_err(|error| {
        ErrorCode::NotStarted.error(unreachable(&address, &text::causes(&error)))
    })?;
    // The engine reads this header as base64url, and bollard writes standard base64.
    let api = api.with_request_modifier(|mut request| {
        if let Some(login) = request.headers_mut().get_mut("x-registry-auth")
            && let Ok(url_safe) =
                login.to_str().unwrap_or_default().replace('+', "-").replace('/', "_").try_into()
        {
            *login = url_safe;
        }
        request
    });
    Ok(Client { api, address })
}

/// The variables for the `proxies` that the user's Docker config has for the engine at `address`.
pub(super) fn proxies(address: &str) -> Vec<String> {
    let config = read_json(config_folder().join("config.json")).unwrap_or_default();
    let chosen =
        config.get("proxies").and_then(|proxies| proxies.get(address).or(proxies.get("default")));
    let entries = ["http", "https", "ftp", "no", "all"].into_iter().filter_map(|kind| {
        let value =
            chosen?.get(format!("{kind}Proxy"))?.as_str().filter(|value| !value.is_empty())?;
        Some([format!("{kind}_proxy={value}"), format!("{}_PROXY={value}", kind.to_uppercase())])
    });
    entries.flatten().collect()
}

/// The name or address of the engine's machine, if that is another than the worker's. It may run `ssh`, so it blocks.
pub fn remote_machine() -> Option<String> {
    let address = find().ok()?.address;
    let (scheme, rest) = address.split_once("://").unwrap_or(("tcp", &address));
    match scheme {
        "unix" | "http+unix" => None,
        // Only ssh knows what an alias of its config stands for.
        "ssh" => {
            let destination = format!("ssh://{}", rest.split('/').next()?);
            let ssh = std::process::Command::new("ssh").args(["-G", "--", &destination]).output();
            let config = String::from_utf8(ssh.ok()?.stdout).ok()?;
            let value = |key| config.lines().find_map(|line| line.strip_prefix(key));
            // The name of a machine behind a jump host means nothing here.
            let is_direct = value("proxyjump ").or(value("proxycommand ")).is_none();
            value("hostname ").filter(|_| is_direct).map(String::from)
        }
        _ => {
            let url: hyper::Uri = format!("http://{rest}").parse().ok()?;
            Some(url.host()?.trim_matches(['[', ']']).to_owned())
        }
    }
}

fn with_port(host: &str, default: u16) -> String {
    let host = host.trim_end_matches('/');
    let has_port = host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    if has_port { host.to_owned() } else { format!("{host}:{default}") }
}

/// An empty variable counts as unset, as it does to docker-py.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn config_folder() -> PathBuf {
    let default = || std::env::home_dir().unwrap_or_default().join(".docker");
    variable("DOCKER_CONFIG").map_or_else(default, PathBuf::from)
}

fn read_json(path: PathBuf) -> Option<serde_json::Value> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

fn read_string(path: PathBuf, pointer: &str) -> Option<String> {
    Some(read_json(path)?.pointer(pointer)?.as_str()?.to_owned())
}

fn find() -> Result<Endpoint> {
    let address = variable("DOCKER_HOST");
    let context = variable("DOCKER_CONTEXT")
        .or_else(|| read_string(config_folder().join("config.json"), "/currentContext"))
        .filter(|name| address.is_none() && !matches!(name.as_str(), "" | "default"));
    let Some(context) = context else {
        let verifies = variable("DOCKER_TLS_VERIFY").map(|_| config_folder());
        return Ok(Endpoint {
            address: address.unwrap_or_else(|| DEFAULT_ADDRESS.into()),
            certificates: variable("DOCKER_CERT_PATH").map(PathBuf::from).or(verifies),
        });
    };
    let contexts = config_folder().join("contexts");
    let digest = hex::encode(Sha256::digest(&context));
    let metadata = contexts.join("meta").join(&digest).join("meta.json");
    let address = read_string(metadata, "/Endpoints/docker/Host").ok_or_else(|| {
        ErrorCode::BadEndpoint
            .error(format!("Docker context '{}' was not found", text::name(&context)))
            .with_hint("see docker context ls")
    })?;
    let certificates =
        Some(contexts.join("tls").join(digest).join("docker")).filter(|path| path.is_dir());
    Ok(Endpoint { address, certificates })
}

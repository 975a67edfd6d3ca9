//! Connects to an endpoint, if the rules permit it, at an address that they permit.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, select_ok};
use hyper::header::HeaderValue;
use rustix::net::sockopt;
use tokio::net::TcpStream;

use super::failure::Failure;
use super::record::Record;
use super::{Proxy, upstream};
use crate::exec::Connection;
use crate::policy::egress::{Endpoint, Host, Refusal};

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(15);
/// For a look-up that may fail without harm. Behind a proxy, it often gets no answer.
const QUICK_RESOLVE_TIMEOUT: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long one address has before the next is tried beside it, as RFC 8305 advises.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 8;
const KEEPALIVE: Duration = Duration::from_secs(60);

/// What a connection will carry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Tunnel,
    Request,
}

/// An open connection.
pub(super) struct Server {
    pub connection: Connection,
    /// Set if it goes to the worker's own proxy, which takes a request with its whole URL and this login.
    pub proxy_login: Option<Option<HeaderValue>>,
}

pub(super) async fn dial(
    record: &Arc<Record>,
    endpoint: &Endpoint,
    purpose: Purpose,
) -> Result<Server, Failure> {
    let proxy = &record.proxy;
    proxy.rules.check(endpoint)?;
    record.require()?;
    let scheme = if purpose == Purpose::Tunnel { "https" } else { "http" };
    let url = format!("{scheme}://{endpoint}/").parse().map_err(|_| Failure::Malformed)?;
    let via = proxy.upstreams.intercept(&url);
    let found = match (&endpoint.host, &via) {
        (Host::Address(address), _) => {
            check_not_a_registry(proxy, *address, endpoint.port, via.is_some()).await?;
            vec![*address]
        }
        (Host::Name(name), Some(_)) => {
            proxy.resolver.addresses(name, QUICK_RESOLVE_TIMEOUT).await.unwrap_or_default()
        }
        (Host::Name(name), None) => (proxy.resolver.addresses(name, RESOLVE_TIMEOUT).await)
            .map_err(|error| Failure::unreachable("its name could not be resolved", &error))?,
    };
    // The worker's proxy picks an address itself, so there all must be permitted.
    let addresses = permitted(record, &found, endpoint.port, via.is_some()).await?;
    let connected = async {
        match &via {
            Some(via) if purpose == Purpose::Tunnel => upstream::tunnel(via, endpoint).await,
            Some(via) => upstream::connect(via).await,
            None => {
                let (address, stream) = connect_any(&addresses, endpoint.port)
                    .await
                    .map_err(|error| Failure::unreachable("it could not be reached", &error))?;
                let _ = record.address.set(address);
                Ok(Box::new(stream) as Connection)
            }
        }
    };
    let connection = tokio::time::timeout(CONNECT_TIMEOUT, connected).await.map_err(|_| {
        Failure::Unreachable(format!("it did not answer within {} s", CONNECT_TIMEOUT.as_secs()))
    })??;
    Ok(Server {
        connection: record.follow(connection),
        proxy_login: via.map(|via| via.basic_auth().cloned()),
    })
}

/// A registry that is configured by name can be in a listed network.
async fn check_not_a_registry(
    proxy: &Proxy,
    address: IpAddr,
    port: u16,
    is_behind_proxy: bool,
) -> Result<(), Failure> {
    let timeout = if is_behind_proxy { QUICK_RESOLVE_TIMEOUT } else { RESOLVE_TIMEOUT };
    for found in join_all(
        proxy.rules.registry_names(port).map(|name| proxy.resolver.addresses(name, timeout)),
    )
    .await
    {
        match found {
            Ok(found) if found.iter().any(|found| found.to_canonical() == address) => {
                return Err(Refusal::Registry.into());
            }
            Err(error) if !is_behind_proxy => {
                return Err(Failure::unreachable(
                    "it could not be told from a package registry's address",
                    &error,
                ));
            }
            _ => {}
        }
    }
    Ok(())
}

async fn permitted(
    record: &Record,
    found: &[IpAddr],
    port: u16,
    needs_all: bool,
) -> Result<Vec<IpAddr>, Failure> {
    let rules = &record.proxy.rules;
    let own = match found.iter().any(|address| rules.depends_on_own(*address, port)) {
        true => [own_addresses().await?, engine_addresses(&record.proxy).await?].concat(),
        false => Vec::new(),
    };
    let mut permitted = Vec::new();
    let mut refused = None;
    for address in found {
        match rules.check_address(*address, port, &own) {
            Ok(()) => permitted.push(*address),
            Err(refusal) => refused = refused.or(Some((*address, refusal))),
        }
    }
    match refused {
        Some((address, refusal)) if needs_all || permitted.is_empty() => {
            let _ = record.address.set(address);
            Err(refusal.into())
        }
        _ => Ok(permitted),
    }
}

async fn own_addresses() -> Result<Vec<IpAddr>, Failure> {
    let interfaces = tokio::task::spawn_blocking(if_addrs::get_if_addrs)
        .await
        .map_err(io::Error::other)
        .flatten();
    let interfaces = interfaces.map_err(|error| {
        Failure::unreachable("the worker could not list its own addresses", &error)
    })?;
    Ok(interfaces.iter().map(if_addrs::Interface::ip).collect())
}

/// An engine trusts the worker's address, which is the one that the proxy connects from.
async fn engine_addresses(proxy: &Proxy) -> Result<Vec<IpAddr>, Failure> {
    let find = async || match tokio::task::spawn_blocking(proxy.find_engine).await? {
        Some(machine) => proxy.resolver.addresses(&machine, RESOLVE_TIMEOUT).await,
        None => Ok(Vec::new()),
    };
    proxy.engine_addresses.get_or_try_init(find).await.cloned().map_err(|error| {
        Failure::unreachable("it could not be told from the Docker engine's address", &error)
    })
}

async fn connect_any(addresses: &[IpAddr], port: u16) -> io::Result<(IpAddr, TcpStream)> {
    // The two families take turns, so that one that is broken cannot use up the attempts.
    let (first, second): (Vec<_>, Vec<_>) = addresses
        .iter()
        .partition(|address| Some(address.is_ipv4()) == addresses.first().map(IpAddr::is_ipv4));
    let in_turns =
        (0..MAX_ATTEMPTS).flat_map(|at| [first.get(at), second.get(at)]).flatten().copied();
    let attempts = Vec::from_iter(in_turns.take(MAX_ATTEMPTS).zip(0..).map(
        |(address, turn): (&IpAddr, u32)| {
            Box::pin(async move {
                if turn > 0 {
                    tokio::time::sleep(ATTEMPT_DELAY * turn).await;
                }
                Ok((*address, tuned(TcpStream::connect((*address, port)).await?)?))
            })
        },
    ));
    if attempts.is_empty() {
        return Err(io::ErrorKind::AddrNotAvailable.into());
    }
    select_ok(attempts).await.map(|(connected, _)| connected)
}

/// A quiet connection is never cut, so only probes find a server that has gone.
pub(super) fn tuned(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
    Ok(stream)
}

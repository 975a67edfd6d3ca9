//! A host and a port, in one spelling.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use url::Url;

use crate::text::pattern;

const MAX_NAME_BYTES: usize = 253;
/// Room for a name that is not yet in its ASCII form.
const MAX_WRITTEN_BYTES: usize = 1024;

/// Where a connection goes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Host {
    /// A domain name, in lower-case ASCII and with no last dot.
    Name(String),
    /// An address. An IPv4 one is never in its IPv6 form.
    Address(IpAddr),
}

impl Host {
    /// Reads a host as a URL has it, so `127.1` and `0x7f000001` are addresses.
    pub fn parse(written: &str) -> Option<Self> {
        // The parser would decode an escape, and a zone picks one of the worker's interfaces.
        if written.len() > MAX_WRITTEN_BYTES || written.contains('%') {
            return None;
        }
        Some(match url::Host::parse(written).ok()? {
            url::Host::Ipv4(address) => Self::Address(address.into()),
            url::Host::Ipv6(address) => Self::Address(address.to_canonical()),
            url::Host::Domain(name) => {
                let name = name.strip_suffix('.').unwrap_or(&name);
                let is_name = pattern!(r"^[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*$").is_match(name);
                (is_name && name.len() <= MAX_NAME_BYTES).then(|| Self::Name(name.into()))?
            }
        })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}

/// What a client asks to be connected to. It is shown as `host:port`, which is safe in any text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    /// The host.
    pub host: Host,
    /// The port, which is not 0.
    pub port: u16,
}

impl Endpoint {
    /// Reads `host:port`, or with a `default_port`, also `host`.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Option<Self> {
        let (host, port) = split_port(authority)?;
        Some(Self { host: Host::parse(host)?, port: port.or(default_port)? })
    }

    /// Where `url` leads.
    pub fn of(url: &Url) -> Option<Self> {
        Some(Self { host: Host::parse(url.host_str()?)?, port: url.port_or_known_default()? })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Name(name) => write!(formatter, "{name}:{}", self.port),
            Host::Address(address) => SocketAddr::new(*address, self.port).fmt(formatter),
        }
    }
}

/// Splits off a port, if there is one. An IPv6 host keeps its brackets.
pub(super) fn split_port(written: &str) -> Option<(&str, Option<u16>)> {
    let parts = pattern!(r"^(\[[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?$").captures(written)?;
    let port = parts.get(2).map(|port| port.as_str().parse::<std::num::NonZeroU16>());
    Some((parts.get(1)?.as_str(), port.transpose().ok()?.map(u16::from)))
}

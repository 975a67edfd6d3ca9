//! The egress proxy's verdicts. They are pure: the proxy resolves and dials.

use std::net::IpAddr;

use ipnet::IpNet;

use super::addresses::{is_private, is_special};
use super::endpoint::{Endpoint, Host, split_port};
use crate::config::{Egress, Policy, Settings};
use crate::policy::{Claim, Standing};
use crate::text;

const MAX_ENTRY_CHARS: usize = 300;
/// Of AWS and most others, of Azure, and of Alibaba.
const METADATA: &str = "169.254.169.254 169.254.170.2 fd00:ec2::254 168.63.129.16 100.100.100.200";

/// Why a connection is not permitted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// No entry has its host.
    #[error("it is not in the profile's network_allow")]
    NotListed,
    /// There is no list.
    #[error("the sandbox has no network")]
    NoNetwork,
    /// Only the gateway answers.
    #[error(
        "the sandbox has no network, and only packages can be fetched, from the operator's indexes"
    )]
    NotAnIndex,
    /// An entry has its host, with another port.
    #[error("the profile's network_allow has that host only with another port")]
    OtherPort,
    /// Its address needs a listed network.
    #[error(
        "its address is private, special or the worker's own, and no network in the profile's network_allow covers it"
    )]
    SpecialAddress,
    /// Egress is open, but only to the internet.
    #[error("its address is private or the worker's own, and a sandbox reaches only public ones")]
    PrivateAddress,
    /// It would go round the gateway.
    #[error("it is a package registry, which only the install tools may use")]
    Registry,
    /// The gateway answers for its host, and has nothing at that path.
    #[error("it is a package registry, of which only packages' pages and files are served")]
    NotAPackage,
    /// The client broke off the handshake with the gateway.
    #[error(
        "only the gateway answers there, and the client did not take its certificate, which is in $SSL_CERT_FILE"
    )]
    Untrusted,
    /// The client broke off the handshake at a secret's host.
    #[error(
        "the proxy ends TLS for a host that has a secret, and the client did not take its certificate, which is in $SSL_CERT_FILE"
    )]
    UntrustedForSecret,
    /// The client asked a secret's host for a protocol whose replies cannot be read.
    #[error(
        "a host that has a secret takes only HTTP/1.1 requests, and no WebSocket, gRPC or other use of HTTP/2"
    )]
    OnlyHttp1,
    /// TLS was meant for another host.
    #[error("the TLS server name was missing, or was not that host")]
    ServerName,
    /// What was sent in place of TLS's first message.
    #[error("the client did not begin with a ClientHello of TLS 1.2 or later")]
    NotTls,
    /// A request in a tunnel was meant for another host.
    #[error("a request's Host header was not that host")]
    HostHeader,
}

#[derive(Debug, Clone)]
enum Hosts {
    Name(String),
    /// The names that end with this, which starts with a dot.
    Below(String),
    Network(IpNet),
}

#[derive(Debug, Clone)]
pub(super) struct AllowedHost {
    pub written: String,
    hosts: Hosts,
    port: Option<u16>,
}

fn network(written: &str) -> Option<IpNet> {
    written.parse().or_else(|_| written.parse::<IpAddr>().map(IpNet::from)).ok()
}

impl AllowedHost {
    /// The error is how to write it instead.
    pub fn parse(written: &str) -> Result<Self, &'static str> {
        const FORMS: &str = "write a name, *.name, an address or a CIDR, with :port if you wish, and no scheme or path";
        let (hosts, port) = match network(written) {
            Some(_) => (written, None),
            None => split_port(written).ok_or(FORMS)?,
        };
        let unbracketed = hosts.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let name = |written| match Host::parse(written) {
            Some(Host::Name(name)) => Ok(name),
            _ => Err(FORMS),
        };
        let hosts = match (network(unbracketed.unwrap_or(hosts)), hosts.strip_prefix("*.")) {
            (Some(network), _) => Hosts::Network(network),
            (None, None) => Hosts::Name(name(hosts)?),
            (None, Some(parent)) => match name(parent)? {
                parent if parent.contains('.') => Hosts::Below(format!(".{parent}")),
                _ => return Err("a wildcard needs two labels after it, as in *.example.com"),
            },
        };
        Ok(Self { written: written.into(), hosts, port })
    }

    fn has_host(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Name(listed), Host::Name(name)) => listed == name,
            (Hosts::Below(parent), Host::Name(name)) => name.ends_with(parent),
            (Hosts::Network(network), Host::Address(address)) => network.contains(address),
            _ => false,
        }
    }

    pub fn is_a_range(&self) -> bool {
        matches!(self.hosts, Hosts::Network(network) if network.prefix_len() < network.max_prefix_len())
    }

    /// Whether some endpoint is in both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let covers = |wide: &Hosts, narrow: &Hosts| match (wide, narrow) {
            (Hosts::Name(wide), Hosts::Name(narrow)) => wide == narrow,
            (Hosts::Below(parent), Hosts::Name(name) | Hosts::Below(name)) => {
                name.ends_with(parent)
            }
            (Hosts::Network(wide), Hosts::Network(narrow)) => wide.contains(narrow),
            _ => false,
        };
        (covers(&self.hosts, &other.hosts) || covers(&other.hosts, &self.hosts))
            && self.port.zip(other.port).is_none_or(|(own, other)| own == other)
    }

    pub fn has(&self, endpoint: &Endpoint) -> bool {
        self.has_host(&endpoint.host) && self.port.is_none_or(|port| port == endpoint.port)
    }

    /// Whether it opens `address` though that is special. `0.0.0.0/0` means only the internet.
    fn opens(&self, address: IpAddr) -> bool {
        matches!(self.hosts, Hosts::Network(network) if network.prefix_len() > 0 && network.contains(&address))
    }
}

/// What the proxy permits under one policy.
#[derive(Debug, Clone, Default)]
pub struct EgressRules {
    /// Whether any public host is permitted, as under `network_egress: allow`.
    pub permits_internet: bool,
    /// Why nothing at all is permitted, if that is so.
    closed: Option<Refusal>,
    /// Whether installs are permitted, but only by the install tools.
    pub has_only_install_tools: bool,
    entries: Vec<AllowedHost>,
    registries: Vec<Endpoint>,
    /// What is wrong with the list, with remedies. The proxy permits nothing on account of those.
    pub problems: Vec<String>,
}

impl EgressRules {
    /// The rules of `policy`, beside the registries of `settings`.
    pub fn new(policy: &Policy, settings: &Settings) -> Self {
        if policy.network_egress == Egress::Allow {
            return Self { permits_internet: true, ..Self::default() };
        }
        let has_only_install_tools =
            policy.watches_installers(settings) && !policy.serves_commands();
        let mut rules = Self { has_only_install_tools, ..Self::default() };
        if policy.network_egress == Egress::Deny {
            let reason =
                if has_only_install_tools { Refusal::NoNetwork } else { Refusal::NotAnIndex };
            return Self { closed: Some(reason), ..rules };
        }
        for written in
            policy.network_allow.iter().map(|entry| entry.trim()).filter(|entry| !entry.is_empty())
        {
            match AllowedHost::parse(written) {
                Ok(entry) => rules.entries.push(entry),
                Err(remedy) if written.contains('@') => {
                    rules.problems.push(format!("a network_allow entry has a login; {remedy}"));
                }
                Err(remedy) => rules.problems.push(format!(
                    "network_allow entry {} is not valid; {remedy}",
                    text::quote(written, MAX_ENTRY_CHARS)
                )),
            }
        }
        for (ecosystem, registries) in &settings.package_registries {
            let indexes = registries
                .as_slice()
                .iter()
                .flat_map(|index| [Some(index.clone()), index.dates_from()]);
            let endpoints = indexes.flatten().filter_map(|index| Endpoint::of(&index.url().ok()?));
            // A site on one of the web's two ports is usually on the other too.
            let on_both = |endpoint: Endpoint| {
                let other =
                    [(80, 443), (443, 80)].into_iter().find(|(port, _)| *port == endpoint.port);
                let other = other.map(|(_, port)| Endpoint { port, ..endpoint.clone() });
                std::iter::once(endpoint).chain(other)
            };
            for registry in endpoints.flat_map(on_both) {
                let reaches =
                    |entry: &&AllowedHost| entry.has(&registry) && rules.is_open(&registry, &[]);
                rules.problems.extend(rules.entries.iter().find(reaches).map(|entry| {
                    format!(
                        "network_allow entry {:?} covers {registry} of package_registries.{}, which sandboxes must \
                         reach only through the gateway; narrow the entry, or remove it",
                        entry.written,
                        text::name(ecosystem),
                    )
                }));
                rules.registries.push(registry);
            }
        }
        rules
    }

    /// Rules that refuse every connection, for that `reason`.
    pub fn closed(reason: Refusal) -> Self {
        Self { closed: Some(reason), ..Self::default() }
    }

    /// Whether `endpoint` is listed. Only then may its name be resolved.
    pub fn check(&self, endpoint: &Endpoint) -> Result<(), Refusal> {
        if let Some(reason) = self.closed {
            Err(reason)
        } else if self.registries.contains(endpoint) {
            Err(Refusal::Registry)
        } else if self.permits_internet || self.entries.iter().any(|entry| entry.has(endpoint)) {
            Ok(())
        } else if self.entries.iter().any(|entry| entry.has_host(&endpoint.host)) {
            Err(Refusal::OtherPort)
        } else {
            Err(Refusal::NotListed)
        }
    }

    /// Whether a listed endpoint may be dialled at `address`. `own` are the worker's addresses.
    pub fn check_address(&self, address: IpAddr, port: u16, own: &[IpAddr]) -> Result<(), Refusal> {
        let endpoint = Endpoint { host: Host::Address(address.to_canonical()), port };
        if self.permits_internet {
            let address = address.to_canonical();
            if is_private(address) || own.contains(&address) {
                Err(Refusal::PrivateAddress)
            } else {
                Ok(())
            }
        } else if self.registries.contains(&endpoint) {
            Err(Refusal::Registry)
        } else if self.is_open(&endpoint, own) {
            Ok(())
        } else {
            Err(Refusal::SpecialAddress)
        }
    }

    /// Whether [`EgressRules::check_address`] needs the worker's addresses, which are slow to list.
    pub fn depends_on_own(&self, address: IpAddr, port: u16) -> bool {
        self.check_address(address, port, &[])
            != self.check_address(address, port, &[address.to_canonical()])
    }

    fn is_open(&self, endpoint: &Endpoint, own: &[IpAddr]) -> bool {
        let Host::Address(address) = endpoint.host else { return true };
        !(is_special(address) || own.contains(&address))
            || self.entries.iter().any(|entry| entry.opens(address) && entry.has(endpoint))
    }

    /// The names of the registries at `port`, whose addresses a listed network may cover.
    pub fn registry_names(&self, port: u16) -> impl Iterator<Item = &str> {
        self.registries.iter().filter_map(move |registry| match &registry.host {
            Host::Name(name) if registry.port == port => Some(name.as_str()),
            _ => None,
        })
    }

    pub(super) fn permits_any_of(&self, hosts: &AllowedHost) -> bool {
        self.permits_internet || self.entries.iter().any(|entry| entry.overlaps(hosts))
    }

    /// Whether it permits nothing.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && !self.permits_internet
    }

    /// Whether it permits any address on the internet, and so any registry's.
    pub fn has_every_address(&self) -> bool {
        self.permits_internet
            || self.entries.iter().any(
                |entry| matches!(entry.hosts, Hosts::Network(network) if network.prefix_len() == 0),
            )
    }

    /// What `check` says that the list leaves open.
    pub fn claims(&self) -> Vec<Claim> {
        let listed =
            Vec::from_iter(self.entries.iter().map(|entry| entry.written.as_str())).join(", ");
        let reach = (!listed.is_empty())
            .then(|| format!("a sandbox can send anything to [{listed}], and run any code that it gets from there"));
        let places = [
            ("127.0.0.0/8 0.0.0.0 ::1 ::", "the worker's own loopback"),
            (METADATA, "a cloud's metadata service"),
        ];
        let opened = places.into_iter().filter_map(|(networks, what)| {
            let overlaps = |entry: &&AllowedHost| {
                networks.split(' ').filter_map(network).any(|place| {
                    entry.opens(place.addr())
                        || matches!(entry.hosts, Hosts::Network(listed) if place.contains(&listed))
                })
            };
            Some(format!(
                "network_allow entry {:?} opens {what}",
                self.entries.iter().find(overlaps)?.written
            ))
        });
        reach.into_iter().chain(opened).map(|text| Claim::new(Standing::Open, text)).collect()
    }
}

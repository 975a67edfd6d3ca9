//! An egress allowlist: what its entries mean, and which connections it permits.

mod addresses;
mod endpoint;
mod rules;
mod secrets;

use std::net::IpAddr;

use ipnet::IpNet;

pub use self::addresses::{is_private, private_networks};
pub use self::endpoint::{Endpoint, Host};
pub use self::rules::{EgressRules, Refusal};
pub use self::secrets::SecretRule;
use super::Gap;
use crate::config::{Egress, Policy, Settings};

/// What a sandbox may connect to, in the two kinds of entry that a backend's own firewall treats differently.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Allowlist {
    /// Networks, with a bare address as a network of one.
    pub networks: Vec<IpNet>,
    /// Everything else.
    pub domains: Vec<String>,
}

impl Policy {
    /// The entries of `network_allow`. Unless egress is an allowlist, there are none.
    pub fn allowlist(&self) -> Allowlist {
        let mut allowed = Allowlist::default();
        for entry in self.network_allow.iter().filter(|_| self.network_egress == Egress::Allowlist)
        {
            let entry = entry.trim();
            match entry.parse::<IpNet>().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)) {
                Ok(network) => allowed.networks.push(network.trunc()),
                Err(_) if entry.is_empty() => {}
                Err(_) => allowed.domains.push(entry.to_owned()),
            }
        }
        allowed
    }

    /// Whether installers that a command or code starts get the gateway.
    pub fn serves_commands(&self) -> bool {
        self.network_egress != Egress::Allow
            && self.package_install.as_ref().is_some_and(|install| install.commands == Some(true))
    }

    /// Whether such installers meet the proxy, which serves them or says what to use in their place.
    pub fn watches_installers(&self, settings: &Settings) -> bool {
        let mut permitted = self.package_install.iter().flat_map(|install| &install.ecosystems);
        self.network_egress != Egress::Allow && permitted.any(|name| settings.has_gateway(name))
    }

    /// Whether a container under this policy gets the egress proxy. One that has secrets does, even beside a network.
    pub fn uses_proxy(&self, settings: &Settings) -> bool {
        self.needs_proxy(settings)
            || (self.network_egress != Egress::Deny && !settings.secrets.is_empty())
    }

    /// Whether the proxy is to be its way out, in the place of a network.
    pub fn needs_proxy(&self, settings: &Settings) -> bool {
        if self.network_egress == Egress::Allow {
            let has_runner = settings.resident_runner && settings.attach_to().is_none();
            return settings.proxies_open_egress && has_runner && settings.network.is_none();
        }
        if self.watches_installers(settings)
            && settings.can_limit_egress()
            && settings.attach_to().is_none()
        {
            return settings.resident_runner;
        }
        let is_wanted = match settings.network_policy {
            // A NetworkPolicy holds a list of networks by itself, and a proxy would come between them and the pod.
            Some(_) => settings.can_limit_egress() && !self.allowlist().domains.is_empty(),
            None => true,
        };
        self.network_egress == Egress::Allowlist
            && is_wanted
            && Gap::without_proxy(settings, self).is_empty()
    }
}

impl Gap {
    /// Why the egress proxy cannot serve a container that has an allowlist.
    pub fn without_proxy(settings: &Settings, policy: &Policy) -> Vec<Self> {
        let (case, remedy) = match settings.attach_to() {
            _ if policy.network_egress != Egress::Allowlist => return Vec::new(),
            Some(_) => (
                "in an attach_to target",
                "use 'deny' or 'allow', or on Kubernetes list only networks",
            ),
            None if !settings.resident_runner => {
                ("without the runner", "remove resident_runner: false")
            }
            None => return Vec::new(),
        };
        vec![Self {
            problem: format!("the provider cannot enforce a network egress allowlist {case}"),
            remedy,
        }]
    }
}

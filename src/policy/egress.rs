//! An egress allowlist, sorted into the two kinds of entry that backends treat differently.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::config::{Egress, Policy};

/// What a sandbox may connect to.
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
}

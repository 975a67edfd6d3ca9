//! The files and variables with which a sandbox's programs trust its proxy, and its installers find the gateway.

use sha2::{Digest, Sha256};

use crate::egress::{Authority, trust_variables};
use crate::gateway::Addresses;

#[derive(Clone, Default)]
pub struct Setup {
    pub variables: Vec<(String, String)>,
    /// What `setup_files.py` takes.
    pub arguments: Vec<String>,
}

impl Setup {
    /// With no `addresses`, installers get no gateway.
    pub fn new(
        addresses: Option<&Addresses>,
        authority: &Authority,
        permits_scripts: bool,
    ) -> Self {
        let all_told = || addresses.into_iter().flat_map(Addresses::told);
        // Named by what is in it, so that no worker uses another's files. Every sandbox can write there, and run what it wrote.
        let told = Vec::from_iter(all_told().map(|(_, url)| url.as_str()));
        let digest = hex::encode(Sha256::digest(format!(
            "{} {told:?} {permits_scripts}",
            authority.public_key()
        )));
        let folder = format!("/tmp/.ak-gateway-1-{}", digest.get(..16).unwrap_or_default());
        let mut variables = Vec::from(trust_variables(&format!("{folder}/bundle.pem")));
        let mut arguments = vec![folder.clone(), "ca.pem".into(), authority.certificate()];
        // wget takes no variable for its authorities.
        variables.push(("WGETRC".into(), format!("{folder}/wgetrc")));
        arguments.extend(["wgetrc".into(), format!("ca_certificate = {folder}/bundle.pem\n")]);
        for (ecosystem, address) in all_told() {
            let own = ecosystem.tooling().command_setup(address, permits_scripts, &folder);
            variables.extend(own.variables);
            arguments.extend(own.files.into_iter().flat_map(<[String; 2]>::from));
        }
        Self { variables, arguments }
    }
}

//! The network of containers that connect directly. It reaches the outside, and carries nothing from one container to another.

use std::collections::HashMap;

use bollard::models::{Network, NetworkConnectRequest, NetworkCreateRequest};

use super::engine::{Engine, Fault};
use super::facts::Facts;
use crate::config::Settings;
use crate::providers::container::SANDBOX_LABEL;

/// All deployments on an engine share it, since an engine has addresses for only about thirty networks.
pub(super) const NAME: &str = Settings::OWN_NETWORK;
const INTER_CONTAINER: &str = "com.docker.network.bridge.enable_icc";
const MTU: &str = "com.docker.network.driver.mtu";

/// The `NetworkMode` that keeps a container apart from all others.
pub(super) async fn mode(engine: &Engine, facts: &Facts) -> Result<String, Fault> {
    match (facts.is_podman, facts.is_rootless) {
        (false, _) => find_or_make(engine).await,
        // Podman's bridges cannot stop traffic between containers, so each gets a network stack of its own.
        (true, true) => Ok("pasta".into()),
        (true, false) => Ok("slirp4netns".into()),
    }
}

/// Puts a container on network `name`.
pub(super) async fn join(engine: &Engine, id: &str, name: &str) -> Result<(), Fault> {
    let network = if name == NAME { find_or_make(engine).await? } else { name.to_owned() };
    let request = NetworkConnectRequest { container: id.to_owned(), endpoint_config: None };
    match engine.call(engine.api().connect_network(&network, request)).await {
        // Another worker has done so.
        Err(Fault::Refused(_, cause)) if cause.contains("already") => Ok(()),
        joined => joined,
    }
}

fn option<'a>(network: &'a Network, name: &str) -> Option<&'a String> {
    network.options.as_ref()?.get(name)
}

/// The network's id. Its name will not do, since an old engine lets two workers each make one of that name.
async fn find_or_make(engine: &Engine) -> Result<String, Fault> {
    let mut refusal = None;
    loop {
        let all = engine.call(engine.api().list_networks(None)).await?;
        let named = |name| all.iter().filter(move |network| network.name.as_deref() == Some(name));
        if let Some(network) = named(NAME).min_by_key(|network| (&network.created, &network.id)) {
            return match option(network, INTER_CONTAINER).map(String::as_str) {
                Some("false") => Ok(network.id.clone().unwrap_or_else(|| NAME.into())),
                _ => Err(Fault::Unreachable(format!(
                    "the network '{NAME}' lets containers reach each other; remove it, or name a network of yours under docker.network"
                ))),
            };
        } else if let Some(refusal) = refusal {
            return Err(Fault::Unreachable(format!(
                "the network '{NAME}' could not be made ({refusal}); let the worker make networks, or name one under docker.network"
            )));
        }
        // A new network does not get the size of packet that the engine is set up with.
        let mtu =
            named("bridge").find_map(|bridge| Some((MTU.to_owned(), option(bridge, MTU)?.clone())));
        let request = NetworkCreateRequest {
            name: NAME.into(),
            driver: Some("bridge".into()),
            options: Some(HashMap::from_iter(
                mtu.into_iter().chain([(INTER_CONTAINER.into(), "false".into())]),
            )),
            labels: Some([(SANDBOX_LABEL.into(), "true".into())].into()),
            ..NetworkCreateRequest::default()
        };
        // If another worker was quicker, the next look finds its network.
        refusal = Some(match engine.call(engine.api().create_network(request)).await {
            Ok(_) => "it was removed at once".into(),
            Err(fault) => fault.to_string(),
        });
    }
}

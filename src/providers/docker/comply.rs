//! Compares a real container with its limits, and tightens what the engine can change in place.

use bollard::models::{
    ContainerInspectResponse, ContainerUpdateBody, HostConfig, NetworkDisconnectRequest,
};

use super::engine::{Engine, Fault};
use super::facts::Facts;
use super::network;
use super::spec::HARDENED_LABEL;
use crate::config::Settings;
use crate::providers::container::{
    Limits, MEBIBYTE, Observed, POLL_INTERVAL, SANDBOX_LABEL, Shortfall, WORKSPACE,
};
use crate::providers::lease::{LEASE_KEY, Lease};
use crate::text::pattern;

/// A container as the engine describes it.
pub(super) struct Described {
    pub found: ContainerInspectResponse,
    host: HostConfig,
}

impl Described {
    pub fn new(mut found: ContainerInspectResponse) -> Self {
        Self { host: found.host_config.take().unwrap_or_default(), found }
    }

    pub fn user(&self) -> &str {
        self.found.config.as_ref().and_then(|config| config.user.as_deref()).unwrap_or_default()
    }

    pub fn is_read_only(&self) -> bool {
        self.host.readonly_rootfs == Some(true)
    }

    /// Whether we made it, or the host did, which gives its containers no label.
    pub fn is_a_sandbox(&self) -> bool {
        self.found.config.as_ref().is_some_and(|config| {
            config.labels.as_ref().is_some_and(|labels| labels.contains_key(SANDBOX_LABEL))
                || (config.cmd.as_deref().is_some_and(|cmd| cmd == ["sleep", "infinity"])
                    && config.working_dir.as_deref() == Some(WORKSPACE))
        })
    }

    /// The options of the workspace's tmpfs, if it is one.
    pub fn workspace_tmpfs(&self) -> Option<&String> {
        self.host.tmpfs.as_ref()?.get(WORKSPACE)
    }

    /// Whether its workspace is the volume that we give a container with a read-only root.
    pub fn has_workspace_volume(&self) -> bool {
        self.is_read_only() && self.image_volumes().contains(&WORKSPACE)
    }

    pub fn lease(&self) -> Option<Lease> {
        Lease::parse(self.found.config.as_ref()?.labels.as_ref()?.get(LEASE_KEY)?.as_bytes())
    }

    /// Whether it is on our network.
    pub fn is_apart(&self) -> bool {
        self.networks().any(|name| name == network::NAME)
    }

    /// Whether it has one of Podman's network stacks to itself.
    fn has_own_stack(&self) -> bool {
        self.host
            .network_mode
            .as_deref()
            .is_some_and(|mode| pattern!(r"^(slirp4netns|pasta)").is_match(mode))
    }

    fn networks(&self) -> impl Iterator<Item = &String> {
        let joined = self
            .found
            .network_settings
            .iter()
            .flat_map(|settings| settings.networks.iter().flatten());
        joined.map(|(name, _)| name).filter(|name| *name != "none")
    }

    /// Whether it is stopped, and the engine would put it back on its default network.
    fn would_reconnect(&self) -> bool {
        self.host.network_mode.as_deref() != Some("none")
            && self.found.state.as_ref().is_some_and(|state| state.running != Some(true))
    }

    /// When it was last started, if it had run before that.
    pub fn restarted_at(&self) -> Option<&String> {
        let state = self.found.state.as_ref()?;
        let finished: jiff::Timestamp = state.finished_at.as_ref()?.parse().ok()?;
        state.started_at.as_ref().filter(|_| finished > jiff::Timestamp::UNIX_EPOCH)
    }

    /// The folders that its image declares as volumes, and that no tmpfs covers.
    pub fn image_volumes(&self) -> Vec<&str> {
        let mounts = self.found.mounts.iter().flatten().filter(|mount| mount.name.is_some());
        let is_covered =
            |path: &str| self.host.tmpfs.iter().flatten().any(|(tmpfs, _)| tmpfs == path);
        mounts
            .filter_map(|mount| mount.destination.as_deref())
            .filter(|path| !is_covered(path))
            .collect()
    }

    /// Whether it uses another's network, which it cannot be taken off.
    fn shares_a_network(&self) -> bool {
        self.host.network_mode.as_deref().is_some_and(|mode| {
            pattern!(r"^(host$|container:|ns:|slirp4netns|pasta)").is_match(mode)
        })
    }

    /// Podman lists what a container dropped by name, so the label says what it was made with.
    fn drops_every_capability(&self) -> bool {
        let labels = self.found.config.as_ref().and_then(|config| config.labels.as_ref());
        self.host.cap_drop.iter().flatten().any(|name| {
            name.eq_ignore_ascii_case("all")
                || labels.is_some_and(|labels| labels.contains_key(HARDENED_LABEL))
        })
    }

    pub fn shortfalls(&self, limits: &Limits) -> Vec<Shortfall> {
        let host = &self.host;
        let set = |amount: Option<i64>| amount.filter(|amount| *amount > 0);
        let has = |list: &Option<Vec<String>>, test: &dyn Fn(&str) -> bool| {
            list.iter().flatten().any(|entry| test(entry))
        };
        let by_quota = set(host.cpu_quota)
            .map(|quota| quota as f64 / set(host.cpu_period).unwrap_or(100_000) as f64);
        limits.shortfalls(&Observed {
            runtime_class: None,
            // An allowlist with no proxy is a gap of the whole backend, and is reported as that.
            holds_egress: limits.has_network
                || (!self.shares_a_network()
                    && !self.would_reconnect()
                    && self.networks().next().is_none()),
            has_neighbours: !self.has_own_stack()
                && (self.shares_a_network() || self.networks().any(|name| name != network::NAME)),
            is_offline: !self.shares_a_network() && self.networks().next().is_none(),
            is_ending: false,
            cpu: set(host.nano_cpus).map(|nanos| nanos as f64 / 1e9).or(by_quota),
            memory_bytes: set(host.memory),
            pids: set(host.pids_limit),
            is_read_only: self.is_read_only(),
            is_non_root: !Settings::is_root(self.user()),
            is_unprivileged: host.privileged != Some(true)
                && !has(&host.cap_add, &|_| true)
                && self.drops_every_capability()
                && has(&host.security_opt, &|option| {
                    pattern!(r"^no-new-privileges([:=]true)?$").is_match(option)
                }),
            workspace_bytes: self.workspace_tmpfs().and_then(|options| tmpfs_bytes(options)),
        })
    }

    /// Changes what can be changed. Returns whether a new container is needed for the rest.
    pub async fn tighten(
        &self,
        engine: &Engine,
        id: &str,
        limits: &Limits,
        shortfalls: &[Shortfall],
        facts: &Facts,
    ) -> Result<bool, Fault> {
        let lacks = |shortfall| shortfalls.contains(&shortfall);
        let must_disconnect = lacks(Shortfall::Egress) || lacks(Shortfall::Isolation);
        // First, so that nothing more leaves it even if it must then be replaced.
        for network in self.networks().filter(|_| must_disconnect && !self.shares_a_network()) {
            disconnect(engine, id, network).await?;
        }
        let can_move = !self.shares_a_network() && !facts.is_podman;
        if lacks(Shortfall::Network) && can_move {
            network::join(engine, id, network::NAME).await?;
            for other in self.networks().filter(|name| *name != network::NAME) {
                disconnect(engine, id, other).await?;
            }
        }
        let named = limits.named_network.as_deref().filter(|name| can_move && *name != "host");
        if let Some(name) = named.filter(|_| lacks(Shortfall::Connection)) {
            disconnect(engine, id, "none").await?;
            network::join(engine, id, name).await?;
        }
        let can_be_changed = |shortfall: &Shortfall| match shortfall {
            Shortfall::Egress | Shortfall::Isolation => !self.shares_a_network(),
            Shortfall::Network => can_move,
            Shortfall::Connection => named.is_some(),
            // A tmpfs keeps its size, and would no longer fit.
            Shortfall::Memory => self.workspace_tmpfs().is_none(),
            Shortfall::Cpu | Shortfall::Pids => true,
            Shortfall::ReadOnly
            | Shortfall::Lifetime
            | Shortfall::User
            | Shortfall::Hardened
            | Shortfall::Workspace
            | Shortfall::RuntimeClass
            | Shortfall::Paths => false,
        };
        if !shortfalls.iter().all(can_be_changed) {
            return Ok(true);
        }
        let memory =
            limits.memory_mb.map(|size| size * MEBIBYTE).filter(|_| lacks(Shortfall::Memory));
        let required = ContainerUpdateBody {
            memory,
            memory_swap: memory,
            nano_cpus: limits
                .cpu
                .filter(|_| lacks(Shortfall::Cpu))
                .map(|cores| (cores * 1e9) as i64),
            pids_limit: limits.pids.filter(|_| lacks(Shortfall::Pids)),
            ..ContainerUpdateBody::default()
        };
        // The engine refuses a memory limit that is below what the container already uses.
        match update(engine, id, required).await {
            Err(Fault::Refused(..)) => Ok(true),
            updated => updated.map(|()| false),
        }
    }

    /// Gives an older container the limits that new ones have by default, if the engine can.
    pub async fn add_defaults(&self, engine: &Engine, id: &str) {
        let memory = self.host.memory.filter(|memory| {
            *memory > 0 && self.host.memory_swap.is_some_and(|swap| swap > *memory)
        });
        let pids_limit =
            self.host.pids_limit.is_none_or(|pids| pids <= 0).then_some(Settings::DEFAULT_PIDS);
        let _ = update(
            engine,
            id,
            ContainerUpdateBody {
                memory,
                memory_swap: memory,
                pids_limit,
                ..ContainerUpdateBody::default()
            },
        )
        .await;
    }
}

/// Takes a container off a network. The engine refuses if another worker has done so, or is still at it.
pub(super) async fn disconnect(engine: &Engine, id: &str, network: &str) -> Result<(), Fault> {
    let mut attempts_left = 50;
    loop {
        let request = NetworkDisconnectRequest { container: id.to_owned(), force: Some(true) };
        match engine.call(engine.api().disconnect_network(network, request)).await {
            Err(Fault::Refused(..)) if attempts_left > 0 => attempts_left -= 1,
            disconnected => return disconnected,
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        if Described::new(engine.inspect(id).await?).networks().all(|joined| joined != network) {
            return Ok(());
        }
    }
}

async fn update(engine: &Engine, id: &str, body: ContainerUpdateBody) -> Result<(), Fault> {
    if body == ContainerUpdateBody::default() {
        Ok(())
    } else {
        engine.call(engine.api().update_container(id, body)).await
    }
}

fn tmpfs_bytes(options: &str) -> Option<i64> {
    let size = options
        .split(',')
        .filter_map(|option| option.strip_prefix("size="))
        .next_back()?
        .to_lowercase();
    let (_, [number, unit]) = pattern!(r"^([0-9]+)([kmg]?)$").captures(&size)?.extract();
    let shift = ["", "k", "m", "g"].iter().position(|known| *known == unit)?;
    number.parse::<i64>().ok()?.checked_mul(1 << (10 * shift)).filter(|bytes| *bytes > 0)
}

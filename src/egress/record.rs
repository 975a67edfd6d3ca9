//! One connection's event in the audit log.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde_json::json;
use tokio_util::io::{InspectReader, InspectWriter};
use tokio_util::task::AbortOnDropHandle;

use super::Proxy;
use super::failure::Failure;
use crate::audit::{self, AuditContext};
use crate::exec::Connection;
use crate::policy::egress::{Endpoint, Refusal};
use crate::sync::lock;

const USE_THE_TOOLS: &str = "an installer that a command starts cannot fetch packages, so call install_project for a project or a requirements file, and install_packages for named packages";
/// A connection that lasts this long also has an event while it is open, in case the worker is killed.
const LONG: Duration = Duration::from_secs(5);

/// Writes its event when it is dropped, so that it does however the connection ends.
pub(super) struct Record {
    pub proxy: Arc<Proxy>,
    /// `None` if the request named nothing that could be read.
    endpoint: Option<Endpoint>,
    /// The address that was dialled, or else one that was refused.
    pub address: OnceLock<IpAddr>,
    audit_context: AuditContext,
    id: uuid::Uuid,
    began: Instant,
    sent: AtomicU64,
    received: AtomicU64,
    failure: OnceLock<Failure>,
    /// The names of those that were sent on it.
    secrets: Mutex<BTreeSet<String>>,
    timer: OnceLock<AbortOnDropHandle<()>>,
}

impl Record {
    pub fn new(proxy: &Arc<Proxy>, endpoint: Option<Endpoint>) -> Arc<Self> {
        let (address, sent, received, failure, secrets, timer) = Default::default();
        let audit_context = lock(&proxy.audit_context).clone();
        let proxy = Arc::clone(proxy);
        let id = uuid::Uuid::new_v4();
        let began = Instant::now();
        Arc::new(Self {
            proxy,
            endpoint,
            address,
            audit_context,
            id,
            began,
            sent,
            received,
            failure,
            secrets,
            timer,
        })
    }

    /// Fails if the event could not be written.
    pub fn require(&self) -> Result<(), Failure> {
        self.audit_context
            .log
            .iter()
            .try_for_each(|log| log.require())
            .map_err(|_| Failure::Unrecorded)
    }

    /// Counts what passes on `server`, and lasts as long as that does.
    pub fn follow(self: &Arc<Self>, server: Connection) -> Connection {
        let reads = Arc::clone(self);
        let writes = Arc::clone(self);
        let record = Arc::downgrade(self);
        let timer = tokio::spawn(async move {
            tokio::time::sleep(LONG).await;
            record.upgrade().inspect(|record| record.write("open"));
        });
        drop(self.timer.set(AbortOnDropHandle::new(timer)));
        let server = InspectReader::new(server, move |bytes| {
            reads.received.fetch_add(bytes.len() as u64, Relaxed);
        });
        Box::new(InspectWriter::new(server, move |bytes| {
            writes.sent.fetch_add(bytes.len() as u64, Relaxed);
        }))
    }

    /// Notes `failure` for the log and for the agent, and gives its words.
    pub fn fail(&self, failure: &Failure) -> String {
        let to =
            self.endpoint.as_ref().map(|endpoint| format!(" to {endpoint}")).unwrap_or_default();
        let verb =
            if matches!(failure, Failure::Unreachable(_)) { "failed" } else { "was refused" };
        let text = format!("a connection{to} {verb}, since {failure}");
        self.proxy.notices.add(text.clone());
        let may_be_an_installer = matches!(
            failure,
            Failure::Refused(Refusal::NoNetwork | Refusal::NotListed | Refusal::Registry)
        );
        if may_be_an_installer && self.proxy.rules.has_only_install_tools {
            self.proxy.notices.add(USE_THE_TOOLS.into());
        }
        drop(self.failure.set(failure.clone()));
        text
    }

    /// Notes for the log that the server broke the connection off. The client sees that for itself.
    pub fn note_cut(&self, error: &(dyn std::error::Error + 'static)) {
        drop(self.failure.set(Failure::unreachable("it was cut short", error)));
    }

    pub fn note_secrets<'a>(&self, names: impl Iterator<Item = &'a str>) {
        lock(&self.secrets).extend(names.map(String::from));
    }

    fn write(&self, outcome: &str) {
        self.audit_context.write("egress", outcome, || {
            let mut fields = json!({
                "sandbox_id": audit::name(&self.proxy.sandbox_id),
                "connection": self.id.simple().to_string(),
                "host": self.endpoint.as_ref().map(|endpoint| endpoint.host.to_string()),
                "port": self.endpoint.as_ref().map(|endpoint| endpoint.port),
                "address": self.address.get(),
                "bytes_sent": self.sent.load(Relaxed),
                "bytes_received": self.received.load(Relaxed),
                "seconds": self.began.elapsed().as_millis() as f64 / 1e3,
                "reason": self.failure.get().map(Failure::to_string),
            });
            let secrets = lock(&self.secrets);
            if let Some(fields) = fields.as_object_mut().filter(|_| !secrets.is_empty()) {
                fields.insert("secrets".into(), json!(*secrets));
            }
            fields
        });
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let unfailed = if self.timer.get().is_some() { "succeeded" } else { "cancelled" };
        self.write(self.failure.get().map_or(unfailed, Failure::outcome));
    }
}

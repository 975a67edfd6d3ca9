//! The certificate authority by which the proxy answers under the name of a registry, or of a secret's host. Only sandboxes trust it.

use std::sync::Arc;
use std::time::Duration;

use jiff::{Timestamp, ToSpan};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;

use crate::error::{Error, ErrorCode, Result};
use crate::policy::egress::Host;

pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// The first byte of TLS.
pub(super) const HANDSHAKE: u8 = 22;

/// A sandbox chooses the hosts.
const MAX_SERVERS: u64 = 128;
const SERVER_LIFE: Duration = Duration::from_secs(3600);

/// Its key never enters a sandbox.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// Of every server's certificate.
    server_key: KeyPair,
    /// By host. One that is used again needs no signature, and lets its clients resume their sessions.
    servers: moka::sync::Cache<String, Arc<ServerConfig>>,
}

fn failed(error: impl std::fmt::Display) -> Error {
    ErrorCode::Internal.error(format!("could not make a certificate for the gateway: {error}"))
}

/// The parameters of a certificate that is valid from yesterday, for a sandbox whose clock is behind, for that many `days`.
fn parameters(common_name: &str, names: Vec<String>, days: i64) -> Result<CertificateParams> {
    let day = |days: i64| {
        let date =
            jiff::tz::Offset::UTC.to_datetime(Timestamp::now()).date().saturating_add(days.days());
        rcgen::date_time_ymd(date.year().into(), date.month() as u8, date.day() as u8)
    };
    let mut parameters = CertificateParams::new(names).map_err(failed)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    (parameters.not_before, parameters.not_after) = (day(-1), day(days));
    Ok(parameters)
}

impl Authority {
    /// A new private key, in PEM.
    pub fn new_key() -> Result<String> {
        Ok(KeyPair::generate().map_err(failed)?.serialize_pem())
    }

    /// The authority of `key`. What one worker's signs, the certificate of another's with the same key verifies.
    pub fn new(key: &str) -> Result<Self> {
        let mut own = parameters("ak-sandbox gateway", Vec::new(), 3650)?;
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::from_pem(key).map_err(failed)?;
        Ok(Self {
            issuer: CertifiedIssuer::self_signed(own, key).map_err(failed)?,
            server_key: KeyPair::generate().map_err(failed)?,
            servers: moka::sync::Cache::builder()
                .max_capacity(MAX_SERVERS)
                .time_to_live(SERVER_LIFE)
                .build(),
        })
    }

    /// What it has in common with other workers' of the same key, in PEM.
    pub fn public_key(&self) -> String {
        self.issuer.key().public_key_pem()
    }

    /// Its certificate, in PEM.
    pub fn certificate(&self) -> String {
        self.issuer.pem()
    }

    pub(super) fn server_config(&self, host: &Host) -> Result<Arc<ServerConfig>> {
        self.servers
            .try_get_with(host.to_string(), || self.new_server(host))
            .map_err(|error| Error::clone(&error))
    }

    fn new_server(&self, host: &Host) -> Result<Arc<ServerConfig>> {
        let mut leaf = parameters("ak-sandbox registry", vec![host.to_string()], 30)?;
        // Python verifies strictly from 3.13, and then needs this.
        leaf.use_authority_key_identifier_extension = true;
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.serial_number = Some(uuid::Uuid::new_v4().as_bytes().to_vec().into());
        let certificate = leaf.signed_by(&self.server_key, &self.issuer).map_err(failed)?;
        let key = PrivatePkcs8KeyDer::from(self.server_key.serialize_der());
        let config = ServerConfig::builder_with_provider(crate::tls::provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder.with_no_client_auth().with_single_cert(vec![certificate.into()], key.into())
            });
        config.map(Arc::new).map_err(failed)
    }
}

//! What `state_dir` has, for the command line: the sandboxes, and the revoked packages.

use std::path::PathBuf;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use pyo3::prelude::*;
use serde::Serialize;

use super::runtime::Pythonized;
use crate::config::PackageList;
use crate::ecosystems::{self, Ecosystem};
use crate::error::{ErrorCode, Result};
use crate::session::RECALL_DELAY;
use crate::state::{Inventory, Owner, Package, Revocation, SandboxRecord};
use crate::text;

const IN_A_PURL: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

#[derive(Serialize)]
pub(super) struct Listed {
    id: String,
    state: &'static str,
    provider: String,
    deployment: String,
    profile: String,
    image: Option<String>,
    owner: Option<Owner>,
    used_at: jiff::Timestamp,
    packages: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    ecosystem: String,
    name: String,
    version: String,
    purl: Option<String>,
    hash: String,
    folder: String,
    index: String,
    by_command: bool,
    revoked: bool,
}

impl Line {
    fn new(package: Package, revoked: &PackageList) -> Self {
        let Package { ecosystem, name, version, hash, folder, index, by_command, .. } = package;
        let known = ecosystems::named(&ecosystem);
        let purl = known.map(|known| {
            let [name, version] =
                [&name, &version].map(|part| utf8_percent_encode(part, IN_A_PURL));
            format!("pkg:{}/{name}@{version}", known.purl_type())
        });
        let revoked =
            known.is_some_and(|known| revoked.denies(known, &name, Some(&version)).is_some());
        Self { ecosystem, name, version, purl, hash, folder, index, by_command, revoked }
    }
}

/// The sandboxes, and how many records could not be read. With `wanted`, as `deny` would write it, only its releases are listed.
#[pyfunction]
pub(super) fn inventory(
    py: Python<'_>,
    state_dir: PathBuf,
    wanted: Option<String>,
) -> Result<Pythonized<(Vec<Listed>, usize)>> {
    let filters = wanted.as_ref().map(|wanted| {
        let read = |known: &&dyn Ecosystem| {
            PackageList::try_from(std::collections::BTreeMap::from([(
                known.name().into(),
                vec![wanted.clone()],
            )]))
            .ok()
        };
        Vec::from_iter(ecosystems::ALL.iter().filter_map(read))
    });
    if filters.as_ref().is_some_and(Vec::is_empty) {
        return Err(ErrorCode::BadRequest
            .error(format!("{} is not a package", text::name(&wanted.unwrap_or_default())))
            .with_hint("write a name, as in name, name==1.2.3 (python) or name@<2 (node)"));
    }
    let is_wanted = |package: &Package| {
        let has = |list: &PackageList| {
            ecosystems::named(&package.ecosystem).is_some_and(|known| {
                list.denies(known, &package.name, Some(&package.version)).is_some()
            })
        };
        filters.as_ref().is_none_or(|lists| lists.iter().any(has))
    };
    py.detach(|| {
        let revoked = Revocation::as_list(&Revocation::all(&state_dir)?)?;
        let Inventory { live, saved, unreadable } =
            Inventory::read(&state_dir).map_err(|error| {
                ErrorCode::StateDir
                    .error(format!("{} cannot be read ({error})", state_dir.display()))
                    .with_hint("run this as the workers' user")
            })?;
        let list = |state, record: SandboxRecord| {
            let SandboxRecord {
                id,
                provider,
                deployment,
                profile,
                image,
                owner,
                used_at,
                packages,
                ..
            } = record;
            let packages = packages
                .into_iter()
                .filter(is_wanted)
                .map(|one| Line::new(one, &revoked))
                .collect();
            Listed { id, state, provider, deployment, profile, image, owner, used_at, packages }
        };
        let live = live.into_iter().map(|record| list("live", record));
        Ok(Pythonized((
            live.chain(saved.into_iter().map(|record| list("saved", record))).collect(),
            unreadable,
        )))
    })
}

/// The revoked packages.
#[pyfunction]
pub(super) fn revocations(state_dir: PathBuf) -> Result<Pythonized<Vec<Revocation>>> {
    Revocation::all(&state_dir).map(Pythonized)
}

/// Revokes `specs`, or with `is_undo` no longer does. It returns once every worker goes by that.
#[pyfunction]
pub(super) fn revoke(
    py: Python<'_>,
    state_dir: PathBuf,
    ecosystem: &str,
    specs: Vec<String>,
    is_undo: bool,
) -> Result<()> {
    let ecosystem = ecosystems::canonical_ecosystem(ecosystem)
        .and_then(ecosystems::named)
        .ok_or_else(|| {
            ErrorCode::BadRequest
                .error(format!("only packages of {} can be revoked", ecosystems::names()))
        })?;
    py.detach(|| {
        Revocation::change(&state_dir, ecosystem, &specs, is_undo)
            .map(|()| std::thread::sleep(RECALL_DELAY))
    })
}

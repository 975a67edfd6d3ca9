//! Asks a sandbox about the packages among files that were carried over to it. `carried.py` is the other end.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::error::{ErrorCode, Result};
use crate::exec::{Limit, Output, Stream};
use crate::guest::GuestProgram;
use crate::providers::Task;
use crate::session::Session;
use crate::session::survey::not_prepared;
use crate::state::Package;

const MAX_LISTING_BYTES: usize = 16 * 1024 * 1024;
const LISTING_SECONDS: f64 = 300.0;

/// The packages that a sandbox says it has.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Listing {
    pub carried: Vec<Carried>,
    pub outside: Vec<Package>,
}

/// A package among the files that were carried over.
#[derive(Deserialize)]
pub(in crate::session) struct Carried {
    pub ecosystem: String,
    pub name: String,
    pub version: String,
    pub path: String,
    /// Whether an installer has put it there. Any other may be a copy that the user keeps.
    pub is_installed: bool,
}

impl Session {
    pub(super) async fn ask_carried<T: DeserializeOwned>(
        &self,
        request: Value,
        cancel: &CancellationToken,
    ) -> Result<T> {
        self.ask_guest(GuestProgram("carried"), request, cancel).await
    }

    /// The answer of a `program` that lists packages.
    pub(in crate::session) async fn ask_guest<T: DeserializeOwned>(
        &self,
        program: GuestProgram,
        request: Value,
        cancel: &CancellationToken,
    ) -> Result<T> {
        let task = Task::Helper { program, input: request.to_string().into(), loopback: None };
        let unreadable = || {
            ErrorCode::UnreadableSandbox
                .error("the sandbox's list of its packages cannot be read, or is over 16 MiB")
        };
        let mut output = Output::whole(MAX_LISTING_BYTES, unreadable());
        match self.run(task, &mut output, &Limit::new(LISTING_SECONDS, cancel.clone())).await?.code
        {
            0 => serde_json::from_slice(&output.into_file()).map_err(|_| unreadable()),
            code => Err(not_prepared(code, &output.text(Stream::Stderr))),
        }
    }

    /// The packages outside the files that are carried over, by their names and versions, if the sandbox can say.
    pub(in crate::session) async fn packages_outside(
        &self,
        cancel: &CancellationToken,
    ) -> Option<Vec<Package>> {
        self.ask_carried(json!({"action": "list_outside"}), cancel).await.ok()
    }

    /// Has the agent's programs use the last project's environment again, which [`Self::reinstall`] had put aside.
    pub(in crate::session) async fn resume_project(
        &self,
        cancel: &CancellationToken,
    ) -> Result<()> {
        match self.shared.settings.package_registries.is_empty() {
            true => Ok(()),
            false => self.ask_carried(json!({"action": "resume"}), cancel).await,
        }
    }
}

//! Finds a profile's containers, and how long each has been idle, without counting as a use.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::{Container, Exec, Sandboxes, Streams, Toolbox, run_helper};
use crate::config::Policy;
use crate::exec::{Limit, Output, Stream};
use crate::providers::{Found, Lease};

const PROBE_SECONDS: f64 = 20.0;

impl Sandboxes {
    /// Describes a container whose state has not changed `since`. It is given if it is running.
    pub async fn describe(
        &self,
        (id, name, state): (String, String, String),
        since: Option<Timestamp>,
        running: Option<Arc<dyn Container>>,
        policy: &Policy,
        mut stray: Option<Lease>,
    ) -> Found {
        let unchanged_for = since.map(|since| Timestamp::now().duration_since(since).as_secs_f64());
        let idle_seconds = match running {
            None => unchanged_for,
            Some(_) if !self.leaves_stamps() => None,
            Some(container) => match self.read_stamp(container.as_ref()).await.as_deref() {
                Some([]) => unchanged_for,
                Some([age, size, renewed @ ..]) => {
                    if let (Some(lease), [idle_timeout, longest_call]) = (&mut stray, renewed) {
                        lease.idle_timeout = u64::from(*idle_timeout as u32);
                        lease.longest_call = u64::from(*longest_call as u32);
                    }
                    // A call that began and did not record its end may have run to its limit.
                    let longest_call = stray
                        .as_ref()
                        .map_or(policy.longest_call().seconds, |lease| lease.longest_call as f64);
                    Some(if *size == 0.0 { *age } else { age - longest_call })
                }
                _ => None,
            },
        };
        Found { id, name, state, idle_seconds: idle_seconds.map(|seconds| seconds.max(0.0)), stray }
    }

    /// Only the launcher and the runner leave a stamp.
    fn leaves_stamps(&self) -> bool {
        self.settings.shell.is_present() || self.settings.resident_runner
    }

    /// The lease of a container that is made, or used, under `policy`.
    pub fn lease(
        &self,
        labels: &BTreeMap<String, String>,
        idle_timeout: i64,
        policy: &Policy,
    ) -> Lease {
        let mut lease = Lease::new(labels, idle_timeout, policy);
        if !self.leaves_stamps() && lease.idle_timeout > 0 {
            // Nothing then shows that a call is running.
            lease.idle_timeout += lease.longest_call;
        }
        lease
    }

    /// Sees that a container which is about to be used does not expire sooner than under `lease`.
    pub(in crate::providers) async fn renew(
        &self,
        container: &dyn Container,
        carried: Option<Lease>,
        lease: &Lease,
    ) {
        let Some(carried) = carried else { return };
        if lease.outlasts(&carried) {
            let renew =
                run_helper(container, Toolbox::for_settings(&self.settings).renew(lease), false);
            let _ = Limit::new(PROBE_SECONDS, Default::default()).run(renew).await;
        }
        let is_fresh = |since: Instant| since.elapsed().as_secs() < lease.idle_timeout / 4;
        if !self.leaves_stamps() && !self.stamped.get(container.id()).is_some_and(is_fresh) {
            self.touch_stamp(container).await;
            self.stamped.insert(container.id().to_owned(), Instant::now());
        }
    }

    /// Leaves a stamp as a call does, if it can.
    pub(in crate::providers) async fn touch_stamp(&self, container: &dyn Container) {
        let touch = run_helper(container, Toolbox::for_settings(&self.settings).touch(), false);
        let _ = Limit::new(PROBE_SECONDS, Default::default()).run(touch).await;
    }

    /// The stamp's age and size, and any renewed limits, or nothing if there is no stamp.
    pub(in crate::providers) async fn read_stamp(
        &self,
        container: &dyn Container,
    ) -> Option<Vec<f64>> {
        let mut output = Output::capped(256);
        let probe = async {
            let argv = Toolbox::for_settings(&self.settings).stamp();
            let mut streams = container.exec(Exec { argv, ..Exec::default() }).await?;
            Streams::copy(&mut streams.events, &mut output).await
        };
        Limit::new(PROBE_SECONDS, Default::default())
            .run(probe)
            .await
            .ok()?
            .ok()
            .filter(|code| *code == 0)?;
        output
            .text(Stream::Stdout)
            .split_whitespace()
            .map(|number| number.parse().ok().filter(|n: &f64| n.is_finite()))
            .collect()
    }
}

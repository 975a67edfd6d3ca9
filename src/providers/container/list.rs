//! Finds a profile's containers, and how long each has been idle, without counting as a use.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Container, Exec, Sandboxes, Streams, Toolbox, run_helper};
use crate::config::Policy;
use crate::exec::{Limit, Output, Stream};
use crate::providers::Found;

const PROBE_SECONDS: f64 = 20.0;

impl Sandboxes {
    /// Describes a container whose state has not changed `since`. It is given if it is running.
    pub async fn describe(
        &self,
        (id, name, state): (String, String, String),
        since: Option<Timestamp>,
        running: Option<Arc<dyn Container>>,
        policy: &Policy,
    ) -> Found {
        let unchanged_for = since.map(|since| Timestamp::now().duration_since(since).as_secs_f64());
        let idle_seconds = match running {
            None => unchanged_for,
            // Only the launcher and the runner leave a stamp.
            Some(_) if !self.settings.shell.is_present() && !self.settings.resident_runner => None,
            Some(container) => match self.read_stamp(container.as_ref()).await.as_deref() {
                Some([]) => unchanged_for,
                Some([age, size]) if *size == 0.0 => Some(*age),
                // A call began and did not record its end, so it may have run to its limit.
                Some([age, _]) => Some(age - policy.longest_call().seconds),
                _ => None,
            },
        };
        Found { id, name, state, idle_seconds: idle_seconds.map(|seconds| seconds.max(0.0)) }
    }

    /// Leaves a stamp as a call does, if it can.
    pub(in crate::providers) async fn touch_stamp(&self, container: &dyn Container) {
        let touch = run_helper(container, Toolbox::for_settings(&self.settings).touch(), false);
        let _ = Limit::new(PROBE_SECONDS, Default::default()).run(touch).await;
    }

    /// The stamp's age and size, or nothing if there is no stamp.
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

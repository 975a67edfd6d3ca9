//! Sends this crate's `tracing` events to Python's `logging`. An event's target is its logger.

use std::fmt::{Debug, Write};

use pyo3::prelude::*;
use tracing::field::{Field, Visit};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::runtime::on_python_thread;
use super::spans::{Collector, ROOT};

/// Client libraries trace requests with their credentials, so only our own events pass.
const TARGET_PREFIX: &str = "ak.sandbox";

pub(super) fn install() {
    // This fails only if the module is initialised twice, and then the first layer serves.
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(Collector).with(ToPython),
    );
}

struct ToPython;

impl<S: Subscriber> Layer<S> for ToPython {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        match metadata.target().starts_with(TARGET_PREFIX) {
            true => Interest::sometimes(),
            false => Interest::never(),
        }
    }

    /// A span is made only in a call that is traced.
    fn enabled(&self, metadata: &Metadata<'_>, context: Context<'_, S>) -> bool {
        metadata.target().starts_with(TARGET_PREFIX)
            && (metadata.is_event()
                || metadata.name() == ROOT
                || context.current_span().id().is_some())
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let logger = event.metadata().target();
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        };
        let mut message = Message::default();
        event.record(&mut message);
        on_python_thread(move || {
            Python::attach(|py| {
                let log = || {
                    let logger = py.import("logging")?.call_method1("getLogger", (logger,))?;
                    logger.call_method1("log", (level, message.0))
                };
                if let Err(error) = log() {
                    error.write_unraisable(py, None);
                }
            });
        });
    }
}

#[derive(Default)]
struct Message(String);

impl Visit for Message {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let _ = match field.name() {
            "message" => write!(self.0, "{value:?}"),
            name => write!(self.0, " {name}={value:?}"),
        };
    }
}

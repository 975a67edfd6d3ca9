//! Collects the `tracing` spans of a traced call, which Python then gives to the application's tracer.

use std::sync::{Arc, Mutex, MutexGuard};

use serde::Serialize;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Span, Subscriber};
use tracing_subscriber::Registry;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use crate::sync::lock;
use crate::trace::TARGET;

/// The name of the span that all of a call's are below. It is not itself collected.
pub(super) const ROOT: &str = "root";
/// Of one call. An installer may fetch without end.
const MAX_SPANS: usize = 2000;

/// A span, with its times in nanoseconds since 1970.
#[derive(Serialize)]
pub(super) struct Collected {
    name: &'static str,
    /// Its place in the call's list.
    parent: Option<usize>,
    start: i64,
    end: i64,
    fields: Map<String, Value>,
}

/// One call's spans, parents first.
#[derive(Clone, Default)]
pub(super) struct Spans(Arc<Mutex<Vec<Collected>>>);

/// Where a live span is collected.
struct Place(Spans, Option<usize>);

fn now() -> i64 {
    jiff::Timestamp::now().as_nanosecond() as i64
}

impl Spans {
    fn all(&self) -> MutexGuard<'_, Vec<Collected>> {
        lock(&self.0)
    }

    pub fn take(&self) -> Vec<Collected> {
        std::mem::take(&mut self.all())
    }

    /// The span to run the call in.
    pub fn root(&self) -> Span {
        let root = tracing::info_span!(target: TARGET, parent: None, ROOT);
        root.with_subscriber(|(id, subscriber)| {
            let span = subscriber.downcast_ref::<Registry>()?.span(id)?;
            span.extensions_mut().insert(Place(self.clone(), None));
            Some(())
        });
        root
    }
}

pub(super) struct Collector;

fn update<S>(id: &Id, context: &Context<'_, S>, change: impl FnOnce(&mut Collected)) -> Option<()>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    let span = context.span(id)?;
    let extensions = span.extensions();
    let Place(spans, place) = extensions.get()?;
    spans.all().get_mut((*place)?).map(change)
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Collector {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let collect = || {
            let span = context.span(id)?;
            let above = span.parent()?;
            let (spans, parent) =
                above.extensions().get().map(|Place(spans, at)| (spans.clone(), *at))?;
            let name = span.name();
            let start = now();
            let mut collected = Collected { name, parent, start, end: start, fields: Map::new() };
            attributes.record(&mut collected);
            let mut all = spans.all();
            let place = Some(all.len()).filter(|count| *count < MAX_SPANS)?;
            all.push(collected);
            drop(all);
            span.extensions_mut().insert(Place(spans, Some(place)));
            Some(())
        };
        collect();
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        update(id, &context, |span| values.record(span));
    }

    /// A span may be held long after its work, so it ends when it was last left.
    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        update(id, &context, |span| span.end = now());
    }
}

impl Visit for Collected {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name().into(), value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.fields.insert(field.name().into(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

//! Spans for the application's tracing. They are made only below one that the bindings start for a traced call.
//!
//! Their fields hold no code, spec or message, since any of those may hold a secret.

pub(crate) use tracing::field::Empty;
use tracing::{Instrument, Span};

/// The target of every span.
pub const TARGET: &str = "ak.sandbox.trace";

/// A span with these fields, and with `error` for [`within`] to fill in.
macro_rules! span {
    ($name:literal $(, $($field:tt)*)?) => {
        tracing::info_span!(target: $crate::trace::TARGET, $name, error = $crate::trace::Empty $(, $($field)*)?)
    };
}
pub(crate) use span;

/// Runs `work` in `span`, and notes the `kind` of its error.
pub(crate) async fn within<T, E>(
    span: &Span,
    work: impl Future<Output = Result<T, E>>,
    kind: impl FnOnce(&E) -> &'static str,
) -> Result<T, E> {
    work.instrument(span.clone()).await.inspect_err(|error| {
        span.record("error", kind(error));
    })
}

"""OpenTelemetry, through the application's own API. Nothing is imported unless the application has done so."""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ak_sandbox import _native

if TYPE_CHECKING:
    from opentelemetry import metrics

_SCOPE = "ak_sandbox"
# The key of a request's payload that carries its caller's span. Earlier workers ignore it.
_CARRIER = "trace_context"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class _Counted(Protocol):
    def _live_sandboxes(self) -> tuple[str, int]: ...


providers: weakref.WeakSet[_Counted] = weakref.WeakSet()


def is_tracing() -> bool:
    """Whether the application has set a tracer provider."""
    trace = sys.modules.get("opentelemetry.trace")
    # Another thread may be half-way through importing it.
    if (get_provider := getattr(trace, "get_tracer_provider", None)) is None or trace is None:
        return False
    return not isinstance(get_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def export(spans: Iterable["_native.Span"]) -> None:
    """Give the spans of a native call to the tracer, below the current span."""
    from opentelemetry import trace

    tracer, started = trace.get_tracer(_SCOPE), list[tuple[trace.Span, int]]()
    for span in spans:
        parent = None if span["parent"] is None else trace.set_span_in_context(started[span["parent"]][0])
        error = span["fields"].pop("error", None)
        attributes = {f"sandbox.{key}": value for key, value in span["fields"].items()}
        made = tracer.start_span(span["name"], parent, attributes=attributes, start_time=span["start"])
        if error is not None:
            made.set_attribute("error.type", error)
            made.set_status(trace.StatusCode.ERROR)
        started.append((made, span["end"]))
    for made, end in reversed(started):
        made.end(end)


def carrier() -> dict[str, object]:
    """What to add to a request's payload, so that the worker's spans are children of the current one."""
    if not is_tracing():
        return {}
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    # Not the application's own propagator, since baggage may hold secrets.
    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    return {_CARRIER: headers} if headers else {}


@contextlib.contextmanager
def below_caller(payload: Mapping[str, object]) -> Iterator[None]:
    """Make the span that `payload` carries the current one. With none, a worker's last caller must not stand in."""
    if not is_tracing():
        yield
        return
    from opentelemetry import context, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    sent = payload.get(_CARRIER)
    headers = {key: str(value) for key, value in sent.items()} if isinstance(sent, dict) else {}
    carried = trace.get_current_span(TraceContextTextMapPropagator().extract(headers, context.Context()))
    current = trace.get_current_span()
    is_same = current.get_span_context().span_id == carried.get_span_context().span_id
    token = context.attach(trace.set_span_in_context(current if is_same else carried))
    try:
        yield
    finally:
        context.detach(token)


class _Instruments(NamedTuple):
    calls: "metrics.Counter"
    durations: "metrics.Histogram"
    denials: "metrics.Counter"


@cache
def _instruments(provider: "metrics.MeterProvider") -> _Instruments:
    from opentelemetry import metrics

    def observe(_: metrics.CallbackOptions) -> list[metrics.Observation]:
        counts = [counted._live_sandboxes() for counted in list(providers)]
        return [
            metrics.Observation(
                sum(count for name, count in counts if name == profile), {"sandbox.profile": profile}
            )
            for profile in dict(counts)
        ]

    meter = provider.get_meter(_SCOPE)
    meter.create_observable_gauge(
        "sandbox.live", [observe], "{sandbox}", "Sandboxes that this worker has in use"
    )
    # The usual buckets are for milliseconds, and releases before 1.30 take no others.
    buckets = "explicit_bucket_boundaries_advisory"
    advice = {buckets: _SECONDS} if buckets in inspect.signature(meter.create_histogram).parameters else {}
    return _Instruments(
        meter.create_counter("sandbox.calls", "{call}", "Calls, by how they ended"),
        meter.create_histogram("sandbox.call.duration", "s", "How long calls took", **advice),
        meter.create_counter("sandbox.denials", "{call}", "Calls that the policy or the approver denied"),
    )


def count_call(operation: str, profile: str, outcome: str, seconds: float) -> None:
    """Add a call that has ended to the metrics, if the application has set a meter provider."""
    # The API's own providers, which record nothing, are all that there is without the SDK or a vendor's package.
    get_provider = getattr(sys.modules.get("opentelemetry.metrics"), "get_meter_provider", None)
    if get_provider is None or type(provider := get_provider()).__module__.startswith(
        "opentelemetry.metrics"
    ):
        return
    instruments = _instruments(provider)
    attributes = {"sandbox.operation": operation, "sandbox.profile": profile}
    if outcome == "denied":
        instruments.denials.add(1, attributes)
    attributes = attributes | {"sandbox.outcome": outcome}
    instruments.calls.add(1, attributes)
    instruments.durations.record(seconds, attributes)

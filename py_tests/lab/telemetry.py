"""Sets up OpenTelemetry's SDK, as an application does. A process can do so only once, so tests run it in another."""

import json

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

tracer, _reader = trace.get_tracer("application"), InMemoryMetricReader()


def start(path):
    """Appends each span to `path`, as a line of JSON."""
    exporter = ConsoleSpanExporter(out=open(path, "a"), formatter=lambda span: span.to_json(None) + "\n")  # noqa: SIM115
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([_reader]))


def measures():
    """Each point's value or count, by its metric's name and its attributes."""
    scopes = _reader.get_metrics_data().resource_metrics[0].scope_metrics
    return {
        " ".join([metric.name, *point.attributes.values()]): getattr(point, "value", None)
        or getattr(point, "count", 0)
        for scope in scopes
        if scope.scope.name == "ak_sandbox"
        for metric in scope.metrics
        for point in metric.data.data_points
    }


def read(path):
    """The spans in `path`, by the names of their ancestors and their own."""
    spans = {span["context"]["span_id"]: span for span in map(json.loads, path.read_text().splitlines())}

    def lineage(span):
        return f"{lineage(spans[span['parent_id']])} > {span['name']}" if span["parent_id"] else span["name"]

    return {lineage(span): span for span in spans.values()}

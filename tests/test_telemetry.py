import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from coordinator import CompactionError, Coordinator, OpenAICompactor, Reason, Usage, events
from coordinator.telemetry import OpenTelemetryListener
from coordinator.testing import Fault
from tests.support import during_compaction, user

pytestmark = pytest.mark.anyio


async def test_attempts_become_spans_and_counts_without_any_text(service, client):
    exporter, reader, tracing = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(exporter))
    listener = OpenTelemetryListener(tracing, MeterProvider([reader]))
    compactor = OpenAICompactor(client, "m")
    async with Coordinator(":memory:", compactor=compactor, on_event=listener) as host:
        session = host.session("s")
        await session.compact()
        await session.add_items([user("SECRET"), user("SECRET too")])
        service.fail("compact", Fault.SERVER_ERROR)
        with pytest.raises(CompactionError):
            await session.compact()
        await during_compaction(service, session, session.pop_item)
        await session.compact()

    spans = exporter.get_finished_spans()
    outcomes = [span.attributes["coordinator.outcome"] for span in spans]
    assert outcomes == ["failed", "discarded", "applied"]
    assert "SECRET" not in "".join(span.to_json() for span in spans)
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    totals = {m.name: sum(point.value for point in m.data.data_points) for m in scope.metrics}
    assert totals["coordinator.compactions"] == 4
    assert totals["coordinator.compaction.tokens"] == service.billed["compact"]


def test_models_cached_tokens_and_warnings_are_counted():
    exporter, reader, tracing = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(exporter))
    listener = OpenTelemetryListener(tracing, MeterProvider([reader]))
    listener(events.CompactionApplied("s", 1, 4, 90, 9, Usage(90, 9, cached_tokens=60, model="m")))
    listener(events.RequestShortened("s", previewed=2, omitted=5, tokens_before=9, tokens_after=3))
    listener(events.CompactionStalled("s", Reason.UNCONFIRMED))
    listener(events.RunsDying("s", 3))

    [span] = exporter.get_finished_spans()
    assert span.attributes["coordinator.model"] == "m"
    assert span.attributes["coordinator.cached_tokens"] == 60
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {
        (metric.name.removeprefix("coordinator."), *sorted(point.attributes.values())): point.value
        for metric in scope.metrics
        for point in metric.data.data_points
    }
    assert points == {
        ("compactions", "applied", "m"): 1,
        ("compaction.tokens", "applied", "input", "m"): 90,
        ("compaction.tokens", "applied", "m", "output"): 9,
        ("compaction.cached_tokens", "applied", "m"): 60,
        ("compaction.stalls", "unconfirmed"): 1,
        ("requests.shortened",): 1,
        ("requests.shortened_items", "previewed"): 2,
        ("requests.shortened_items", "omitted"): 5,
        ("sessions.dying",): 1,
    }

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from coordinator import CompactionError, Coordinator, OpenAICompactor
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

"""A listener that turns events into OpenTelemetry spans and metrics."""

from collections import OrderedDict
from collections.abc import Callable, Mapping

from coordinator import events
from coordinator.errors import MissingExtra

try:
    from opentelemetry import metrics, trace
    from opentelemetry.context import Context
except ImportError as error:
    raise MissingExtra("otel") from error

OPEN_SPANS = 10_000
"""An attempt's end can be lost to a full event queue, so the oldest spans are ended past this."""


class OpenTelemetryListener:
    """Pass it as `on_event`. Without providers it uses the global ones."""

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        attributes: Callable[[str], Mapping[str, str]] | None = None,
    ) -> None:
        """`attributes` gives labels for a session's model calls from its id, such as its tenant."""
        self._attributes = attributes
        self._tracer = trace.get_tracer("coordinator", tracer_provider=tracer_provider)
        meter = metrics.get_meter("coordinator", meter_provider=meter_provider)
        self._compactions = meter.create_counter("coordinator.compactions")
        self._tokens = meter.create_counter("coordinator.compaction.tokens", unit="{token}")
        self._waits = meter.create_histogram("coordinator.turn.wait", unit="s")
        self._dropped = meter.create_counter("coordinator.reasoning.dropped")
        self._cached = meter.create_counter("coordinator.compaction.cached_tokens", unit="{token}")
        self._stalls = meter.create_counter("coordinator.compaction.stalls")
        self._shortened = meter.create_counter("coordinator.requests.shortened")
        self._shortened_items = meter.create_counter("coordinator.requests.shortened_items")
        self._dying = meter.create_counter("coordinator.sessions.dying")
        self._calls = meter.create_counter("coordinator.model.calls")
        self._billed = meter.create_counter("coordinator.model.tokens", unit="{token}")
        self._spans: OrderedDict[int | None, trace.Span] = OrderedDict()

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.ModelCalled():
                self._count(event)
            case events.CompactionStarted():
                self._spans[event.attempt] = self._start(event)
                if len(self._spans) > OPEN_SPANS:
                    self._spans.popitem(last=False)[1].end()
            case events.CompactionApplied():
                with self._finish(event, "applied") as span:
                    span.set_attribute("coordinator.tokens_before", event.tokens_before)
                    span.set_attribute("coordinator.tokens_after", event.tokens_after)
            case events.CompactionDiscarded():
                with self._finish(event, "discarded") as span:
                    span.set_attribute("coordinator.reason", event.reason.value)
            case events.CompactionFailed():
                with self._finish(event, "failed") as span:
                    span.set_status(trace.StatusCode.ERROR, event.error)
            case events.CompactionSkipped():
                self._compactions.add(1, {"outcome": "skipped", "reason": event.reason.value})
            case events.CompactionStalled():
                self._stalls.add(1, {"reason": event.reason.value})
            case events.RequestShortened():
                self._shortened.add(1)
                self._shortened_items.add(event.previewed, {"how": "previewed"})
                self._shortened_items.add(event.omitted, {"how": "omitted"})
            case events.RunsDying():
                self._dying.add(1)
            case events.TurnWaited():
                self._waits.record(event.seconds, {"timed_out": event.timed_out})
            case events.ReasoningDropped():
                self._dropped.add(event.count, {"reason": event.reason})

    def _count(self, event: events.ModelCalled) -> None:
        """The types of token do not overlap, and each has one price."""
        usage, purpose = event.usage, "summary" if event.for_summary else "turn"
        labels = {"purpose": purpose} | ({"model": event.model} if event.model else {})
        if self._attributes is not None:
            labels |= self._attributes(event.session_id)
        self._calls.add(usage.calls, labels)
        tokens = {
            "input": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_read": usage.cached_tokens,
            "cache_write": usage.cache_write_tokens,
            "output": usage.output_tokens,
        }
        for type, count in tokens.items():
            self._billed.add(max(count, 0), {"type": type, **labels})

    def _start(self, event: events.Event) -> trace.Span:
        # A root span: a compaction outlives the request that set it off.
        attributes = {"session.id": event.session_id}
        return self._tracer.start_span("compaction", Context(), attributes=attributes)

    def _finish(
        self,
        event: events.CompactionApplied | events.CompactionDiscarded | events.CompactionFailed,
        outcome: str,
    ) -> trace.Span:
        usage = event.usage
        labels = {"outcome": outcome} | ({"model": usage.model} if usage.model else {})
        self._compactions.add(1, labels)
        self._tokens.add(usage.input_tokens, {"type": "input", **labels})
        self._tokens.add(usage.output_tokens, {"type": "output", **labels})
        # A counter of their own: they are part of the input, so a sum over types would double them.
        self._cached.add(usage.cached_tokens, labels)
        span = self._spans.pop(event.attempt, None) or self._start(event)
        figures = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cached_tokens": usage.cached_tokens,
        }
        for name, value in (labels | figures).items():
            span.set_attribute(f"coordinator.{name}", value)
        return span

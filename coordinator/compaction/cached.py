"""Whether a summary call could read the prompt cache that the latest turn left. Pure."""

from coordinator.compactors.turn_settings import TurnSettings
from coordinator.core import messages as m
from coordinator.policy import Policy


def cached_settings(
    assignment: m.Assignment, order: m.Order, policy: Policy, apis: int, now: float
) -> TurnSettings | None:
    """Those of the latest turn, if the provider's cache still holds what we are to send."""
    head, settings = assignment.head, assignment.turn_settings
    if not isinstance(settings, TurnSettings) or not settings.dialect.bit & apis:
        return None
    last_id = max((entry.id for entry in assignment.entries[-1:]), default=0)
    is_another_request = (
        order.rebuild
        or settings.prefix != head.calls.prefix  # another worker has had a turn since
        or assignment.plan.by_response_only
        or policy.input_filter
        or head.size.is_partial
        or settings.model in head.size.lowerings
        or any(pin.place <= last_id for pin in assignment.pins)
    )
    has_expired = now - head.calls.at > settings.dialect.cache_seconds
    return None if is_another_request or has_expired else settings

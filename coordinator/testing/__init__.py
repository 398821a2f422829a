"""Tools for testing code that talks to the Responses API, without a network or a model."""

from coordinator.testing.service import (
    Fault,
    Gate,
    Rejection,
    SimulatedService,
    check_window,
    folded_texts,
    function_call,
    message,
    reasoning,
    texts,
)

__all__ = [
    "Fault",
    "Gate",
    "Rejection",
    "SimulatedService",
    "check_window",
    "folded_texts",
    "function_call",
    "message",
    "reasoning",
    "texts",
]

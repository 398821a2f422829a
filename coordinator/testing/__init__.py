"""Tools for testing code that talks to a model service, without a network or a model."""

from coordinator.testing.service import (
    Fault,
    Gate,
    PromptCache,
    Rejection,
    SimulatedService,
    check_chat,
    check_messages,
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
    "PromptCache",
    "Rejection",
    "SimulatedService",
    "check_chat",
    "check_messages",
    "check_window",
    "folded_texts",
    "function_call",
    "message",
    "reasoning",
    "texts",
]

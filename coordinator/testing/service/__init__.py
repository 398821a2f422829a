"""A simulated Responses service for the real `openai` client.

It judges the rest of the library, so it shares no code with it.
"""

from .faults import Fault, Gate
from .items import function_call, message, reasoning, texts
from .rules import check_window
from .simulated import SimulatedService
from .summaries import folded_texts
from .wire import Rejection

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

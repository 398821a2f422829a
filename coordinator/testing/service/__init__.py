"""A simulated model service for the real `openai` and `anthropic` clients.

It judges the rest of the library, so it shares no code with it.
"""

from .caching import PromptCache
from .chat_rules import check_chat
from .faults import Fault, Gate
from .items import function_call, message, reasoning, texts
from .messages_rules import check_messages
from .rules import check_window
from .simulated import SimulatedService
from .summaries import folded_texts
from .wire import Rejection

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

"""Durable LLM agent sessions that compact their history in the background."""

from coordinator.compactors.anthropic import AnthropicCompactor
from coordinator.compactors.openai import CompactedContext, OpenAICompactor, compact_context
from coordinator.compactors.protocol import Compactor, Summary
from coordinator.compactors.summary import SummaryCompactor
from coordinator.copying.archive import Archive
from coordinator.dialects.responses.trimming import has_compaction, is_compaction, trim
from coordinator.errors import (
    CompactionError,
    ContextOverflow,
    CoordinatorError,
    ErrorInReply,
    HistoryChanged,
    HostClosed,
    IncompatibleStore,
    InvalidInput,
    InvalidItem,
    KeyReused,
    MissingExtra,
    OriginalsDropped,
    ResponseNotFound,
    RetainedOverflow,
    SessionCleared,
    SessionCrashed,
    SessionDamaged,
    StoreError,
    StoreUnavailable,
    TurnError,
    UnreadableSummary,
    WrongLoop,
)
from coordinator.events import (
    CompactionApplied,
    CompactionDiscarded,
    CompactionFailed,
    CompactionSkipped,
    CompactionStalled,
    CompactionStarted,
    Event,
    HistoryLowered,
    ReasoningDropped,
    RequestShortened,
    RunsDying,
    TurnWaited,
)
from coordinator.host import Coordinator, Stats
from coordinator.limits import Limits
from coordinator.outcomes import (
    Compacted,
    Lowered,
    Original,
    Queued,
    Reason,
    SessionInfo,
    Skipped,
    Status,
)
from coordinator.policy import CompactionContext, Policy
from coordinator.recall.tools import recall_definitions
from coordinator.session import Session
from coordinator.stores import Store
from coordinator.stream import Stream
from coordinator.turn import Turn
from coordinator.usage import Usage

__all__ = [
    "AnthropicCompactor",
    "Archive",
    "Compacted",
    "CompactedContext",
    "CompactionApplied",
    "CompactionContext",
    "CompactionDiscarded",
    "CompactionError",
    "CompactionFailed",
    "CompactionSkipped",
    "CompactionStalled",
    "CompactionStarted",
    "Compactor",
    "ContextOverflow",
    "Coordinator",
    "CoordinatorError",
    "ErrorInReply",
    "Event",
    "HistoryChanged",
    "HistoryLowered",
    "HostClosed",
    "IncompatibleStore",
    "InvalidInput",
    "InvalidItem",
    "KeyReused",
    "Limits",
    "Lowered",
    "MissingExtra",
    "OpenAICompactor",
    "Original",
    "OriginalsDropped",
    "Policy",
    "Queued",
    "Reason",
    "ReasoningDropped",
    "RequestShortened",
    "ResponseNotFound",
    "RetainedOverflow",
    "RunsDying",
    "Session",
    "SessionCleared",
    "SessionCrashed",
    "SessionDamaged",
    "SessionInfo",
    "Skipped",
    "Stats",
    "Status",
    "Store",
    "StoreError",
    "StoreUnavailable",
    "Stream",
    "Summary",
    "SummaryCompactor",
    "Turn",
    "TurnError",
    "TurnWaited",
    "UnreadableSummary",
    "Usage",
    "WrongLoop",
    "compact_context",
    "has_compaction",
    "is_compaction",
    "recall_definitions",
    "trim",
]

"""What the compactions of one host share."""

from collections.abc import Callable

import attrs

from coordinator.compaction.lookups import Lookups
from coordinator.compaction.scheduler import Scheduler
from coordinator.compaction.sharing import SharedContexts
from coordinator.compaction.tenants import Tenants
from coordinator.events import Event
from coordinator.limits import Limits
from coordinator.runtime.environment import Runtime
from coordinator.runtime.group_commit import GroupCommit
from coordinator.runtime.hooks import Hooks
from coordinator.runtime.registry import Registry


@attrs.frozen
class Services:
    tenants: Tenants
    limits: Limits
    registry: Registry
    store: GroupCommit
    scheduler: Scheduler
    runtime: Runtime
    hooks: Hooks
    lookups: Lookups
    shared_contexts: SharedContexts
    emit: Callable[[Event], None]

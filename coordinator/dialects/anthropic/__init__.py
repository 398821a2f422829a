"""Anthropic's Messages API."""

from functools import partial

from coordinator.dialects import rules as shared
from coordinator.dialects.anthropic import items, replies, rules
from coordinator.dialects.protocol import Dialect, is_client_of
from coordinator.items.entry import ANTHROPIC

DIALECT = Dialect(
    name="anthropic",
    bit=ANTHROPIC,
    read_item=items.read,
    block_reader=items.block_reader,
    text_block=items.text_block,
    write=items.write,
    turn_rules=(
        shared.results_follow_calls,
        shared.for_each_item(ANTHROPIC, rules.only_role_and_content),
        shared.call_ids_are_unique,
    ),
    window_rules=(
        rules.system_messages_are_placed,
        shared.thinking_has_its_prefix,
        shared.few_cache_markers,
    ),
    serves=partial(is_client_of, "anthropic"),
    resource=rules.resource,
    window_field="messages",
    fixed_fields=("system", "tools"),
    is_reply=replies.is_reply,
    read_reply=replies.read,
    read_usage=replies.usage,
)

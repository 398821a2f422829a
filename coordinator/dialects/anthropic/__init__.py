"""Anthropic's Messages API."""

from functools import partial

from coordinator.dialects import prefixes
from coordinator.dialects import rules as shared
from coordinator.dialects.anthropic import caching, items, replies, rules
from coordinator.dialects.anthropic.stream import AnthropicAssembler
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
        shared.calls_have_results(rules.unknown_outcome),
        shared.results_follow_calls,
        rules.results_come_first,
        shared.for_each_item(
            ANTHROPIC,
            rules.only_role_and_content,
            rules.call_ids_fit_the_pattern,
            rules.no_blank_text,
        ),
        shared.call_ids_are_unique,
    ),
    window_rules=(
        rules.system_messages_are_placed,
        prefixes.citations_have_their_sources,
        prefixes.thinking_has_its_prefix,
        prefixes.few_cache_markers,
    ),
    serves=partial(is_client_of, "anthropic"),
    resource=rules.resource,
    window_field="messages",
    fixed_fields=("system", "tools", "cache_control"),
    splices=True,
    cache_seconds=caching.SECONDS,
    with_cache_markers=caching.with_markers,
    repeatable=caching.repeatable,
    is_reply=replies.is_reply,
    read_reply=replies.read,
    read_usage=replies.usage,
    reply_from=replies.reply_from,
    as_reply=replies.as_reply,
    assembler=AnthropicAssembler,
    events_of=replies.events_of,
    as_event=replies.as_event,
)

"""The Responses API, whose items are messages, reasoning, calls and outputs."""

from coordinator.dialects.protocol import Dialect, chosen_options, is_client_of, tool_types
from coordinator.dialects.responses import items, replies, rules
from coordinator.dialects.responses.stream import ResponsesAssembler
from coordinator.dialects.rules import (
    arguments_are_json,
    call_ids_are_unique,
    calls_have_results,
    for_each_item,
)
from coordinator.items.bodies import Item
from coordinator.items.entry import RESPONSES

_CACHE_OPTIONS = ("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention")
_RUN_BY_THE_CALLER = {"function", "custom", "namespace", "apply_patch", "local_shell"}


def _repeatable(options: Item) -> Item | None:
    """A stored prompt brings instructions and tools that we do not see."""
    if "prompt" in options or not tool_types(options) <= _RUN_BY_THE_CALLER:
        return None
    return chosen_options(options, ("instructions", "tools", "reasoning", *_CACHE_OPTIONS))


DIALECT = Dialect(
    name="responses",
    bit=RESPONSES,
    read_item=items.read,
    block_reader=items.BLOCKS.get,
    text_block=items.text_block,
    write=items.write,
    turn_rules=(
        calls_have_results(rules.unknown_outcome),
        rules.items_have_their_partners,
        arguments_are_json,
        for_each_item(RESPONSES, rules.without_output_fields),
        call_ids_are_unique,
        rules.our_messages_are_typed,
    ),
    serves=lambda client: not is_client_of("anthropic", client),
    resource=lambda client, options, window: (client.responses, options),
    window_field="input",
    fixed_fields=("instructions", "tools"),
    splices=True,
    repeatable=_repeatable,
    is_reply=lambda reply: isinstance(reply.get("output"), list),
    read_reply=replies.read,
    read_usage=replies.usage,
    reply_from=replies.reply_from,
    as_reply=replies.as_reply,
    assembler=ResponsesAssembler,
    events_of=replies.events_of,
    as_event=replies.as_event,
)

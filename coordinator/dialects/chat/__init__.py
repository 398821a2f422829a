"""Chat Completions. Unknown fields are kept, since compatible servers want their own back."""

from coordinator.dialects import prefixes, rules
from coordinator.dialects.chat import items, replies
from coordinator.dialects.chat.stream import ChatAssembler
from coordinator.dialects.protocol import Dialect, chosen_options, is_client_of, tool_types
from coordinator.items.bodies import Item
from coordinator.items.entry import CHAT

_PREFIX_OPTIONS = ("tools", "tool_choice", "reasoning_effort", "prompt_cache_key")


def _repeatable(options: Item) -> Item | None:
    is_inert = tool_types(options) <= {"function", "custom"}
    return chosen_options(options, _PREFIX_OPTIONS) if is_inert else None


DIALECT = Dialect(
    name="chat",
    bit=CHAT,
    read_item=items.read,
    block_reader=items.BLOCKS.get,
    text_block=items.text_block,
    write=items.write,
    turn_rules=(
        rules.calls_have_results(items.unknown_outcome),
        rules.results_follow_calls,
        rules.arguments_are_json,
        rules.for_each_item(CHAT, items.without_refused_fields),
    ),
    # These two are for gateways to Claude.
    window_rules=(prefixes.thinking_has_its_prefix, prefixes.few_cache_markers),
    serves=lambda client: not is_client_of("anthropic", client),
    resource=lambda client, options, window: (client.chat.completions, options),
    window_field="messages",
    splices=True,
    repeatable=_repeatable,
    is_reply=replies.is_reply,
    read_reply=replies.read,
    read_usage=replies.usage,
    reply_from=replies.reply_from,
    as_reply=replies.as_reply,
    assembler=ChatAssembler,
    stream_options={"stream_options": {"include_usage": True}},
    events_of=replies.events_of,
    as_event=replies.as_event,
)

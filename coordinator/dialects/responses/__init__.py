"""The Responses API, whose items are messages, reasoning, calls and outputs."""

from coordinator.dialects.protocol import Dialect, is_client_of
from coordinator.dialects.responses import items, replies, rules
from coordinator.dialects.responses.stream import ResponsesAssembler
from coordinator.dialects.rules import (
    arguments_are_json,
    call_ids_are_unique,
    calls_have_results,
    for_each_item,
)
from coordinator.items.entry import RESPONSES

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
        for_each_item(RESPONSES, arguments_are_json, rules.without_output_fields),
        call_ids_are_unique,
        rules.our_messages_are_typed,
    ),
    serves=lambda client: not is_client_of("anthropic", client),
    resource=lambda client, options, window: (client.responses, options),
    window_field="input",
    fixed_fields=("instructions", "tools"),
    splices=True,
    is_reply=lambda reply: isinstance(reply.get("output"), list),
    read_reply=replies.read,
    read_usage=replies.usage,
    reply_from=replies.reply_from,
    as_reply=replies.as_reply,
    assembler=ResponsesAssembler,
    events_of=replies.events_of,
    as_event=replies.as_event,
)

"""Chat Completions. Unknown fields are kept, since compatible servers want their own back."""

from coordinator.dialects import rules
from coordinator.dialects.chat import items, replies
from coordinator.dialects.protocol import Dialect, is_client_of
from coordinator.items.entry import CHAT

DIALECT = Dialect(
    name="chat",
    bit=CHAT,
    read_item=items.read,
    block_reader=items.BLOCKS.get,
    text_block=items.text_block,
    write=items.write,
    turn_rules=(rules.results_follow_calls, rules.for_each_item(CHAT, items.mend)),
    serves=lambda client: not is_client_of("anthropic", client),
    resource=lambda client, options, window: (client.chat.completions, options),
    window_field="messages",
    splices=True,
    is_reply=replies.is_reply,
    read_reply=replies.read,
    read_usage=replies.usage,
)

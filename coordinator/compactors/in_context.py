"""Ask for a summary at the end of the very request that a turn has just sent.

The provider then reads the history from its cache, at a tenth of the price. But a model may carry
on with the conversation instead, so only a reply in our form is taken.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

from coordinator.compactors.budget import budget_for
from coordinator.compactors.chat import above_thinking, completion_of
from coordinator.compactors.endpoint import Endpoint
from coordinator.compactors.excerpt import dates_note, excerpt_of
from coordinator.compactors.form import form_for
from coordinator.compactors.judging import fault_of
from coordinator.compactors.protocol import Summary
from coordinator.compactors.turn_settings import TurnSettings
from coordinator.dialects.parts import Text
from coordinator.errors import CompactionError
from coordinator.items.bodies import Item, items_of
from coordinator.items.entry import Entry
from coordinator.requests.our_messages import summary_items

_OPENING = (
    "Pause the conversation, and call no tool. All that came before this message is the record.\n"
)


class Route(NamedTuple):
    method: str
    parameters: str
    """The client's `TypedDict` for the request."""
    limit_field: str
    also_repeated: tuple[str, ...] = ()
    """Options of the turn's that a provider's own compaction would not take."""


ROUTES = {
    "responses": Route(
        "responses.create",
        "openai.types.responses.response_create_params.ResponseCreateParamsBase",
        "max_output_tokens",
        ("store",),
    ),
    "chat": Route(
        "chat.completions.create",
        "openai.types.chat.completion_create_params.CompletionCreateParamsBase",
        "max_completion_tokens",
    ),
    "anthropic": Route(
        "beta.messages.create",
        "anthropic.types.beta.message_create_params.MessageCreateParamsBase",
        "max_tokens",
    ),
}


async def summarise_in_context(
    client: Any,
    settings: TurnSettings,
    options: Item,
    prompt: str,
    chosen_limit: int | None,
    window: Sequence[Entry],
) -> Summary:
    """If the reply is no summary, the error is permanent, and the record is then sent as data."""
    dialect, items = settings.dialect, items_of(window)
    route = ROUTES[dialect.name]
    options = {k: v for k, v in settings.options().items() if k in route.also_repeated} | options
    excerpt = excerpt_of(items)
    form = form_for(excerpt)
    budget = budget_for(
        excerpt, context=None, longest=None, thinks=True, chosen=chosen_limit, setbacks=0
    )
    request = (
        _OPENING + prompt + dates_note(window) + form.closing(budget.words, after_a_setback=False)
    )
    body = {
        dialect.window_field: [*items, *dialect.write("user", [Text(request)])],
        route.limit_field: above_thinking(budget.max_tokens, options),
    }
    module, _, name = route.parameters.rpartition(".")
    endpoint = Endpoint(client, route.method, getattr(import_module(module), name))
    answer = completion_of(await endpoint.call(options | body), dialect, options["model"])

    found = form.read(answer.text)
    if not (found.text and found.closed and answer.ending == "finished"):
        raise CompactionError("the reply is out of form", permanent=True, usage=answer.usage)
    if fault := fault_of(found.text, excerpt, in_form=True, instructions=request):
        raise CompactionError(fault, permanent=True, usage=answer.usage)
    return Summary(summary_items(found.text), answer.usage)

"""`SummaryCompactor.from_function`: any model that the user can call writes the summary."""

import pytest

from coordinator import CompactionError, InvalidInput, SummaryCompactor
from coordinator.testing import texts
from tests.support import assistant, chat
from tests.support.canned import GOOD, TRIP
from tests.support.frameworks import sent

pytestmark = pytest.mark.anyio

HISTORY = [*TRIP, assistant("The fare rules follow. " * 40)]


async def test_the_function_gets_one_prompt_and_its_text_is_the_summary(open_host, service, client):
    prompts = []

    async def ask(prompt):
        prompts.append(prompt)
        return f"<think>What matters here?</think>{GOOD}"

    async with open_host(":memory:", compactor=SummaryCompactor.from_function(ask)) as host:
        await host.session("s").add_items(HISTORY)
        await host.session("s").compact()
        await host.session("s").respond(client, "Which flight?", model="m")
    [prompt] = prompts
    assert "summary" in prompt and all(text in prompt for text in texts(TRIP))
    said = "\n".join(texts(sent(service)))
    assert GOOD in said and "What matters" not in said and "fare rules" not in said


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("reply", ["", None, RuntimeError("The model is away.")], ids=repr)
async def test_a_function_that_gives_no_summary_changes_nothing(open_host, reply):
    async def ask(_):
        if isinstance(reply, Exception):
            raise reply
        return reply

    async with open_host(":memory:", compactor=SummaryCompactor.from_function(ask)) as host:
        await host.session("s").add_items(HISTORY)
        with pytest.raises(CompactionError):
            await host.session("s").compact()
        assert await host.session("s").get_items() == HISTORY


def test_what_cannot_be_called_is_refused_at_once():
    with pytest.raises(InvalidInput):
        SummaryCompactor.from_function("gpt-5.4-mini")


async def test_an_error_for_length_brings_smaller_pieces(open_host):
    class ContextWindowExceededError(Exception):
        pass

    async def ask(prompt):
        if len(prompt) > 8_000:
            raise ContextWindowExceededError
        return GOOD

    history = chat(12, padding=1_000)
    async with open_host(":memory:", compactor=SummaryCompactor.from_function(ask)) as host:
        await host.session("s").add_items(history)
        assert (await host.session("s").compact()).covers == len(history)

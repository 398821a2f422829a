"""The simulated service's prompt cache, and summaries that are asked for in context."""

import anthropic
import pytest

from coordinator.testing import PromptCache, SimulatedService, folded_texts
from tests.support import assistant, user

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

RULES = "r" * 4 * 1024
LONG = "q" * 4 * 512
MARKER = {"type": "ephemeral"}
TOOL = {"name": "f", "input_schema": {"type": "object"}}
ASK = user("Begin your reply with <summary2> and end it with </summary2>.")


class Clock:
    now = 0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def service(clock):
    return SimulatedService(prompt_cache=PromptCache(clock, openai_seconds=600))


def marked(text, **marker):
    return [{"type": "text", "text": text, "cache_control": MARKER | marker}]


async def claude(service, messages, system=RULES, **options):
    """The tokens that were read, written, and neither."""
    reply = await service.anthropic_client().messages.create(
        model="m", max_tokens=9, system=system, messages=messages, **options
    )
    usage = reply.usage
    return usage.cache_read_input_tokens, usage.cache_creation_input_tokens, usage.input_tokens


async def test_openai_reads_the_longest_prefix_while_it_lives(service, clock):
    client = service.client()

    async def read(*items, send=client.responses.create, **options):
        reply = await send(**{"model": "m", "instructions": RULES, "input": items} | options)
        return reply.usage.input_tokens_details.cached_tokens

    assert await read(user(LONG), user(LONG)) == 0
    assert await read(user([{"type": "input_text", "text": LONG}]), user("other")) == 1536
    assert await read(user(LONG), send=client.responses.compact) == 1536
    for change in ({"instructions": RULES + "!"}, {"model": "n"}, {"tools": [{"type": "shell"}]}):
        assert await read(user(LONG), **change) == 0
    clock.now = 599
    assert await read(user(LONG)) == 1536
    clock.now = 601
    assert await read(user(LONG), user(LONG)) == 1536
    clock.now = 1202
    assert await read(user(LONG)) == 0
    assert [await read(user(LONG), instructions="short") for _ in range(2)] == [0, 0]


async def test_streams_report_the_cache(service):
    seen = []
    for _ in range(2):
        chunks = await service.client().chat.completions.create(
            model="m", messages=[user(RULES)], stream=True, stream_options={"include_usage": True}
        )
        details = [chunk async for chunk in chunks][-1].usage.prompt_tokens_details
        seen.append((details.cached_tokens, details.cache_write_tokens))
        events = await service.anthropic_client().messages.create(
            model="m", max_tokens=9, messages=[user(marked(RULES))], stream=True
        )
        opening, *_ = [event async for event in events]
        usage = opening.message.usage
        seen.append((usage.cache_read_input_tokens, usage.cache_creation_input_tokens))
    assert seen == [(0, 1024), (0, 1024), (1024, 0), (1024, 0)]


async def test_anthropic_keeps_only_what_ends_at_a_marker(service):
    assert await claude(service, [user(LONG)]) == (0, 0, 1536)
    assert await claude(service, [user(marked(LONG)), assistant(LONG)]) == (0, 1536, 512)
    assert await claude(service, [user(LONG)]) == (0, 0, 1536)
    assert await claude(service, [user(LONG), user(LONG)], cache_control=MARKER) == (1536, 512, 0)
    assert await claude(service, [user("else")], cache_control=MARKER) == (0, 1025, 0)
    assert await claude(service, [user(marked(LONG))], system="rule") == (0, 0, 513)


@pytest.mark.parametrize(("added", "read"), [(19, 1536), (20, 0)])
async def test_anthropic_looks_back_twenty_blocks(service, added, read):
    await claude(service, [user(marked(LONG))])
    longer = [user(LONG), *[user("more")] * added]
    assert (await claude(service, longer, cache_control=MARKER))[0] == read


@pytest.mark.parametrize(("ttl", "seconds"), [("5m", 300), ("1h", 3600)])
async def test_a_read_renews_an_anthropic_entry(service, clock, ttl, seconds):
    reads = []
    for wait in (0, seconds - 1, seconds - 1, seconds + 1):
        clock.now += wait
        reads.append((await claude(service, [user(marked(LONG, ttl=ttl))]))[0])
    assert reads == [0, 1536, 1536, 0]


async def test_settings_lose_the_messages_and_tools_lose_everything(service):
    request = {"messages": [user(marked(LONG))], "system": marked(RULES), "tools": [TOOL]}
    await claude(service, **request)
    for change, read in [
        ({"tool_choice": {"type": "auto"}}, 1536),
        ({"tool_choice": {"type": "none"}}, 1024),
        ({"thinking": {"type": "adaptive"}}, 1024),
        ({"tools": []}, 0),
    ]:
        assert (await claude(service, **request | change))[0] == read


async def test_anthropic_compaction_reads_the_cache(service):
    await claude(service, [user(marked(LONG))])
    reply = await service.anthropic_client().beta.messages.create(
        model="m",
        max_tokens=9,
        system=RULES,
        messages=[user(LONG), assistant(marked(LONG, ttl="1h"))],
        betas=["compact-2026-09-04"],
        extra_body={"compaction": {"type": "summarize"}},
    )
    (work,) = reply.usage.iterations
    assert work.cache_read_input_tokens == 1536
    assert work.cache_creation.ephemeral_1h_input_tokens == 512


async def test_a_server_may_refuse_markers():
    service = SimulatedService(refuses_cache_control=True)
    assert await claude(service, [user(LONG)]) == (0, 0, 1536)
    for marker in ({"cache_control": MARKER}, {"system": marked(RULES)}):
        with pytest.raises(anthropic.BadRequestError, match="cache_control"):
            await claude(service, [user(LONG)], **marker)


async def test_a_summary_is_given_in_context_on_each_api(service):
    said = [user("fact"), assistant("noted"), ASK]
    client, other = service.client(), service.anthropic_client()
    chat = await client.chat.completions.create(model="m", messages=said)
    for text in (
        (await client.responses.create(model="m", input=said)).output_text,
        chat.choices[0].message.content,
        (await other.messages.create(model="m", max_tokens=9, messages=said)).content[0].text,
    ):
        assert text.startswith("<summary2>")
        assert text.endswith("</summary2>")
        assert folded_texts([user(text)]) == ["fact", "noted"]
    assert service.calls == {"chat": 3}

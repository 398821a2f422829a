"""A window goes out as the JSON that we hold only where nobody could tell the difference."""

import json

import pytest

from coordinator import OpenAICompactor
from coordinator.testing import texts
from tests.support import assistant, user

pytestmark = pytest.mark.anyio

HISTORY = [user('a "secret"\né \U0001f600'), assistant("kept")]


def redacting(compact):
    async def wrapper(*arguments):
        *own, items = arguments
        return await compact(*own, json.loads(json.dumps(items).replace("secret", "blank")))

    return wrapper


def subclassed(client, patch):
    class Own(OpenAICompactor):
        compact = redacting(OpenAICompactor.compact)

    return Own(client, "m")


def patched(client, patch):
    compactor = OpenAICompactor(client, "m")
    compactor.compact = redacting(compactor.compact)
    return compactor


def patched_for_all(client, patch):
    patch.setattr(OpenAICompactor, "compact", redacting(OpenAICompactor.compact))
    return OpenAICompactor(client, "m")


def wrapped(client, patch):
    inner = OpenAICompactor(client, "m")

    class Wrapper:
        compact = staticmethod(redacting(inner.compact))

        def __getattr__(self, name):
            return getattr(inner, name)

    return Wrapper()


async def compact_request(open_host, service, compactor):
    async with open_host(compactor=compactor) as host:
        await host.session("s").add_items(HISTORY)
        await host.session("s").compact()
    return service.requests("compact")[-1]


async def test_a_host_sends_what_a_direct_call_would(open_host, service, client):
    compactor = OpenAICompactor(client, "m", instructions="be brief")
    await compactor.compact(HISTORY)
    [direct] = service.requests("compact")
    assert await compact_request(open_host, service, compactor) == direct


@pytest.mark.parametrize("make", [subclassed, patched, patched_for_all, wrapped])
async def test_code_around_a_compactor_gets_the_items(
    open_host, service, client, monkeypatch, make
):
    request = await compact_request(open_host, service, make(client, monkeypatch))
    assert texts(request["input"]) == [text.replace("secret", "blank") for text in texts(HISTORY)]


async def test_code_around_a_client_gets_the_items(open_host, service, client):
    create, seen = client.responses.create, []

    async def watched(**options):
        seen.append(options["input"])
        return await create(**options)

    async with open_host() as host:
        await host.session("plain").respond(client, HISTORY[:1], model="m")
        client.responses.create = watched
        await host.session("watched").respond(client, HISTORY[:1], model="m")
    plain, through_wrapper = service.requests("create")
    assert (seen, plain) == ([HISTORY[:1]], through_wrapper)

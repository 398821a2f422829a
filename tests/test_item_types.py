"""Our rules for items, held against the `openai` client's own types."""

import pytest
from openai.types.responses import ResponseConfigurationUpdateItemParam

from coordinator import InvalidItem
from tests.support import chat

pytestmark = pytest.mark.anyio


def named(name, **more):
    return {"type": "function", "name": name, **more}


def defined(name):
    return {"definition": named(name, parameters={}, strict=False)}


PERSISTENT = {"experimental": {"persistent": {"deadline": "24h"}}}
SERVER = {"type": "mcp", "server_label": "s"}
MERGES = {
    "a removal spares the others": (
        [{"add": [defined("a")]}, {"add": [defined("b")]}, {"remove": [named("b")]}],
        {"add": [defined("a")], "remove": [named("b")]},
    ),
    "a reference keeps its definition": (
        [{"add": [defined("a"), defined("b")]}, {"replace": [{"reference": named("a")}]}],
        {"replace": [defined("a")]},
    ),
    "a tool is restored": (
        [{"remove": [named("a")]}, {"add": [{"reference": named("a")}]}],
        {"add": [{"reference": named("a")}]},
    ),
    "a server takes its methods with it": (
        [{"add": [{"reference": SERVER | {"name": "m"}}]}, {"remove": [SERVER]}],
        {"remove": [SERVER]},
    ),
}


@pytest.mark.parametrize("case", MERGES)
async def test_configuration_updates_merge(open_host, case):
    changes, merged = MERGES[case]
    settings = [{"reasoning": {"effort": "low"}}, *({"tools": c} for c in changes)]
    updates = [
        {"type": "configuration_update", **s} for s in [*settings, {"reasoning": PERSISTENT}]
    ]
    async with open_host() as host:
        await host.session("s").add_items([*updates, *chat(1)])
        await host.session("s").compact()
        last = (await host.session("s").get_items())[-1]
    assert last == {"type": "configuration_update", "reasoning": PERSISTENT, "tools": merged}
    for update in [*updates, last]:
        ResponseConfigurationUpdateItemParam.model_validate(update)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_encrypting_wrapper_is_refused(open_host):
    from agents.extensions.memory import EncryptedSession

    from coordinator.agents import AgentSession

    async with open_host() as host:
        wrapped = EncryptedSession("s", AgentSession("s", host), "a key")
        with pytest.raises(InvalidItem, match="EncryptedSession"):
            await wrapped.add_items(chat(1))
        assert await host.session("s").transcript() == []

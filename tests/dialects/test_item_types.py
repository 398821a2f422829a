"""Our rules for items, held against the `openai` client's own types."""

from typing import Required, get_args, get_origin, get_type_hints

import pytest
from openai.types.responses import (
    ResponseConfigurationUpdateItemParam,
    ResponseInputItemParam,
    ResponseOutputItem,
)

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


def fields_of(param):
    hints = get_type_hints(param, include_extras=True)
    required = {name for name, hint in hints.items() if get_origin(hint) is Required}
    return get_args(get_type_hints(param)["type"])[0], required, set(hints)


INPUTS = [fields_of(param) for param in get_args(ResponseInputItemParam)]
INPUTS = [fields for fields in INPUTS if isinstance(fields[0], str) and fields[0] != "message"]
OUTPUTS = [
    get_args(model.model_fields["type"].annotation)[0]
    for model in get_args(get_args(ResponseOutputItem)[0])
]
UNPAIRED = {
    *("reasoning", "compaction", "compaction_trigger", "additional_tools", "configuration_update"),
    *("file_search_call", "web_search_call", "image_generation_call", "code_interpreter_call"),
    *("mcp_list_tools", "mcp_call", "reasoning_deadline", "current_time_reminder", "message"),
}


def sample(name, required, fields):
    links = {"call_id", "approval_request_id"} & fields
    is_link = name in ("mcp_approval_request", "local_shell_call_output")
    return {"type": name, "id": "link" if is_link else f"x_{name}", **dict.fromkeys(links, "link")}


async def sent(host, name, items):
    await host.session(name).add_items(items)
    async with host.session(name).turn() as turn:
        return turn.input


async def test_every_type_is_known_to_stand_alone_or_is_paired(open_host):
    """A new type fails here until someone has said which it is."""
    samples = {fields[0]: sample(*fields) for fields in INPUTS}
    assert set(OUTPUTS) <= {*samples, "message"}
    async with open_host() as host:
        for name in samples.keys() - UNPAIRED:
            alone = await sent(host, name, [samples[name]])
            assert not alone or (alone[0] == samples[name] and "is unknown" in str(alone[1])), name
        paired = [samples[name] for name in samples.keys() - UNPAIRED]
        paired.sort(key=lambda item: item["type"].endswith(("_output", "_response")))
        assert await sent(host, "all", paired) == paired


FOLLOWERS = [
    f for f in INPUTS if not f[0].endswith(("reasoning", "_trigger", "_output", "_response"))
]


@pytest.mark.parametrize("fields", FOLLOWERS, ids=lambda fields: fields[0])
async def test_an_item_without_its_reasoning_keeps_an_id_only_if_it_must(open_host, fields):
    name, required, _ = fields
    foreign = {"type": "reasoning", "id": "rs_1", "summary": [], "provider_data": {"model": "x"}}
    outputs = [sample(*other) for other in INPUTS if other[0].endswith(("_output", "_response"))]
    async with open_host() as host:
        first, *_ = await sent(host, "s", [foreign, sample(*fields), *outputs])
    assert first["type"] == name
    assert "id" in first or "id" not in required
    if name.endswith("_call") or name == "program":
        assert first.get("id") != f"x_{name}"

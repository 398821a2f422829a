"""The manual's programs run, its links lead somewhere, and it has every public name."""

import ast
import asyncio
import gc
import inspect
import json
import re
import shlex
from contextlib import asynccontextmanager
from pathlib import Path

import agents
import anyio
import attrs
import httpx2
import pytest

import coordinator
from coordinator.testing import PromptCache, SimulatedService, function_call, texts

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TASKS = [page for page in ROOT.glob("docs/*.md") if page.stem not in ("reference", "guarantees")]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


PROGRAMS = {page.stem: blocks(page)[0] for page in sorted([PAGES[0], *TASKS])}
FRAGMENTS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(blocks(page))
    if code not in PROGRAMS.values()
}
PRINTS = {
    "README": re.escape(re.search(r"It prints `(.*?)`", PAGES[0].read_text())[1]),
    "cost": r"^[1-9]\d{3} of \d+ input tokens",
    "erasing": "Still in the window: False",
    "memory": r"(?s)The user wrote on .*4921.*\"id\".*4921",
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def service():
    return SimulatedService(prompt_cache=PromptCache())


@pytest.fixture
def offline(service, client, monkeypatch, tmp_path):
    """Gives a program's names. The clients that it makes reach only the simulated service."""

    @asynccontextmanager
    async def offline():
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("COORDINATOR_DB", raising=False)
        async with service.serve() as url:
            monkeypatch.setenv("OPENAI_BASE_URL", url)
            monkeypatch.setenv("OPENAI_API_KEY", "simulated")
            monkeypatch.setenv("ANTHROPIC_BASE_URL", url.removesuffix("/v1"))
            monkeypatch.setenv("ANTHROPIC_API_KEY", "simulated")
            agents.set_default_openai_client(client, use_for_tracing=False)
            yield (names := {})
            # A client that was left open closes itself when collected, which needs a loop. Of
            # LangChain's, the first pass frees only the model that holds it.
            names.clear()
            for _ in range(2):
                gc.collect()
                await anyio.wait_all_tasks_blocked()
        assert service.rejections == []

    return offline


@pytest.mark.anyio
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "chat-backend"])
async def test_a_page_opens_with_a_whole_program(name, offline, service, capsys, monkeypatch):
    # On this test's loop, since a client that LangChain leaves open would outlive any other.
    monkeypatch.setattr(asyncio, "run", lambda main: anyio.from_thread.run(lambda: main))
    if name == "tool-loop":
        service.script([function_call("clock", {})])
    async with offline() as names:
        await anyio.to_thread.run_sync(exec, compile(PROGRAMS[name], name, "exec"), names)
    assert re.search(PRINTS.get(name, r"\w"), capsys.readouterr().out)
    if name == "tool-loop":
        assert texts(service.requests("create")[-1]["input"])[-1] == "noon"


@pytest.mark.anyio
@pytest.mark.parametrize("has_key", [True, False])
async def test_the_chat_backend_answers_its_pages_commands(has_key, offline, service, monkeypatch):
    post, get = map(shlex.split, blocks(ROOT / "docs/chat-backend.md", "sh")[-1].splitlines())
    async with offline() as names:
        if not has_key:
            monkeypatch.delenv("OPENAI_API_KEY")
        exec(PROGRAMS["chat-backend"], names)
        app = names["app"]
        http = httpx2.AsyncClient(transport=httpx2.ASGITransport(app))
        async with app.router.lifespan_context(app), http:
            first, repeat = [
                await http.post(f"http://{post[2]}", json=json.loads(post[4])) for _ in range(2)
            ]
            history = (await http.get(f"http://{get[1]}")).json()

    def said(response):
        text, end, _ = response.text.partition("event: end")
        assert end
        return "".join(map(json.loads, re.findall("^data: (.*)", text, re.MULTILINE)))

    assert texts(history.values()) == ["Hello", said(first)] == ["Hello", said(repeat)]
    assert len(service.requests("create")) == has_key


@pytest.mark.anyio
@pytest.mark.parametrize("name", FRAGMENTS)
async def test_a_fragment_runs(name, offline, open_host, client):
    code = compile(FRAGMENTS[name], name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    async with offline() as names, open_host() as host:
        names.update(host=host, session=host.session("ada"), client=client)
        if code.co_flags & inspect.CO_COROUTINE:
            await eval(code, names)
        else:
            await anyio.to_thread.run_sync(eval, code, names)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_source_names_only_pages_that_exist():
    files = [path for top in ("coordinator", "benchmarks") for path in (ROOT / top).rglob("*.py")]
    named = {page for path in files for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_every_public_name_and_option_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    options = [*attrs.fields_dict(coordinator.Limits), *attrs.fields_dict(coordinator.Policy)]
    methods = [name for name in vars(coordinator.Session) if not name.startswith("_")]
    assert {*coordinator.__all__, *options, *methods} - words == set()

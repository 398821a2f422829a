"""The manual's snippets run, its links lead somewhere, and its tables match the code."""

import ast
import gc
import inspect
import re
from pathlib import Path

import agents
import anyio
import attrs
import pytest

import coordinator

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("name", SNIPPETS)
async def test_a_snippet_runs(name, open_host, service, client, monkeypatch, tmp_path):
    code = compile(SNIPPETS[name], name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    monkeypatch.chdir(tmp_path)
    async with service.serve() as url, open_host() as host:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "simulated")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url.removesuffix("/v1"))
        monkeypatch.setenv("ANTHROPIC_API_KEY", "simulated")
        agents.set_default_openai_client(client, use_for_tracing=False)
        names = {"host": host, "session": host.session("user-42"), "client": client}
        if code.co_flags & inspect.CO_COROUTINE:
            await eval(code, names)
        else:
            await anyio.to_thread.run_sync(eval, code, names)
        # A client that a snippet left open closes itself when collected, which needs this loop.
        names.clear()
        # Of LangChain's, the first pass frees only the model that holds it.
        for _ in range(1 + name.startswith("langchain")):
            gc.collect()
            await anyio.wait_all_tasks_blocked()
    assert service.rejections == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_every_public_name_and_option_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    options = [*attrs.fields_dict(coordinator.Limits), *attrs.fields_dict(coordinator.Policy)]
    assert [name for name in [*coordinator.__all__, *options] if name not in manual] == []

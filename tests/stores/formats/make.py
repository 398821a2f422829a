"""Write the sample databases of a new format version: `python -m tests.stores.formats.make`."""

import json
import subprocess
from pathlib import Path

import agents
import anyio
import msgspec

from coordinator import CompactionError, Coordinator, OpenAICompactor
from coordinator.agents import AgentSession
from coordinator.stores.protocol import FORMAT_VERSION
from coordinator.testing import Fault, SimulatedService, function_call
from tests.support import assistant, call, chat, output, user
from tests.support.postgres import Server, find_program

FOLDER = Path(__file__).parent


@agents.function_tool(needs_approval=True)
def risky() -> str:
    return "done"


async def fill(host, service):
    client = service.client()
    await host.session("plain").add_items([user("NUL \0 and é"), call("c"), output("c")], key="k")
    await host.session("cleared").add_items(chat(1))
    await host.session("cleared").clear_session()

    folded = host.session("folded")
    await folded.add_items([{"role": "system", "content": "rules"}, user("SECRET"), user("oops")])
    await folded.pop_item()
    async with folded.turn("filtered") as turn:
        await turn.record({"output": [assistant("a")]}, sent=turn.input[::2])
    for number in range(3):
        await folded.respond(client, f"q{number}", model="m", key=f"k{number}")
        await folded.compact()
        if number == 0:
            await folded.drop_originals()
    await folded.add_items(chat(1))
    service.fail("compact", Fault.SERVER_ERROR)
    try:
        await folded.compact()
    except CompactionError:
        await folded.respond(client, "last", model="m")

    service.script([function_call("risky", {})])
    agent = agents.Agent(name="a", model=agents.OpenAIResponsesModel("m", client), tools=[risky])
    await agents.Runner.run(agent, "do it", session=AgentSession("paused", host))

    edited = host.session("edited")
    await edited.set_metadata({"title": "é"})
    await edited.add_items([user("card 1234"), call("c"), output("c"), *chat(2)])
    await edited.erase((await edited.originals())[1].id)
    async with edited.turn("redacted") as turn:
        await turn.record({"output": [assistant("a")]}, sent=[user("card ****"), *turn.input[1:]])
    await edited.compact()
    await host.session("keyed").respond(client, "once", model="m", key="k")
    await host.session("followed").follow(chat(2))


async def contents(host):
    found = {}
    for info in await host.sessions():
        session = host.session(info.session_id)
        found[info.session_id] = {
            "window": await session.get_items(),
            "export": await session.export(),
            "status": await session.status(),
            "info": info,
        }
    return msgspec.json.decode(msgspec.json.encode(found))


async def make(db, name):
    service = SimulatedService()
    async with Coordinator(db, compactor=OpenAICompactor(service.client(), "m")) as host:
        await fill(host, service)
        with (FOLDER / f"{name}.json").open("x") as expected:
            print(json.dumps(await contents(host)), file=expected)


if __name__ == "__main__":
    agents.set_tracing_disabled(True)
    anyio.run(make, FOLDER / f"v{FORMAT_VERSION}-sqlite.db", f"v{FORMAT_VERSION}-sqlite")
    with Server.throwaway() as server:
        anyio.run(make, f"{server.url}?schema=sample", f"v{FORMAT_VERSION}-postgres")
        options = ["--inserts", "--no-owner", "--schema", "sample", server.url]
        dump = subprocess.check_output([find_program("pg_dump"), *options], text=True)
    statements = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\"))]
    (FOLDER / f"v{FORMAT_VERSION}-postgres.sql").write_text("\n".join(statements) + "\n")

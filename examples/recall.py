"""An Agents SDK agent recovers a fact that compaction has folded away.

python examples/recall.py
"""

import asyncio
import json

from agents import Agent, OpenAIResponsesModel, set_tracing_disabled
from model import connect

from coordinator import Coordinator, OpenAICompactor
from coordinator.agents import AgentSession, recall_tools

EARLIER = [
    {"role": "user", "content": "Book me somewhere to leave my bags in Oslo."},
    {"role": "assistant", "content": "Done. Your locker is number 17, and it opens with 4921."},
    {"role": "user", "content": "What should I see there?"},
    {"role": "assistant", "content": "The opera house, and then the fjord by ferry."},
]


async def main() -> None:
    set_tracing_disabled(True)
    client, model = connect()
    agent = Agent(
        name="assistant",
        instructions="If you no longer see a detail, search the history before you answer.",
        model=OpenAIResponsesModel(model, client),
        tools=[*recall_tools()],
    )
    async with client, Coordinator(":memory:", compactor=OpenAICompactor(client, model)) as host:
        session = host.session("ada")
        await session.add_items(EARLIER)
        await session.compact()
        print("The window shows the code:", "with 4921" in json.dumps(await session.get_items()))

        result = await AgentSession("ada", host).run(agent, "What opens my locker?")
        print(result.final_output)


if __name__ == "__main__":
    asyncio.run(main())

"""A tool loop of your own, on trio, for several users at once.

python examples/trio_tools.py
"""

import json

import trio
from model import connect
from openai import AsyncOpenAI

from coordinator import Coordinator, OpenAICompactor, Policy, Session

WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def weather(city: str) -> str:
    return f"It is sunny in {city}."


async def ask(session: Session, client: AsyncOpenAI, model: str, question: str) -> str:
    async with session.turn(question) as turn:
        while True:
            response = await turn.respond(client, model=model, tools=[WEATHER])
            calls = [item for item in response.output if item.type == "function_call"]
            if not calls:
                return response.output_text
            await turn.add_items(
                {
                    "type": "function_call_output",
                    "call_id": call.call_id,
                    "output": weather(**json.loads(call.arguments)),
                }
                for call in calls
            )


async def main() -> None:
    client, model = connect()
    compactor = OpenAICompactor(client, model=model)
    policy = Policy(trigger_items=4)  # low, so that a short chat shows a compaction

    async def travel(session: Session, *cities: str) -> None:
        for city in cities:
            answer = await ask(session, client, model, f"How is the weather in {city}?")
            print(f"{session.session_id}: {answer}")

    async with client, Coordinator("weather.db", compactor=compactor, policy=policy) as host:
        async with trio.open_nursery() as users:
            users.start_soon(travel, host.session("ada"), "Oslo", "Lima", "Accra")
            users.start_soon(travel, host.session("lin"), "Hanoi", "Quito", "Perth")
        await host.idle()
        for info in await host.sessions():
            print(f"{info.session_id}: {info.items} items are stored, and {info.covers} folded.")


if __name__ == "__main__":
    trio.run(main)

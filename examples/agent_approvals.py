"""An Agents SDK agent whose tool needs a person's approval, over a session that compacts.

python examples/agent_approvals.py
"""

import asyncio

from agents import Agent, OpenAIResponsesModel, function_tool, set_tracing_disabled
from model import connect

from coordinator import Coordinator, OpenAICompactor, Policy
from coordinator.agents import AgentSession


@function_tool(needs_approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return f"Order {order} is refunded."


async def converse(agent: Agent, session: AgentSession, request: str) -> str:
    result = await session.run(agent, request)
    while result.interruptions:
        state = result.to_state()
        for call in result.interruptions:
            # In a thread, so that compaction goes on while the person thinks.
            answer = await asyncio.to_thread(input, f"Allow {call.name} {call.arguments}? [y/N] ")
            if answer.lower() == "y":
                state.approve(call)
            else:
                state.reject(call)
        result = await session.run(agent, state)
    return str(result.final_output)


async def main() -> None:
    set_tracing_disabled(True)
    client, model = connect()
    agent = Agent(name="Support", model=OpenAIResponsesModel(model, client), tools=[refund])
    compactor = OpenAICompactor(client, model=model)
    policy = Policy(trigger_items=4)  # low, so that a short chat shows a compaction

    async with client, Coordinator("support.db", compactor=compactor, policy=policy) as host:
        session = AgentSession("customer-7", host)
        for order in ("A17", "B52", "C90"):
            print(await converse(agent, session, f"Please refund order {order}."))
        await host.idle()
        status = await host.session("customer-7").status()
        print(f"{status.items} items are stored, and {status.covers} of them are folded.")


if __name__ == "__main__":
    asyncio.run(main())

"""Small things that many tests say."""

import anyio

from coordinator.testing import check_window, folded_texts, texts


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def call(call_id, arguments="{}"):
    return {"type": "function_call", "call_id": call_id, "name": "tool", "arguments": arguments}


def output(call_id, text="done"):
    return {"type": "function_call_output", "call_id": call_id, "output": text}


def thought(name):
    return {"type": "reasoning", "id": f"rs_{name}", "summary": [], "encrypted_content": "opaque"}


def chat(turns, start=0, padding=0):
    pad = "." * padding
    return [
        item
        for n in range(start, start + turns)
        for item in (user(f"q{n}"), assistant(f"a{n}{pad}"))
    ]


def kinds(items):
    return [item.get("role") or item["type"] for item in items]


def sent_to_compactor(service):
    return [text for body in service.requests("compact") for text in texts(body.get("input") or [])]


def of_type(events, kind):
    return [event for event in events if isinstance(event, kind)]


async def assert_nothing_lost(session):
    """The window is valid, and shows or has folded every text of the transcript."""
    async with session.turn(overlap=True) as turn:
        check_window(turn.input)
    window = await session.get_items()
    assert set(texts(await session.transcript())) <= {*texts(window), *folded_texts(window)}


async def gather(*calls):
    """Run coroutines at once. Their errors are returned among the results."""
    results = [None] * len(calls)

    async def run(index):
        try:
            results[index] = await calls[index]
        except Exception as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index in range(len(calls)):
            tasks.start_soon(run, index)
    return results


async def during_compaction(service, session, action, **options):
    """Hold the compactor, await `action()`, then let it answer. Returns the outcome."""
    gate = service.hold("compact")

    async def act():
        await gate.arrived()
        try:
            await action()
        finally:
            gate.release()

    outcome, error = await gather(session.compact(**options), act())
    if error is not None:
        raise error
    return outcome

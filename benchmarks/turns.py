"""Turns that stream, change provider, clear, carry pins or move between workers. Ours alone.

Each is timed through the async and the blocking host, on a small and a large session.
"""

import itertools
from contextlib import AsyncExitStack
from functools import partial
from operator import attrgetter

from benchmarks import traffic
from benchmarks.canned import MODEL, CannedService
from benchmarks.interfaces import INTERFACES, opened, read_stream
from benchmarks.scale import Instant, median_ms
from coordinator import Policy

OPTIONS = {"compactor": Instant(), "policy": Policy(trigger_tokens=None)}


class Api:
    def __init__(self, history, client, **options):
        self.history, self._client, self._options = history, client, {"model": MODEL, **options}

    def respond(self, session):
        return session.respond(self._client, "q", **self._options)

    def stream(self, session, read):
        return read_stream(session.stream(self._client, "q", **self._options), read)


def apis():
    service = CannedService()
    return {
        "Responses": Api(traffic.history, service.client()),
        "Chat": Api(traffic.chat_history, service.client(), api="chat"),
        "Anthropic": Api(traffic.anthropic_history, service.anthropic_client(), max_tokens=99),
    }


async def _filled(host, name, items):
    session = host.session(name)
    await session.delete()
    await session.add_items(items)
    return session


def _events(stream):
    return stream


async def _streams(open_host, count, median):
    host, figures = await open_host(), {}
    for name, api in apis().items():
        session = await _filled(host, name, api.history(count))
        await api.stream(session, _events)
        for what, call in {
            "respond": partial(api.respond, session),
            "stream 400 deltas as text": partial(api.stream, session, attrgetter("text_stream")),
            "stream them as events": partial(api.stream, session, _events),
        }.items():
            figures[f"{name}: {what}"] = await median(call)
    return figures


async def _switches(open_host, count, median):
    host, figures, known = await open_host(), {}, apis()
    for old, new in (("Responses", "Anthropic"), ("Anthropic", "Chat"), ("Chat", "Responses")):
        fill = partial(_filled, host, "switching", known[old].history(count))
        respond = partial(known[new].respond, host.session("switching"))
        figures[f"{old} to {new}: the first turn"] = await median(respond, before=fill)
        figures[f"{old} to {new}: later turns"] = await median(respond)
    return figures


async def _clearing(open_host, count, median):
    """The recorded coding session, under a trigger that it has just reached."""
    items, api = traffic.window(min(count * 100, 120_000)), apis()["Responses"]
    tokens = (await (await _filled(await open_host(), "clearing", items)).status()).tokens
    host = await open_host(compactor=None, policy=Policy(trigger_tokens=tokens, clear=True))
    respond = partial(api.respond, host.session("clearing"))

    async def show_once():
        """Only what a model was shown can be cleared."""
        await _filled(host, "clearing", items)
        await respond()

    return {
        "clearing: the turn that clears": await median(respond, before=show_once),
        "clearing: later turns": await median(respond),
    }


async def _pins(open_host, count, median):
    host, figures, edits = await open_host(), {}, itertools.count()
    for name, api in apis().items():
        session = await _filled(host, "pinned", api.history(count))
        for n in range(10):
            await session.pin(f"note {n}", "Keep the tests green. " * 10)
        await api.respond(session)
        figures[f"{name}: respond with ten pins"] = await median(partial(api.respond, session))
    figures["pin"] = await median(lambda: session.pin("note 0", f"Step {next(edits)}"))
    return figures


async def _workers(open_host, count, median):
    first, second, api = await open_host(), await open_host(), apis()["Responses"]
    sessions = [await _filled(first, "shared", api.history(count)), second.session("shared")]
    for session in sessions:
        await api.respond(session)
    in_turn = itertools.cycle(sessions)
    return {"two workers take turns": await median(lambda: api.respond(next(in_turn)))}


async def _through_each_interface(measure, path, shrink):
    rows, counts = {}, (20, 2_000) if shrink == 1 else (20,)
    median = partial(median_ms, times=5 if shrink == 1 else 1)
    for count, interface in itertools.product(counts, INTERFACES):
        async with AsyncExitStack() as stack:
            db = path.with_name(f"{interface}-{count}")
            open_host = partial(opened, stack, interface, db, **OPTIONS)
            for name, ms in (await measure(open_host, count, median)).items():
                rows.setdefault(f"{name}, ms", {})[f"{count:,} items, {interface}"] = ms
    return rows


streams, switches, clearing, pins, workers = MEASURES = [
    partial(_through_each_interface, measure)
    for measure in (_streams, _switches, _clearing, _pins, _workers)
]

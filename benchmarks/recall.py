"""How much a search finds, and how long it takes. Ours alone."""

import json
import os
import random
import statistics
from functools import partial
from itertools import accumulate
from pathlib import Path

from benchmarks.scale import Instant, median_ms
from coordinator import Coordinator

CREDIT = "LoCoMo (snap-research/LoCoMo, CC BY-NC 4.0)"


async def evidence_recall(db, conversations):
    """For each question, the share of its evidence that ten hits hold, with everything folded."""
    shares = []
    async with Coordinator(db, compactor=Instant()) as host:
        for conversation in conversations:
            session = host.session(conversation["session_id"])
            await session.add_items(conversation["items"])
            await session.compact()
            for question in conversation["questions"]:
                found = {hit.position for hit in await session.search(question["question"])}
                evidence = set(question["evidence"])
                shares.append(len(found & evidence) / len(evidence))
    return shares


async def locomo(db, shrink):
    if not (folder := os.environ.get("COORDINATOR_RECORDINGS")):
        return {}
    lines = (Path(folder) / "recall.jsonl").read_text().splitlines()
    conversations = [json.loads(line) for line in (lines if shrink == 1 else lines[:1])]
    for conversation in conversations:
        conversation["questions"] = conversation["questions"][::shrink]
    shares = await evidence_recall(db, conversations)
    name = f"share of evidence in ten hits, {len(shares)} questions of {CREDIT}"
    return {name: statistics.mean(shares)}


def messages(count):
    """Forty made-up words each, by Zipf's law. `w0` is in 98% of them, and `w3` in 60%."""
    chance, words = random.Random(0), [f"w{rank}" for rank in range(20_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    return [
        {
            "role": ("user", "assistant")[number % 2],
            "content": " ".join(chance.choices(words, cum_weights=weights, k=40)),
        }
        for number in range(count)
    ]


QUERIES = {
    "rare words": "w5000 w9000 w15000",
    "mixed words": "w2 w40 w300 w7000",
    "the three commonest words": "w0 w1 w2",
}


async def search_speed(db, shrink):
    figures = {}
    async with Coordinator(db) as host:
        for count in (1_000, 100_000) if shrink == 1 else [100]:
            session, size = host.session(f"search-{count}"), f"{count:,} items, ms"
            await session.add_items(messages(count))
            append = partial(session.add_items, messages(1))
            search = partial(session.search, QUERIES["mixed words"])
            figures[f"append with no index, {size}"] = await median_ms(append, times=101)
            figures[f"first search, {size}"] = await median_ms(search, times=1)
            for name, query in QUERIES.items():
                repeated = await median_ms(partial(session.search, query))
                figures[f"repeated search for {name}, {size}"] = repeated
            figures[f"search after an append, {size}"] = await median_ms(search, before=append)
            figures[f"append with an index, {size}"] = await median_ms(append, times=101)
    return figures


MEASURES = (locomo, search_speed)

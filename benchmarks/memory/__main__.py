"""Count the facts and the files that outlive summaries. Nothing here is timed."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

import anyio

from benchmarks.memory import files, questions, sides, talk
from benchmarks.memory.facts import CHECK, TUNING

RESULTS = Path(__file__).parents[1] / "results"
TALK_TOKENS = 9_000
SIDES = {
    "coordinator": sides.ours,
    "coordinator, `kept_tokens=0`": partial(sides.ours, kept_tokens=0),
    "LangChain's summariser": sides.langchain,
}


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def share(part, whole):
    return f"{part} of {whole} ({part / whole:.0%})"


def talks(conversations, facts, tokens, count):
    """Each with the next ten facts, and from the next conversation."""
    for number in range(count):
        first = number * talk.FACTS_IN_A_TALK % len(facts)
        planted = facts[first : first + talk.FACTS_IN_A_TALK]
        plain = talk.of_length(conversations, number % len(conversations), tokens)
        yield talk.with_facts(plain, planted, seed=number), planted


async def facts_held(side, cases):
    runs = [(await side(exchanges), facts) for exchanges, facts in cases]
    pairs = [(fact, run.request) for run, facts in runs for fact in facts]
    return [
        share(sum(talk.is_held(*pair) for pair in pairs), len(pairs)),
        sum(talk.is_stale(*pair) for pair in pairs),
        f"{fmean(size for run, _ in runs for size in run.sizes):,.0f}",
        f"{fmean(run.summaries for run, _ in runs):.1f}",
    ]


async def facts_table(plan):
    rows = []
    for label, conversations, facts, tokens, count, names in plan:
        for name in names:
            cases = talks(conversations, facts, tokens, count)
            rows.append([label, f"{tokens:,}", name, *await facts_held(SIDES[name], cases)])
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = ["Facts", "Talk, tokens", "Side", "Still in the request", "Without their correction"]
    header += ["Mean request, tokens", "Summaries"]
    title = f"Model-labelled facts, a {sides.CONTEXT:,}-token context, a summariser that keeps none"
    return table(title, header, rows)


async def files_table(folder):
    rows = []
    for name in ("agents.jsonl.xz", "more/coding.jsonl.xz"):
        for context in (128_000, 32_000):
            found = await files.still_named(files.sessions(folder / name), context)
            kept = f"{fmean(found.kept_tokens):,.0f}"
            rows.append([f"`{name}`", f"{context:,}", share(found.named, found.needed), kept])
    header = ["Recording", "Context", "Still named", "Kept text, tokens"]
    return table("Files that an agent needed again after a summary", header, rows)


async def real_table(server, summarises, conversations, names):
    ((exchanges, facts),) = talks(conversations, CHECK, TALK_TOKENS, 1)
    rows = []
    for name in names:
        run = await SIDES[name](exchanges, server if summarises else None)
        answers = await questions.answers(server, run.request, facts)
        right = sum(map(questions.is_right, facts, answers))
        held = sum(talk.is_held(fact, run.request) for fact in facts)
        rows.append([name, run.summaries, *(f"{n} of {len(facts)}" for n in (held, right))])
    header = ["Side", "Summaries", "Word for word in the request", "Answered"]
    summariser = "its own summaries" if summarises else "summaries that keep nothing"
    return table(
        f"A real model on the check's model-labelled facts, after {summariser}", header, rows
    )


async def main(options):
    everyone, ours = list(SIDES), list(SIDES)[:1]
    if options.quick:
        print(await facts_table([("tuning", [talk.made_up()], TUNING, 2_000, 1, list(SIDES)[:2])]))
        return
    folder = Path(options.recordings)
    tuning, check = (talk.recorded(folder / n) for n in ("recall.jsonl", "more/recall.jsonl.xz"))
    if options.server:
        name = "memory-real.md"
        tables = [await real_table(options.server, options.summarise, check, everyone[::2])]
    else:
        plan = [
            ("check", check, CHECK, TALK_TOKENS, 15, ours),
            ("check", check, CHECK, TALK_TOKENS, 3, everyone[1:]),
            ("tuning", tuning, TUNING, TALK_TOKENS, 15, ours),
            ("check", check, CHECK, 10 * TALK_TOKENS, 3, ours),
            ("tuning", tuning, TUNING, 10 * TALK_TOKENS, 3, ours),
        ]
        name, tables = "memory.md", [await facts_table(plan), await files_table(folder)]
    text = "\n".join([*tables, f"The small talk is from {talk.CREDIT}.\n"])
    (RESULTS / name).write_text(text)
    print(text)


def parse(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="made-up talk; writes no results")
    parser.add_argument("--recordings", default=os.environ.get("COORDINATOR_RECORDINGS"))
    parser.add_argument("--server", help="the URL of a real model's Chat API, ending in /v1")
    parser.add_argument("--summarise", action="store_true", help="it writes the summaries too")
    options = parser.parse_args(arguments)
    if not (options.quick or options.recordings):
        parser.error("give --recordings or set COORDINATOR_RECORDINGS, or use --quick")
    return options


if __name__ == "__main__":
    anyio.run(main, parse())

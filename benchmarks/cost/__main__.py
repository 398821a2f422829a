"""Replay agent sessions through each library, and report dollars beside short steps."""

import argparse
import ast
import itertools
import os
import sys
from functools import partial
from pathlib import Path

import attrs

from benchmarks.cost import peers, sessions, table
from benchmarks.cost.ours import Ours
from benchmarks.cost.provider import MODELS, Provider
from benchmarks.cost.reading import needs_of
from coordinator import Policy

RESULTS = Path(__file__).parents[1] / "results" / "cost.json"
DAY = 86_400
SIDES = {
    "no-compaction": Ours(
        None, by_hand=True, policy={"context_tokens": None, "trigger_tokens": None}
    ),
    "ours": Ours(),
    "ours-by-hand": Ours(by_hand=True),
    "ours-summary": Ours("summary"),
    "ours-recall": Ours(recall=True),
    "ours-recall-30k": Ours(recall=True, policy={"trigger_tokens": 30_000}),
    "ours-summary-recall": Ours("summary", recall=True),
    "agents-sdk": peers.Peer(peers.agents_sdk, ("openai",)),
    "langchain": peers.Peer(peers.langchain),
    "pydantic-ai": peers.Peer(peers.pydantic_ai),
}


def _policy_values(text):
    name, _, values = text.partition("=")
    if name not in attrs.fields_dict(Policy):
        raise argparse.ArgumentTypeError(f"Policy has no argument {name!r}")
    return [(name, _literal(value)) for value in values.split(",")]


def _literal(text):
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost", description=__doc__)
    add = parser.add_argument
    add("--side", nargs="+", choices=SIDES, default=list(SIDES))
    add("--provider", nargs="+", choices=MODELS, default=list(MODELS))
    add("--sessions", nargs="+", choices=sessions.GROUPS, default=["all"])
    add(
        "--policy",
        nargs="+",
        type=_policy_values,
        default=[],
        metavar="NAME=VALUE[,VALUE...]",
        help="arguments of our Policy; each combination of values gets a row",
    )
    add("--openai-seconds", type=int, default=DAY, help="how long OpenAI keeps an unused prefix")
    add("--quick", action="store_true", help="replay generated traffic; needs no recordings")
    add("--save", action="store_true", help="merge the bills into --results and its .md table")
    add("--compare", action="store_true", help="also show the rows that --results holds")
    add("--results", type=Path, default=RESULTS)
    return parser


def _variants(arguments):
    """Each row's label, side and provider. A label names all that differs from the defaults."""
    for name, provider in itertools.product(arguments.side, arguments.provider):
        side = SIDES[name]
        if provider == "openai" and arguments.openai_seconds != DAY:
            name += f", cache of {arguments.openai_seconds} s"
        if provider not in side.providers:
            continue
        if not isinstance(side, Ours):
            yield name, side, provider
            continue
        for chosen in itertools.product(*arguments.policy):
            label = ", ".join([name, *(f"{key}={value}" for key, value in chosen)])
            yield label, attrs.evolve(side, policy=side.policy | dict(chosen)), provider


def main(argv=None):
    parser = _parser()
    arguments = parser.parse_args(argv)
    groups = ["generated"] if arguments.quick else arguments.sessions
    names = {name for group in groups for name in sessions.GROUPS[group]}
    recordings = [sessions.generated()] if "generated" in names else []
    if names - {"generated"}:
        if not (folder := os.environ.get("COORDINATOR_RECORDINGS")):
            parser.error("set COORDINATOR_RECORDINGS to the recordings' folder, or use --quick")
        recordings += sessions.recorded(folder, names)
    needs = {recording.name: needs_of(recording) for recording in recordings}

    bills = {}
    for label, side, provider in _variants(arguments):
        for recording in recordings:
            make = partial(Provider, provider, recording, needs[recording.name])
            bill = side.replay(partial(make, openai_seconds=arguments.openai_seconds))
            if bill["steps"] != len(recording.steps):
                raise RuntimeError(f"{label} left {recording.name} after {bill['steps']} steps")
            figures = {key: round(value, 4) for key, value in bill.items() if value}
            newest = {label: {provider: {recording.name: figures}}}
            table.merge(bills, newest)
            if arguments.save:
                table.save(arguments.results, newest)
            print(f"{label}, {provider}, {recording.name}: ${bill['dollars']:.2f}", file=sys.stderr)
    print(
        table.markdown(
            table.merge(table.load(arguments.results) if arguments.compare else {}, bills)
        )
    )


if __name__ == "__main__":
    main()

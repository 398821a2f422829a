"""Bills by side, provider and session: saved, merged, and added up for each group of sessions."""

import json
from collections import Counter

from benchmarks.cost.provider import MODELS
from benchmarks.cost.sessions import GROUPS

_TITLES = {
    "all": "All eight sessions",
    "tuning": "The tuning half",
    "held-out": "The held-out half",
    "coding": "Another coding session, with made-up times",
    "generated": "Generated traffic",
}
_COLUMNS = (
    "Side",
    "Model",
    "Dollars",
    "Short steps",
    "Summaries",
    "Their dollars",
    "Their input from cache",
    "Requests over the limit",
)
_PREFACE = """# What a replay would cost

Written by `python -m benchmarks.cost --save`. The libraries are real; the model, its cache and its
summaries are simulated. A step is short if its recorded call uses a name or a line that the history
held and the request no longer does. A replay cannot show whether the agent would still succeed.

"""


def load(path):
    return json.loads(path.read_text()) if path.exists() else {}


def merge(bills, newer):
    for side, providers in newer.items():
        for provider, sessions in providers.items():
            bills.setdefault(side, {}).setdefault(provider, {}).update(sessions)
    return bills


def save(path, newer):
    bills = merge(load(path), newer)
    lines = (f"{json.dumps(side)}: {json.dumps(bill)}" for side, bill in bills.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    path.with_suffix(".md").write_text(_PREFACE + markdown(bills))


def markdown(bills):
    """A row appears only where every session of the group was replayed."""
    sections = []
    for group, names in GROUPS.items():
        rows = [
            _row(side, model, [sessions[name] for name in names])
            for provider, model in MODELS.items()
            for side in bills
            if (sessions := bills[side].get(provider, {})).keys() >= set(names)
        ]
        if rows:
            rule = ["---"] * 2 + ["--:"] * (len(_COLUMNS) - 2)
            table = "".join(f"| {' | '.join(row)} |\n" for row in (_COLUMNS, rule, *rows))
            sections.append(f"## {_TITLES[group]}\n\n{table}")
    return "\n".join(sections)


def _row(side, model, bills):
    total = sum(map(Counter, bills), Counter())
    lost = total["failed_summaries"] + total["discarded_summaries"]
    return (
        side,
        model,
        f"{total['dollars']:.2f}",
        f"{total['short_steps']} ({total['short_steps'] / total['steps']:.1%})",
        f"{total['summaries']}" + (f" ({lost} lost)" if lost else ""),
        f"{total['summary_dollars']:.2f}",
        f"{total['summary_input_read'] / total['summary_input']:.0%}" if total["summaries"] else "",
        f"{total['overflows']}",
    )

"""Whether the files that a recorded agent needed again are still named after a summary."""

import json
import lzma
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.memory.sides import Forgetful
from coordinator import Coordinator, Policy

_ITEMS_AT_A_TIME = 10


class Named(NamedTuple):
    named: int
    needed: int
    kept_tokens: list
    """What each checkpoint holds besides its summary."""


def sessions(path):
    with lzma.open(path, "rt") as lines:
        return [json.loads(line)["items"] for line in lines]


def _files(items):
    calls = [json.loads(item["arguments"]) for item in items if "arguments" in item]
    return {call[key] for call in calls for key in ("path", "file_path") if call.get(key)}


async def still_named(recorded, context):
    """Everything is folded at each trigger, so no file is named merely by the latest turn."""
    named, needed, kept = 0, 0, []
    policy = Policy(context_tokens=context)
    with tempfile.TemporaryDirectory() as folder:
        async with Coordinator(Path(folder) / "db", compactor=Forgetful(), policy=policy) as host:
            for number, items in enumerate(recorded):
                session = host.session(str(number))
                for cut in range(_ITEMS_AT_A_TIME, len(items), _ITEMS_AT_A_TIME):
                    await session.add_items(items[cut - _ITEMS_AT_A_TIME : cut])
                    if (await session.status()).tokens < policy.trigger_tokens:
                        continue
                    await session.compact()
                    window = await session.get_items()
                    text = json.dumps(window, ensure_ascii=False)
                    again = _files(items[:cut]) & _files(items[cut:])
                    named += sum(f'{name}\\"' in text for name in again)
                    needed += len(again)
                    kept.append(len(json.dumps(window[2:4], ensure_ascii=False).encode()) // 4)
    return Named(named, needed, kept)

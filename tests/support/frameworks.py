"""What the adapters' tests read from the simulated service."""

import json

from coordinator.testing import folded_texts, texts


def sent(service, at=-1):
    body = service.requests("create")[at]
    return body.get("messages") or body["input"]


def summarised(service):
    """The texts in the records behind the latest request's summary."""
    lines = "\n".join(folded_texts(sent(service))).splitlines()
    return texts(json.loads(line) for line in lines if line.startswith('{"role"'))


def known(service):
    """Every text that the latest request showed or had folded."""
    return {*texts(sent(service)), *summarised(service)}

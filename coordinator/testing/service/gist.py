"""A few words from a text, so that a simulated summary is on topic, as a real one would be."""

import math
import re
from collections import Counter

_TERMS = re.compile(r"[^\W_]{4,}|\b\d{3}\b")
_JSON_SYNTAX = re.compile(r'"(type|role|status|\w*id)": ?"[^"]*"|"\w+":|\\[nt]')
_ITEM_LINES = re.compile(r'^\{(?!"type":"date").*', re.MULTILINE)
"""Not a line that only gives the date, whose note would crowd out a short history's own words."""
_MOST_BYTES = 480


def gist(text: str) -> str:
    """The commonest words come first, so a fact that a test planted is seldom among them."""
    lines = "\n".join(_ITEM_LINES.findall(text))
    counts = Counter(term[:40] for term in _TERMS.findall(_JSON_SYNTAX.sub(" ", lines)))
    ranked = sorted(counts, key=lambda term: (not term.isalpha(), -counts[term]))
    chosen = " ".join(ranked[: math.ceil(3 * math.sqrt(len(counts)))])
    return chosen.encode()[:_MOST_BYTES].decode(errors="ignore")

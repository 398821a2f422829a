"""Noticing a server that drops what does not fit its context, and says so only in its usage.

A low count proves nothing, since tokenizers differ. So a doubtful request is sent again with a
few more words and no room to reply: an honest count grows, and a truncated one stays.
"""

import re

PADDING = "\n" + " ".join(f"end{number}" for number in range(16))

_LEAST_KEPT = 1_000
_RARE_BYTES_PER_TOKEN = 5.0
_HIGH_BYTES_PER_TOKEN = 4.2
# Tokenizers split text at least this finely before they look anything up.
_PIECES = re.compile(r"[^\W\d]+|\d{1,3}|(?<!\w)[^\w\s]{2,}")


def is_doubtful(counted: int, text: str) -> bool:
    if counted < _LEAST_KEPT:
        return False
    bytes_per_token = len(text.encode()) / counted
    if bytes_per_token > _RARE_BYTES_PER_TOKEN:
        return True
    # People choose round context sizes, and servers keep about all or half of one.
    is_round = any((counted + 4) % step <= 8 for step in (500, 512))
    return is_round and (
        bytes_per_token > _HIGH_BYTES_PER_TOKEN or counted < len(_PIECES.findall(text))
    )


def is_truncated(counted: int, counted_with_padding: int) -> bool:
    return abs(counted_with_padding - counted) <= 2

"""How long a summary may be. It must fit the context beside its input, and again in the next."""

import attrs

from coordinator.compactors.excerpt import Excerpt
from coordinator.items.bodies import BYTES_PER_TOKEN

_MOST_TOKENS = 4_096
LEAST_TOKENS = 512
_THINKING_TOKENS = 8_192
_SHARE_OF_CONTEXT = 1 / 5
_LEAST_ON_ANY_CONTEXT = 64
# About half of what the tokens would hold, since models overshoot.
_WORDS_PER_TOKEN = 0.4


@attrs.frozen
class Budget:
    max_tokens: int
    words: int


def budget_for(
    excerpt: Excerpt,
    *,
    context: int | None,
    longest: int | None,
    thinks: bool,
    chosen: int | None,
    setbacks: int,
) -> Budget:
    """`chosen` is the user's own limit, and `longest` the server's.

    Each setback asks for less, so that a retry differs.
    """
    size = len(excerpt.text.encode()) + len(excerpt.earlier_summary.encode()) // 2
    tokens = min(max(size // BYTES_PER_TOKEN, LEAST_TOKENS), _MOST_TOKENS)
    thinking = _THINKING_TOKENS if thinks else 0
    if context is not None:
        tokens = min(tokens, max(int(context * _SHARE_OF_CONTEXT), _LEAST_ON_ANY_CONTEXT))
        thinking = min(thinking, context // 4)
    max_tokens = chosen or min(tokens + thinking, longest or tokens + thinking)
    words = min(tokens, max_tokens) * _WORDS_PER_TOKEN * 0.7 ** (setbacks % 5)
    return Budget(max_tokens, max(int(words), 10))

"""Telling from an error that a request was too long, whoever raised it.

Providers agree on neither codes nor words. So beside a status or code, a message counts if it has
the structure of one: a word for the input's size, and a word of excess or a count above a limit.
"""

import re
from collections.abc import Iterator
from typing import Any

import attrs


@attrs.frozen
class Overflow:
    """The token counts that the error states."""

    limit: int | None = None
    requested: int | None = None
    """It includes the room asked for the reply, where the provider counts that."""


@attrs.frozen
class ServiceSaid:
    status: int | None
    codes: str
    param: str
    message: str


def _pattern(source: str) -> re.Pattern[str]:
    return re.compile(source.replace("#", r"(?<![\w.-])(\d{1,9})(?![\w-]|\.\d)"), re.IGNORECASE)


_MESSAGE_CHARACTERS = 4_000
_NEVER_FOR_LENGTH = (401, 402, 403, 404, 408)
_FAILED_IN_THE_SDK = ("Responses stream ended", "ChatCompletion response has no choices")
"""The Agents SDK keeps nothing of a failed response but a text that starts so."""

_CLASS = re.compile(r"Context(Window|Length)?(Overflow|Exceeded)")
_TOO_MANY_BYTES = _pattern(r"(array|string) above max length")
_A_LABEL = _pattern(r"[._](id|name)$")
"""No shortening of the history makes an item's id or name shorter."""
_NOT_HISTORY = _pattern(r"^(invalid )?\W?(tools|functions|instructions|stop|metadata)\b")
_RATE = _pattern(r"rate.?limit|quota|throttl|per.(min|hour|day)|\bTP[MD]\b|please wait")
_REPLY = _pattern(r"max_(new_|output_|completion_)?tokens|budget_tokens|(output|completion) tokens")
_INPUT = _pattern(r"input|prompt|messages")
_SIZE = _pattern(
    r"context[ _](length|size|window|limit|overflow|exceeded)|model length|tokens\b"
    r"|token (count|limit)|(input|prompt|request|payload|sequence) (length|size)|上下文|长度"
)
_EXCESS = _pattern(
    r"exceed|overflow|too (long|large|big|many)|(greater|longer|larger|more) than|超"
)
_PLAINLY = _pattern(
    r"\b(prompt|input|request|conversation|messages?|context|payload)( body| entity)?"
    r"( is| are| was)? too (long|large|big)|reduce the length of the (messages|prompt|input)"
    r"|(prompt|input) exceeds (the )?max(imum)? length|range of input length"
    r"|maximum (context|prompt) length is|context( window)? is full"
)

_LIMITS = [
    _pattern(r"context length is #"),
    _pattern(r"(?:>|<=|\[1,) ?#"),
    _pattern(r"# (?:tokens? )?maximum"),
    _pattern(
        r"(?:maximum|limit|max_(?:prompt|input|seq|model)\w+|context (?:size|window|length))"
        r"[^\d.,;]{0,45}#"
    ),
]
_REPLY_COUNTS = [
    _pattern(r"\d \+ #"),
    _pattern(r"# (?:in the |for the )?\W?(?:output|completion|max_new_tokens)"),
    _pattern(r"tokens\W? is too large: #"),
]
_NUMBER = _pattern("#")
_TOKENS = _pattern(r"# (?:input )?tokens")
_OTHER_NUMBERS = _pattern(r"# ?(bytes|[KMG]i?B|char|items|seconds)|(code|status|used)\W{1,3}#")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_QUOTED = re.compile(r"""(?<!\w)(['"`]).*?\1(?!\w)""", re.DOTALL)
_INNER_MESSAGE = re.compile(r"""\bmessage["']?[:=] ?(["'])((?:\\.|(?!\1).)*)\1""", re.DOTALL)
_INNER_CODE = re.compile(r"\bcode(?:=|': )'?(\w+)")


def overflow_of(error: BaseException) -> Overflow | None:
    """What the error, or one that caused it, says of a request that a shorter history would fix.

    None for any other error, such as a used-up rate limit or too large a `max_tokens`.
    """
    found = None
    for link in causes(error):
        named = any(_CLASS.search(kind.__name__) for kind in type(link).__mro__)
        refusal = _refusal(link, named)
        if refusal and (overflow := _judge(refusal, named)):
            if overflow != Overflow():
                return overflow
            found = overflow
    return found


def what_the_service_said(error: BaseException) -> ServiceSaid | None:
    """From the innermost of the error's causes that has a status, since frameworks wrap errors."""
    said = [found for link in causes(error) if (found := _refusal(link, named=False))]
    return next((found for found in reversed(said) if found.status), None)


def may_be_busy(error: BaseException) -> bool:
    """Whether an overflow may pass. Requests to llama.cpp share one context, and when together
    they fill it, each gets a 500 that states no limit."""
    failed = any(getattr(link, "status_code", None) == 500 for link in causes(error))
    return failed and overflow_of(error) == Overflow()


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, its causes, and the members of a group, such as one for each fallback model."""
    seen, waiting = set(), [error]
    while waiting:
        if (link := waiting.pop()) is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            waiting += [
                link.__cause__,
                *(link.exceptions if isinstance(link, ExceptionGroup) else ()),
            ]


def _refusal(error: BaseException, named: bool) -> ServiceSaid | None:
    """What a service said. A tool's own `ValueError` may use the same words, and is not that."""
    text = str(getattr(error, "message", None) or error)[:_MESSAGE_CHARACTERS]
    only_text = text.startswith(_FAILED_IN_THE_SDK)
    if not (named or only_text or any(hasattr(error, a) for a in ("status_code", "body", "code"))):
        return None
    body = error_body(error)
    codes = [getattr(error, "code", None), body.get("code"), body.get("type")]
    if only_text:
        codes += _INNER_CODE.findall(text)[:1]
    message = str(body.get("message") or text)[:_MESSAGE_CHARACTERS]
    if isinstance(metadata := body.get("metadata"), dict) and metadata.get("raw"):
        message = str(metadata["raw"])[:_MESSAGE_CHARACTERS]  # OpenRouter's upstream error
    if inner := _INNER_MESSAGE.search(message):
        message = inner[2]
    status = getattr(error, "status_code", None)
    return ServiceSaid(
        status if isinstance(status, int) else None,
        ". ".join(code.replace("_", " ") for code in codes if isinstance(code, str)),
        str(body.get("param") or ""),
        # A quoted phrase may be the user's text. A quoted word is the name of a parameter.
        _QUOTED.sub(lambda quote: "" if " " in quote[0] else quote[0], message),
    )


def error_body(error: BaseException) -> dict[str, Any]:
    """The innermost error object of a reply, however the provider and the client wrapped it."""
    body = getattr(error, "body", None)
    while True:
        match body:
            case [inner, *_] | {"error": dict() | str() as inner} | {"detail": inner}:
                body = inner
            case dict():
                return body
            case str():
                return {"message": body}
            case _:
                return {}


def _judge(refusal: ServiceSaid, named: bool) -> Overflow | None:
    message = _OTHER_NUMBERS.sub("", _THOUSANDS.sub("", refusal.message))
    if refusal.status in _NEVER_FOR_LENGTH or _NOT_HISTORY.match(refusal.param or message):
        return None
    if _TOO_MANY_BYTES.search(refusal.codes):
        return None if _A_LABEL.search(refusal.param) else Overflow()

    reply = _first(_REPLY_COUNTS, message) or 0
    counts = _counts(message, reply)
    if _REPLY.search(message) and not _INPUT.search(message):
        return None
    if counts.limit is not None and reply >= counts.limit:
        return None  # even an empty history would be refused

    about_input = _REPLY.sub("", message)
    above_limit = bool(counts.limit and counts.requested and _SIZE.search(about_input))
    if refusal.status == 413 or above_limit or _PLAINLY.search(about_input):
        return counts
    if refusal.status == 429 or _RATE.search(f"{refusal.codes} {message}"):
        return None  # "too many tokens" here means too many this minute
    sentences = f"{refusal.codes}. {about_input}".split(". ")
    return (
        counts if named or any(_SIZE.search(s) and _EXCESS.search(s) for s in sentences) else None
    )


def _counts(message: str, reply: int) -> Overflow:
    limit = _first(_LIMITS, message)
    if limit is None:
        return Overflow(None, _first([_TOKENS], message))
    numbers = [int(number) for number in _NUMBER.findall(message)]
    requested = max(numbers)
    if requested <= limit and reply:
        requested = reply + max((n for n in numbers if n not in (limit, reply)), default=reply)
    if not re.search(r"token|context|prompt|input", message, re.IGNORECASE):
        return Overflow()
    if requested > limit:
        return Overflow(limit, requested)
    # A lone number with no unit may be the provider's error code.
    return Overflow(limit if re.search(r"token|length", message, re.IGNORECASE) else None)


def _first(patterns: list[re.Pattern[str]], message: str) -> int | None:
    return next((int(found[1]) for p in patterns if (found := p.search(message))), None)

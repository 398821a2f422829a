"""Whether a plainer history could cure an error, and what of its message is safe to repeat.

Nobody can list the refusals that services have. So any refusal of a request counts, unless it
shows that its ground is something other than the history.
"""

import re
from collections.abc import Sequence

from coordinator.clients.overflow import ServiceSaid, causes, what_the_service_said
from coordinator.items.entry import Entry

QUOTED_CHARACTERS = 300

_OF_FORM = (400, 413, 422)
# llama.cpp reports these with a 500, which otherwise means a fault of the server's own.
_TEMPLATE_OR_PARSER = re.compile(r"jinja|template|pars(e|ing)|alternate|not supported", re.I)
_OTHER_GROUNDS = re.compile(
    r"polic(y|ies)|safety|moderat|content.?filter|flagged|guardrail|inappropriate|prohibited"
    r"|invalid prompt|billing|credit|balance|payment|quota|usage limit|spend|permission"
    r"|not authori[sz]ed|api.?key|(have|has) access|must be verified",
    re.IGNORECASE,
)
_CACHING = re.compile(r"cache.?control|caching", re.IGNORECASE)
_HISTORY = re.compile(r"\b(messages|input|contents)(\b$|[.\[]\d)")
_OPTIONS = (
    "temperature|top_[pk]|max_\\w*tokens|budget_tokens|tool_choice|response_format|\\w+_penalty"
    "|reasoning[._](effort|summary)|service_tier|stop_sequences|stream_options|parallel_tool_calls"
)
_PLAIN_WORD_OPTIONS = (
    "tools|functions|model|system|instructions|stop|seed|metadata|include|thinking"
)
_AN_OPTION = re.compile(rf"\b({_OPTIONS})\b|^(invalid )?\W?({_PLAIN_WORD_OPTIONS})[.:\['`\"]", re.I)

_WORD = re.compile(r"\w+")
_TECHNICAL_WORDS = (
    "a an and are as at be block by call cannot content each empty error expected field file for "
    "from function has have id image in index input invalid is it item message messages missing "
    "model must no not of on or output reasoning request required result role signature supported "
    "system text that the thinking this to tool tool_result tool_use type url user assistant value "
    "was with without"
)
_SAYS_NOTHING_PRIVATE = frozenset(_TECHNICAL_WORDS.split())


def is_of_form(error: BaseException) -> bool:
    said = what_the_service_said(error)
    if said is None or _OTHER_GROUNDS.search(f"{said.codes}. {said.message}"):
        return False
    if said.status == 500:
        return bool(_TEMPLATE_OR_PARSER.search(said.message))
    return said.status in _OF_FORM and not _names_an_option(said)


def is_about_caching(error: BaseException) -> bool:
    said = what_the_service_said(error)
    if said is None or said.status not in (*_OF_FORM, 403):
        return False
    return bool(_CACHING.search(f"{said.param} {said.message}"))


def _names_an_option(said: ServiceSaid) -> bool:
    if said.param:
        return not _HISTORY.match(said.param)
    return not _HISTORY.search(said.message) and bool(_AN_OPTION.search(said.message))


def quote(error: BaseException, request: Sequence[Entry]) -> str:
    """The error's message, without any word that it may have taken from the request."""
    said = what_the_service_said(error)
    # What the client posted has the options too, which may hold a tool's credentials.
    posted = (getattr(getattr(link, "request", None), "content", b"") for link in causes(error))
    bodies = [*(entry.body for entry in request), *(body for body in posted if type(body) is bytes)]
    conversation = b"".join(bodies).decode(errors="replace").casefold()

    def unless_private(found: re.Match[str]) -> str:
        word = found[0].casefold()
        # An escape such as `\u00e9` spells the conversation's text in a way that we cannot match.
        is_escaped = found.string[: found.start()].endswith(("\\", "%"))
        is_private = is_escaped or (word in conversation and word not in _SAYS_NOTHING_PRIVATE)
        return "…" if is_private else found[0]

    message = " ".join(said.message[:QUOTED_CHARACTERS].split()) if said else ""
    return "".join(filter(str.isprintable, _WORD.sub(unless_private, message)))

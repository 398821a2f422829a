"""Keeping likely secrets out of a list of names, which lasts far longer than a tool's output."""

import re

_LABELS = (
    r"passw(?:or)?d|passphrase|secret|credentials?|authorization|cookie|signature|token"
    r"|(?:api|access|private|secret|signing)[_-]?key"
)
SECRET_KEY = re.compile(rf"(?:{_LABELS}|session)(?:_?id)?$")
"""Matches a field's name in lower case."""

_LABELLED_VALUE = re.compile(
    rf"""((?:{_LABELS})["']?[ \t]{{0,4}}[=:][ \t]{{0,4}}|bearer |basic |--password )"""
    r"""(?:(?:bearer|basic) )?["']?[^\s"']{1,500}""",
    re.IGNORECASE,
)
_ANY_LABEL = re.compile(f"{_LABELS}|bearer |basic ")
"""Spares most texts the search above, which is slow because it ignores case."""
_ISSUED = re.compile(r"(?:[sprw]k[-_](?:live|test|proj|ant)|gh[pousr]_|github_pat_|xox\w-|eyJ)")
_LONG_RUN = re.compile(r"[A-Za-z0-9]{16,}")
_DIGIT_BESIDE_LETTER = re.compile(r"\d[A-Za-z]|[A-Za-z]\d")
_LOGIN = re.compile(r"(?<=://)[^/]*@")
_PLAIN_PARAMETER = re.compile(r"(?:id|v|p|q|page|lang|ref|tab|item|query)=", re.IGNORECASE)


def without_labelled_secrets(text: str) -> str:
    return _LABELLED_VALUE.sub(r"\1 ", text) if _ANY_LABEL.search(text.lower()) else text


def looks_like_a_key(name: str) -> bool:
    """It starts as issued keys do, or holds a long jumble of letters and digits."""
    return bool(_ISSUED.match(name)) or any(
        len(_DIGIT_BESIDE_LETTER.findall(run)) > 1 for run in _LONG_RUN.findall(name)
    )


def without_credentials(url: str) -> str:
    """A signed link has its secret under any name, so only well-known parameters stay."""
    address, _, query = _LOGIN.sub("", url.partition("#")[0]).partition("?")
    plain = "&".join(filter(_PLAIN_PARAMETER.match, query.split("&")))
    return f"{address}?{plain}" if plain else address

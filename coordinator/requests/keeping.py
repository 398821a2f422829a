"""The user's words and the tools' names that stand beside a summary, whoever wrote it.

They come only from what the compactor was sent, which includes the message that the checkpoint
before kept. So they last through any number of summaries, and go when their checkpoint does.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain, islice

from coordinator.dialects.envelopes import entry_of, fingerprint
from coordinator.dialects.parts import Media, Part, every, words_of
from coordinator.dialects.reading import content_of
from coordinator.dialects.writing import ACKNOWLEDGEMENT
from coordinator.items.bodies import BYTES_PER_TOKEN, item_of
from coordinator.items.entry import NO_ID, Entry, Kind, tokens_of
from coordinator.kept import names, words
from coordinator.kept.sentences import sentences_of, terms_of
from coordinator.kept.words import Readings, Words
from coordinator.requests.our_messages import (
    KEPT_PREAMBLE,
    NAMES_LABEL,
    Kept,
    is_kept,
    kept_in,
    kept_items,
    summary_in,
    words_label,
)

_NAME_BYTES = 3_000 * BYTES_PER_TOKEN
"""Names take up to this of the room that words do not need, and always up to half."""
_SIGN = KEPT_PREAMBLE[:40].encode()
_FRAME_BYTES = len(KEPT_PREAMBLE) + 90
_DAY_BYTES = len(words_label("2000-01-01")) + 3
_READ_OF_A_REPLY = 2_000
"""Characters, to learn which words are common in the session."""
_FILTERED_NEARBY = 8
"""How many messages in a row a filter may drop before we lose track of which one it changed."""


def without_kept(entries: Sequence[Entry]) -> list[Entry]:
    """Less our message and its answer. A compactor may hand them back, or imitate them."""
    others: list[Entry] = []
    follows = False
    for entry in entries:
        is_answer = follows and words_of(content_of(entry).parts) == ACKNOWLEDGEMENT
        follows = entry.id <= 0 and _is_kept(entry)
        if not (follows or is_answer):
            others.append(entry)
    return others


def with_kept(
    summary: list[Entry],
    prefix: Sequence[Entry],
    carry: set[int],
    sent: Sequence[Entry],
    tokens: int,
    readings: Readings,
) -> list[Entry]:
    """The summary of `sent`, with at most `tokens` of what is kept of it."""
    carried = [prefix[index] for index in sorted(carry)]
    staying = {entry.id for entry in (*summary, *carried) if entry.id > 0}
    folded = [entry for entry in sent if entry.id not in staying]
    # Half of what folding frees is the most to take back, or a small session would not shrink.
    earlier = tokens_of(folded) - tokens_of(without_kept(folded))
    freed = tokens_of(prefix) - tokens_of(carried) - tokens_of(summary) - earlier
    tokens = min(tokens, earlier + max(freed, 0) // 2)
    kept = kept_from(folded, prefix, [*summary, *carried], tokens, readings)
    # What a compactor retains is later than what it let go, and a correction must come last.
    retained = (i for i, entry in enumerate(summary) if entry.kind is Kind.USER and entry.id > 0)
    at = next(retained, len(summary))
    return [*summary[:at], *kept, *summary[at:]]


def kept_from(
    folded: Sequence[Entry],
    originals: Sequence[Entry],
    shown: Sequence[Entry],
    tokens: int,
    readings: Readings,
) -> list[Entry]:
    """Our message and its answer, in at most `tokens`, or nothing if there is nothing to keep.

    `originals` has the folded entries as they were stored, and `shown` stays in the window.
    """
    room = tokens * BYTES_PER_TOKEN - _FRAME_BYTES
    if room <= 0:
        return []
    earlier, replies = _earlier(folded), list[str]()

    def traffic() -> Iterator[list[Part]]:
        """Singly. So many objects at once would set off a full garbage collection, which holds
        the event loop even from a thread."""
        for entry in reversed(folded):
            if entry.kind is not Kind.USER:
                yield (parts := content_of(entry).parts)
                replies.append(words_of(parts)[:_READ_OF_A_REPLY])

    scores = names.scores_after(earlier.names, traffic())
    tools = (content_of(entry).parts for entry in reversed(shown) if entry.opens or entry.closes)
    still_shown = names.scores_after({}, tools) if scores else {}
    messages = chain(([each] for each in earlier.words), _users_words(folded, originals, shown))
    candidates = words.rank(messages, replies, readings)
    wanted = sum(each.reading.size for each in candidates) + _DAY_BYTES

    def within(room: int) -> Kept:
        for_names = max(room // 2, min(room - wanted, _NAME_BYTES))
        listed = names.choose(scores, still_shown, for_names - len(NAMES_LABEL))
        used = sum(len(name) + 3 for name in listed) + len(NAMES_LABEL) * bool(listed)
        return Kept(words.choose(candidates, room - used, _DAY_BYTES), listed)

    # Quoting inside JSON, and digits, cost more than we can tell beforehand.
    room += _FRAME_BYTES // 4
    while True:
        entries = [entry_of(item, NO_ID) for item in kept_items(within(room))]
        if (size := tokens_of(entries)) <= tokens:
            return entries
        room = room * tokens // size - 4


def _is_kept(entry: Entry) -> bool:
    return entry.kind is Kind.USER and _SIGN in entry.body and is_kept(item_of(entry))


def _earlier(folded: Sequence[Entry]) -> Kept:
    said, scores = list[Words](), dict[str, float]()
    for entry in folded:
        if _is_kept(entry) and (kept := kept_in(item_of(entry))):
            said += kept.words
            scores |= kept.names
        elif entry.kind is Kind.USER and entry.id <= 0 and (found := summary_in(item_of(entry))):
            scores |= dict.fromkeys(found[1], names.TARGET)
    scores.pop("", None)  # a filter may have blanked one out
    return Kept(said, scores)


def _users_words(
    folded: Sequence[Entry], originals: Sequence[Entry], shown: Sequence[Entry]
) -> Iterator[list[Words]]:
    """Each message's sentences in the form that was sent, less any that a filter put in."""
    written = {entry.id: entry for entry in _written_by_the_user(originals)}
    present = {entry.id for entry in (*folded, *shown)}
    # A message that `input_filter` changed has no id, and nor has one that it added.
    missing = deque(entry for id, entry in written.items() if id not in present)
    for entry in folded:
        while missing and missing[0].id < entry.id:  # the filter dropped it
            missing.popleft()
        original = written.get(entry.id)
        if entry.kind is not Kind.USER or not (original or (entry.id == NO_ID and missing)):
            continue
        if _is_kept(entry) or summary_in(item_of(entry)):
            continue
        sentences = _sentences(entry)
        if original is None:
            skipped, sentences = _likeliest_source(islice(missing, _FILTERED_NEARBY), sentences)
            if not sentences:
                continue
            original = [missing.popleft() for _ in range(skipped + 1)][-1]
        elif original.body != entry.body and fingerprint(original) != fingerprint(entry):
            sentences = _stemming_from(original, sentences)
        # A copy in a checkpoint has the checkpoint's time.
        day = day_of(original.time) if original.time and original.key >= 0 else ""
        yield [Words(sentence, day) for sentence in sentences]


def _written_by_the_user(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Not every API takes a picture in a tool's result, so it may follow as the user's."""
    summarised = max(
        (i for i, entry in enumerate(entries) if entry.id <= 0 or entry.kind is Kind.COMPACTION),
        default=len(entries),
    )
    after_result, next_id = False, None
    for index, entry in enumerate(entries):
        if entry.kind is Kind.USER and entry.id > 0:
            # A checkpoint carries the task and such a picture without the work between them.
            after_result |= next_id not in (None, entry.id)
            next_id = entry.id + 1 if index > summarised else None
            if not (after_result and every(Media, content_of(entry).parts)):
                yield entry
        else:
            after_result, next_id = entry.kind is Kind.OUTPUT, None


def _sentences(entry: Entry) -> list[str]:
    return list(sentences_of(words_of(content_of(entry).parts)))


def _likeliest_source(originals: Iterable[Entry], sentences: list[str]) -> tuple[int, list[str]]:
    """The index of the first that the most sentences stem from, and those sentences."""
    best = 0, list[str]()
    for index, original in enumerate(originals):
        if len(found := _stemming_from(original, sentences)) > len(best[1]):
            best = index, found
        if len(found) == len(sentences):
            break
    return best


def _stemming_from(original: Entry, sentences: list[str]) -> list[str]:
    """Those that are mostly in the original's words, as one with a redaction is."""
    known = {term for sentence in _sentences(original) for term in terms_of(sentence)}
    return [
        sentence
        for sentence in sentences
        if (terms := terms_of(sentence))
        and 3 * sum(map(known.__contains__, terms)) >= 2 * len(terms)
    ]


def day_of(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).date().isoformat()

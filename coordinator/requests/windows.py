"""A valid window on any API: one to send, or one to keep as a checkpoint.

The dialects' rules mend these in the copy that is sent, so that they cost no refusal:

    a call without an output           gets a result that says its outcome is unknown
    the same, for approvals, computer  is left out
      and local shell calls
    an output or reasoning, alone      is left out
    arguments that were cut off        become valid JSON that quotes them
    a repeated or refused call id      becomes another
    blank text; an empty error result  is left out; gets a short text
    thinking whose prefix has changed  is left out, with all older thinking
    a citation of a moved document     leaves only its text
    a misplaced system message         follows the next user turn
    more than four cache markers       leave the newest

LangChain and pydantic-ai write their own requests, so there some of these take the levels.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from msgspec.structs import replace

from coordinator.dialects.envelopes import fingerprint
from coordinator.dialects.parts import words_of
from coordinator.dialects.protocol import Conditions, Rule, dialect_for
from coordinator.dialects.reading import content_of
from coordinator.dialects.responses.pinned import distinct, merged_configuration
from coordinator.dialects.responses.rules import without_id
from coordinator.items.entry import ANTHROPIC, LEFT_OUT, NO_ID, PINNED, RESPONSES, Entry, Kind
from coordinator.items.pairing import leaders
from coordinator.kept.words import Readings
from coordinator.requests.keeping import with_kept, without_kept
from coordinator.requests.levels import for_api
from coordinator.requests.task import index_of, input_ending_at


def apply(rules: Iterable[Rule], window: list[Entry], conditions: Conditions) -> list[Entry]:
    for rule in rules:
        window = rule(window, conditions)
    return window


def valid(
    entries: Sequence[Entry], conditions: Conditions, without: Container[int] = ()
) -> list[Entry]:
    """The entries as they can be sent, less those at the indexes in `without`."""
    dialect = dialect_for(conditions.apis)
    window = _marked(entries, without)
    conditions = replace(conditions, has_gap=any(entry.traits & LEFT_OUT for entry in window))
    return apply((*dialect.turn_rules, *dialect.window_rules), for_api(window, dialect), conditions)


def _marked(entries: Sequence[Entry], left_out: Container[int]) -> list[Entry]:
    return [
        replace(entry, traits=entry.traits | LEFT_OUT) if index in left_out else entry
        for index, entry in enumerate(entries)
    ]


def _by_turn_rules(entries: list[Entry], apis: int) -> list[Entry]:
    """For what a checkpoint carries. Open calls stay, and other APIs' items stay as they came."""
    dialect, conditions = dialect_for(apis), Conditions(apis, keep_open=lambda call: True)
    own = apply(dialect.turn_rules, [e for e in entries if e.apis & dialect.bit], conditions)
    return own + [e for e in entries if not (e.apis & dialect.bit or e.traits & LEFT_OUT)]


def assemble(
    prefix: Sequence[Entry],
    carry: set[int],
    summary: Sequence[Entry],
    apis: int,
    sent: Sequence[Entry] = (),
    live: Entry | None = None,
    task: Sequence[int] = (),
    kept_tokens: int | None = None,
    readings: Readings | None = None,
) -> list[Entry]:
    """The window that stands for `prefix`: the whole summary amid what was carried.

    `live` is the question that the model is still working on. It stays word for word, and so do
    the rest of its input and the entries at the indexes in `task`. Up to `kept_tokens` of the
    user's other words, and of the names that tools touched, stand beside the summary.
    """
    kept = [prefix[index] for index in sorted(carry)]
    # A compactor may retain a call that is carried as well.
    carried_ids = {entry.id for entry in kept if entry.id and (entry.opens or entry.closes)}
    adopted = [e for e in _adopt(summary, apis, sent, kept) if e.id not in carried_ids]
    adopted = adopted if kept_tokens is None else without_kept(adopted)
    input = [] if live is None else input_ending_at(prefix, index_of(live, prefix))
    # The compactor may retain only some of it, or may have been given a clamped copy.
    retained = {(entry.id, fingerprint(entry)) for entry in adopted}
    if task or not all((prefix[i].id, fingerprint(prefix[i])) in retained for i in input):
        ids = {prefix[index].id for index in (*task, *input)}
        carry, adopted = carry.union(task, input), [e for e in adopted if e.id not in ids]
    if kept_tokens:
        readings = {} if readings is None else readings
        adopted = with_kept(adopted, prefix, carry, sent, kept_tokens, readings)
    left_out = {i for i, entry in enumerate(prefix) if i not in carry or entry.kind in PINNED}
    pinned = [
        distinct(kept, Kind.INSTRUCTION),
        distinct(kept, Kind.TOOLS),
        merged_configuration(kept),
    ]
    instructions, tools, configuration = (_by_turn_rules(entries, apis) for entries in pinned)
    others = _by_turn_rules(_marked(prefix, left_out), apis)
    # What was carried before stands after what was retained since, and other APIs' items stand
    # last. But a result that was moved up to its call must stay there.
    if apis & RESPONSES or not all(entry.apis & apis for entry in others):
        others.sort(key=lambda entry: entry.id)
    # Anthropic takes no system message first, unless that is where the caller had it.
    late = apis & ANTHROPIC and prefix and prefix[0].kind is not Kind.INSTRUCTION
    opening = [*adopted[:1], *instructions, *adopted[1:]] if late else [*instructions, *adopted]
    return _sharing_rows([*opening, *tools, *others, *configuration], prefix)


def _adopt(
    summary: Sequence[Entry], apis: int, sent: Sequence[Entry], kept: Sequence[Entry]
) -> list[Entry]:
    """Make a compactor's reply valid to send, less its copies of what we carry ourselves."""
    pinned = {fingerprint(entry) for entry in kept if entry.kind in PINNED}
    window = valid(summary, Conditions(apis))
    led = leaders(window)
    # A retained message may have had reasoning that was not retained, so its id must go.
    adopted = [
        without_id(entry)
        if entry.name and entry.kind in (Kind.ASSISTANT, Kind.CALL) and index not in led
        else entry
        for index, entry in enumerate(window)
        if entry.kind not in PINNED or fingerprint(entry) not in pinned
    ]
    return _recognised_by_words(recognise(adopted, sent), sent)


def _recognised_by_words(copies: list[Entry], originals: Sequence[Entry]) -> list[Entry]:
    """A service may retain a user's message without its media or its unknown fields."""
    if not any(copy.kind is Kind.USER and copy.id == NO_ID for copy in copies):
        return copies
    known = {copy.id for copy in copies}
    ids: dict[str, list[int]] = defaultdict(list)
    for entry in reversed(originals):
        if entry.kind is Kind.USER and entry.id > 0 and entry.id not in known:
            ids[words_of(content_of(entry).parts)].append(entry.id)

    def named(copy: Entry) -> Entry:
        is_unknown = copy.kind is Kind.USER and copy.id == NO_ID
        same = ids[words_of(content_of(copy).parts)] if is_unknown else None
        return replace(copy, id=same.pop()) if same else copy

    return list(map(named, copies))


def recognise(copies: Sequence[Entry], originals: Sequence[Entry]) -> list[Entry]:
    """Give each copy its original's id, so that a mark on either holds for both."""
    kinds = {entry.kind for entry in copies}
    ids: dict[bytes, list[int]] = defaultdict(list)
    for entry in reversed(originals):
        if entry.kind in kinds:
            ids[fingerprint(entry)].append(entry.id)
    matches = (ids[fingerprint(entry)] for entry in copies)
    return [
        replace(entry, id=same.pop() if same else NO_ID, key=0)
        for entry, same in zip(copies, matches, strict=True)
    ]


def _sharing_rows(window: list[Entry], prefix: Sequence[Entry]) -> list[Entry]:
    """Point to the rows that hold these items, or each checkpoint would store them again."""
    stored = {entry.id: entry for entry in prefix if entry.key}
    shared = []
    for entry in window:
        old = stored.get(entry.id, entry)
        recopied = (  # the service gives a retained message a new id each time
            old.key < 0 and old.name and entry.name and fingerprint(old) == fingerprint(entry)
        )
        shared.append(old if old.body == entry.body or recopied else entry)
    return shared

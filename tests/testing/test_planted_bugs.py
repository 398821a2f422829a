"""The simulation can fail: each bug is patched in from here, and must be named for what it is."""

from contextlib import aclosing
from itertools import count, islice
from random import Random
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from coordinator import CompactionError, Session, Turn, engine
from coordinator.compaction import folding, selection
from coordinator.compaction.scheduler import Scheduler
from coordinator.core import (
    attempts,
    checkpoints,
    cuts,
    log,
    marks,
    phases,
    rewrite,
    runs,
    spans,
    step,
    turns,
)
from coordinator.core import messages as m
from coordinator.core.records import Compacting, Lease, Marks
from coordinator.core.state import State
from coordinator.items import pairing
from coordinator.items.entry import UNSAVED
from coordinator.requests import windows
from coordinator.requests.cursor import Cursor
from coordinator.requests.shortening import Shortened
from coordinator.runtime.group_commit import GroupCommit
from coordinator.sending import adapters, grounds
from coordinator.testing.simulation import run_seed
from coordinator.testing.simulation.disk import Disk
from coordinator.testing.simulation.scenario import ACTIONS, CHANCES, Scenario

MOST_SEEDS = 500

BUSY = {"clients": 4, "actions_each": 7, "sessions": ("x",)}

BUGS = []


def breaks(guarantee, needs="turn", **settings):
    """To find the bug sooner, only the seeds that have the action `needs` and these settings are
    run, and in them that action is as common as a turn."""

    def register(plant):
        BUGS.append(pytest.param(plant, guarantee, needs, settings, id=plant.__name__))
        return plant

    return register


def often(patch, fault):
    """A bug that shows only under a rare fault is then found in fewer seeds."""
    patch.setitem(CHANCES, fault, 0.5)


def wrap(patch, owner, name):
    """Replace a function with one that is given the original first."""

    def install(wrapper):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))

    return install


def spare(patch, message_type, record):
    """The message leaves one record of the head as it was."""
    handler = step.HANDLERS[message_type]

    def sparing(state, message, context):
        before = getattr(state.head, record)
        answer = handler(state, message, context)
        state.change(**{record: before})
        return answer

    patch.setitem(step.HANDLERS, message_type, sparing)


@breaks("1 durable")
def a_reply_before_the_commit(patch):
    @wrap(patch, GroupCommit, "write")
    def _(write, self, change, waiter):
        write(self, change, Mock())
        waiter.set(True)


@breaks("2 lossless")
def the_summary_replaces_the_whole_history(patch):
    def folded(state, message, context):
        return attempts.folded(state, replace(message, cut=state.head.log.next_id), context)

    patch.setitem(step.HANDLERS, m.Folded, folded)


@breaks("2 lossless")
def a_carried_call_leaves_its_reasoning_behind(patch):
    patch.setattr(pairing, "with_partners", lambda entries, chosen: set(chosen))


@breaks("3 stale")
def nothing_voids_an_attempt(patch):
    patch.setattr(phases, "void", lambda state, changed=None: False)


@breaks("3 stale", needs="undo", **BUSY, compactor_down=False)
def an_undo_spares_the_attempt(patch):
    often(patch, "compactor late")
    spare(patch, m.Undo, "compaction")


@breaks("3 stale")
def a_withheld_mark_spares_the_attempt(patch):
    often(patch, "compactor late")
    spare(patch, m.Answered, "compaction")


@breaks("3 stale", **BUSY, filters=True)
def the_last_new_mark_is_tested_in_place_of_the_first(patch):
    often(patch, "compactor late")

    @wrap(patch, marks, "_note_changes")
    def _(note_changes, state, verdict):
        last = max([*verdict.hidden[-1:], *(form.id + 1 for form in verdict.forms), 0]) - 1
        with patch.context() as meanwhile:
            wrap(meanwhile, phases, "void")(lambda void, state, first: void(state, last))
            note_changes(state, verdict)


@breaks("3 stale", needs="truncate", **BUSY)
def a_truncation_spares_the_attempt(patch):
    spare(patch, m.Truncate, "compaction")


@breaks("4 no waiting")
def appends_wait_for_compaction(patch):
    @wrap(patch, Session, "add_items")
    async def _(add_items, self, items, **options):
        await self._engine().jobs.idle()
        await add_items(self, items, **options)


@breaks("5 failures", **BUSY, compactor_down=True)
def a_failed_compaction_fails_the_next_turn(patch):
    def begin(state, message, context):
        if state.head.compaction.failure:
            raise CompactionError(state.head.compaction.failure.error)
        return runs.begin(state, message, context)

    patch.setitem(step.HANDLERS, m.Begin, begin)


@breaks("5 failures")
def an_empty_reply_is_accepted(patch):
    often(patch, "compactor malformed")

    @wrap(patch, folding, "valid")
    def _(valid, entries, *rest):
        return valid(entries, *rest) or (not entries and [None])


@breaks("6 withheld")
def a_withheld_item_is_sent(patch):
    patch.setattr(selection, "marked", lambda entries, marks: [])


@breaks("6 withheld", **BUSY, filters=True)
def a_changed_item_is_sent_unchanged(patch):
    patch.setattr(marks, "changed_forms", lambda head, forms: [])


@breaks("6 withheld", needs="run", **BUSY)
def a_request_confirms_all_of_the_write_that_follows_it(patch):
    def answered(state, message, context):
        shown = spans.add(message.verdict.shown, UNSAVED, UNSAVED + len(message.entries))
        verdict = replace(message.verdict, shown=shown)
        return runs.answered(state, replace(message, verdict=verdict), context)

    patch.setitem(step.HANDLERS, m.Answered, answered)


@breaks("6 withheld", needs="fork", **BUSY, filters=True)
def a_fork_loses_the_marks(patch):
    def restore(state, message, context):
        head = replace(message.head, marks=Marks(next_form=message.head.marks.next_form))
        return rewrite.restore(state, replace(message, head=head), context)

    patch.setitem(step.HANDLERS, m.Restore, restore)


@breaks("6 withheld")
def a_turn_takes_its_input_as_sent(patch):
    @wrap(patch, Turn, "record")
    def _(record, self, response, sent):
        return record(self, response, sent=self.input)


@breaks("6 withheld", filters=True, long_items=True, **BUSY)
def words_are_kept_as_stored_and_not_as_shown(patch):
    @wrap(patch, windows, "with_kept")
    def _(with_kept, summary, prefix, carry, sent, *rest):
        return with_kept(summary, prefix, set(), prefix, *rest)


@breaks("pins", needs="pin")
def a_run_keeps_the_pins_that_it_began_with(patch):
    @wrap(patch, Cursor, "after")
    def _(after, self, *written):
        return replace(after(self, *written), pins=self.pins)


@breaks("7 valid")
def a_call_is_folded_without_its_output(patch):
    for module in (cuts, pairing):
        patch.setattr(module, "open_calls", lambda entries: [])


@breaks("8 deleted", needs="pop")
def a_pop_spares_the_attempt(patch):
    spare(patch, m.Pop, "compaction")


@breaks("8 deleted", needs="pop")
def a_pop_spares_the_response_ids(patch):
    spare(patch, m.Pop, "runs")


@breaks("8 deleted", needs="erase")
def an_erase_looks_for_checkpoints_over_the_newest_item_alone(patch):
    def erase(state, message, context):
        with patch.context() as meanwhile:
            wrap(meanwhile, checkpoints, "last_before")(
                lambda last_before, state, id: last_before(state, state.head.log.ids[-1] - 1)
            )
            return rewrite.erase(state, message, context)

    patch.setitem(step.HANDLERS, m.Erase, erase)


@breaks("8 deleted", needs="truncate", **BUSY, filters=True)
def a_deleted_item_leaves_its_changed_form(patch):
    patch.setattr(marks, "forget", lambda state, ids: None)


@breaks("linearizable", needs="delete")
def a_delete_only_clears(patch):
    def delete(state, message, context):
        rewrite.clear(state, m.Clear(), context)
        return bool(state.head.incarnation)

    patch.setitem(step.HANDLERS, m.Delete, delete)


@breaks("8 deleted")
def deleted_rows_stay_in_the_store(patch):
    patch.setattr(State, "doom", lambda self, keys: None)


@breaks("9 fresh reads")
def reads_trust_the_cache(patch):
    patch.setattr(GroupCommit, "check", lambda self, session, version, w: w.set(True))


@breaks(
    "10 bounded", needs="compact", compactions=1, hosts=1, sessions=("x", "y"), live_sessions=100
)
def compactions_are_not_limited(patch):
    @wrap(patch, Scheduler, "__init__")
    def _(init, self, slots, *others):
        init(self, 1_000, *others)


@breaks("10 reasons")
def an_attempt_ends_in_silence(patch):
    def abandoned(state, message, context):
        events = len(context.effects)
        answer = attempts.abandoned(state, message, context)
        del context.effects[events:]
        return answer

    patch.setitem(step.HANDLERS, m.Abandoned, abandoned)


@breaks("11 fits", **BUSY, context_tokens=200, compactor_down=True)
def shortening_never_leaves_a_turn_out(patch):
    patch.setattr(Shortened, "_omit", lambda self, unit, room: None)


@breaks("14 one at a time", **BUSY, hosts=2, queued=0.9)
def a_turn_ignores_the_lease_of_another(patch):
    patch.setattr(turns, "must_wait", lambda head, claim, now: False)


@breaks("14 one at a time", **BUSY, hosts=2, queued=0.9)
def a_turn_that_was_taken_over_writes_on(patch):
    often(patch, "pause while the model answers")
    patch.setattr(turns, "refuse_if_taken_over", lambda head, claim: None)


@breaks("14 takeover")
def a_live_lease_is_taken_over(patch):
    patch.setattr(Lease, "left", lambda self, now: 0)


@breaks("14 keys", needs="submit twice")
def a_key_is_forgotten(patch):
    for message_type in (m.Added, m.Answered):
        spare(patch, message_type, "keyed_turns")


@breaks("14 first turn", needs="new chat")
def a_failed_first_turn_keeps_its_claim(patch):
    often(patch, "refusal on grounds of policy")
    patch.setitem(step.HANDLERS, m.EndTurn, lambda state, message, context: None)


@breaks("8 deleted", needs="new chat")
def a_first_turn_survives_a_delete(patch):
    def delete(state, message, context):
        return state.head.exists and rewrite.delete(state, message, context)

    patch.setitem(step.HANDLERS, m.Delete, delete)


@breaks("linearizable", needs="erase")
def a_reply_to_an_erased_item_is_stored(patch):
    patch.setattr(grounds, "sent_originals", lambda first, newer, verdict: ())


@breaks("streams", needs="stream")
def a_stream_stores_more_than_it_gave(patch):
    @wrap(patch, adapters, "stream")
    async def _(stream, *arguments):
        ahead = []
        async with aclosing(stream(*arguments)) as pieces:
            async for piece in pieces:
                ahead.append(list(piece))
                if len(ahead) > 1:
                    yield ahead.pop(0)
        for piece in ahead:
            yield piece


@breaks("progress")
def a_dead_workers_turn_is_never_taken_over(patch):
    patch.setattr(Lease, "left", lambda self, now: self.seconds)


@breaks("linearizable")
def no_version_check(patch):
    @wrap(patch, Disk, "commit")
    def _(commit, self, writes, *origin):
        unobserved = [replace(w, expected=self.tables.version(w.session_id)) for w in writes]
        return commit(self, unobserved, *origin)


@breaks("linearizable")
def a_commit_whose_answer_was_lost_is_made_again(patch):
    patch.setattr(engine, "landed", lambda *arguments: False)


@breaks("linearizable", needs="clear")
def a_run_writes_across_a_clear(patch):
    patch.setattr(runs, "_same_incarnation", lambda head, run: True)
    # A clear takes the run's question too, which would refuse most such writes by itself.
    patch.setattr(log, "any_deleted", lambda head, ids: False)


@breaks("linearizable", needs="fork")
def a_fork_overwrites_its_target(patch):
    def restore(state, message, context):
        rewrite.clear(state, m.Clear(), context)
        return rewrite.restore(state, message, context)

    patch.setitem(step.HANDLERS, m.Restore, restore)


@breaks("progress")
def a_lease_never_expires(patch):
    patch.setattr(Compacting, "left", lambda self, now: self.seconds)


@pytest.mark.parametrize(("plant", "guarantee", "needs", "settings"), BUGS)
def test_the_simulation_catches(plant, guarantee, needs, settings, monkeypatch):
    def suits(seed):
        scenario = Scenario.draw(Random(seed))
        found = {name: getattr(scenario, name) for name in settings}
        return needs in scenario.actions and found == settings

    plant(monkeypatch)
    if needs in ACTIONS:
        monkeypatch.setitem(ACTIONS, needs, ACTIONS["turn"])
    for tried, seed in enumerate(islice(filter(suits, count()), MOST_SEEDS), 1):
        if any(violation.guarantee == guarantee for violation in run_seed(seed).violations):
            print(f"caught within {tried} seeds")
            return
    pytest.fail(f"{MOST_SEEDS} seeds found nothing against {guarantee!r}")

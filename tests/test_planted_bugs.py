"""The simulation can fail: each bug is patched in from here, and must be named for what it is."""

from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from coordinator import CompactionError, Session, Turn
from coordinator.compaction import folding, request
from coordinator.compaction.scheduler import Scheduler
from coordinator.core import attempts, cuts, runs, step
from coordinator.core import messages as m
from coordinator.core.records import Attempt
from coordinator.core.state import State
from coordinator.runtime.batch import Batch
from coordinator.stores import group
from coordinator.testing.simulation import run_seed
from coordinator.testing.simulation.disk import Disk

MOST_SEEDS = 100

BUGS = []


def breaks(guarantee):
    def register(plant):
        BUGS.append(pytest.param(plant, guarantee, id=plant.__name__))
        return plant

    return register


def wrap(patch, owner, name):
    """Replace a function with one that is given the original first."""

    def install(wrapper):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))

    return install


def spare_the_attempt(patch, message_type):
    handler = step._HANDLERS[message_type]

    def sparing(state, message, context):
        attempt = state.head.attempt
        answer = handler(state, message, context)
        state.head.attempt = attempt
        return answer

    patch.setitem(step._HANDLERS, message_type, sparing)


@breaks("1 durable")
def a_reply_before_the_commit(patch):
    @wrap(patch, group.GroupCommit, "write")
    def _(write, self, change, waiter):
        write(self, change, Mock())
        waiter.set(True)


@breaks("2 lossless")
def the_summary_replaces_the_whole_history(patch):
    def folded(state, message, context):
        return attempts.folded(state, replace(message, covers=state.head.length), context)

    patch.setitem(step._HANDLERS, m.Folded, folded)


@breaks("2 lossless")
def a_carried_call_leaves_its_reasoning_behind(patch):
    patch.setattr(cuts, "with_partners", lambda entries, chosen: set(chosen))


@breaks("3 stale")
def any_result_applies(patch):
    patch.setattr(attempts, "_is_current", lambda state, attempt: True)


@breaks("3 stale")
def an_undo_spares_the_attempt(patch):
    spare_the_attempt(patch, m.Undo)


@breaks("3 stale")
def a_withheld_mark_spares_the_attempt(patch):
    spare_the_attempt(patch, m.Record)


@breaks("4 no waiting")
def appends_wait_for_compaction(patch):
    @wrap(patch, Session, "add_items")
    async def _(add_items, self, items, **options):
        await self._engine().jobs.idle()
        await add_items(self, items, **options)


@breaks("5 failures")
def a_failed_compaction_fails_the_next_turn(patch):
    def begin(state, message, context):
        if state.head.failure:
            raise CompactionError(state.head.failure.error)
        return runs.begin(state, message, context)

    patch.setitem(step._HANDLERS, m.Begin, begin)


@breaks("5 failures")
def an_empty_reply_is_accepted(patch):
    patch.setattr(folding, "replay", lambda entries: True)


@breaks("6 withheld")
def a_withheld_item_is_sent(patch):
    patch.setattr(request, "marked", lambda entries, marks: [])


@breaks("6 withheld")
def a_turn_takes_its_input_as_sent(patch):
    @wrap(patch, Turn, "record")
    def _(record, self, response, sent):
        return record(self, response, sent=self.input)


@breaks("7 valid")
def a_call_is_folded_without_its_output(patch):
    patch.setattr(cuts, "open_calls", lambda entries: [])


@breaks("8 deleted")
def a_pop_spares_the_attempt(patch):
    spare_the_attempt(patch, m.Pop)


@breaks("8 deleted")
def a_pop_spares_the_response_ids(patch):
    @wrap(patch, State, "pop")
    def _(pop, self):
        responses = self.head.responses
        entry = pop(self)
        self.head.responses = responses
        return entry


@breaks("8 deleted")
def deleted_rows_stay_in_the_store(patch):
    @wrap(patch, State, "write")
    def _(write, *arguments):
        return replace(write(*arguments), prune=None)


@breaks("9 fresh reads")
def reads_trust_the_cache(patch):
    patch.setattr(group.GroupCommit, "check", lambda self, session, version, w: w.set(True))


@breaks("10 bounded")
def compactions_are_not_limited(patch):
    @wrap(patch, Scheduler, "__init__")
    def _(init, self, slots, new_reply):
        init(self, 1_000, new_reply)


@breaks("10 reasons")
def an_attempt_ends_in_silence(patch):
    def give_up(state, message, context):
        events = len(context.effects)
        answer = attempts.give_up(state, message, context)
        del context.effects[events:]
        return answer

    patch.setitem(step._HANDLERS, m.GiveUp, give_up)


@breaks("linearizable")
def no_version_check(patch):
    @wrap(patch, Disk, "commit")
    def _(commit, self, writes, *origin):
        blind = [replace(w, expected=self._rows[w.session_id].version) for w in writes]
        return commit(self, blind, *origin)


@breaks("linearizable")
def a_commit_whose_answer_was_lost_is_made_again(patch):
    patch.setattr(Batch, "_landed", lambda *arguments: False)


@breaks("linearizable")
def a_run_writes_across_a_clear(patch):
    patch.setattr(runs, "_same_life", lambda head, run: True)


@breaks("progress")
def a_lease_never_expires(patch):
    patch.setattr(Attempt, "lease_left", lambda self, now: self.seconds)


@pytest.mark.parametrize(("plant", "guarantee"), BUGS)
def test_the_simulation_catches(plant, guarantee, monkeypatch):
    plant(monkeypatch)
    for seed in range(MOST_SEEDS):
        if any(violation.guarantee == guarantee for violation in run_seed(seed).violations):
            print(f"caught within {seed + 1} seeds")
            return
    pytest.fail(f"{MOST_SEEDS} seeds found nothing against {guarantee!r}")

"""Races, as transcripts of `step`. Each line is a message, and after `->` its answer.

`u` is a user's message, `a` the assistant's, `c` a call, `o` its output and `S` a summary; `u1'2`
is `u1` as a filter changed it. `A` and `B` are attempts, `R` and `Q` runs. `compact` is a manual
order and `auto` the policy's, and both answer with what the compactor is sent. A line that starts
with `elsewhere` goes through a second worker, which knows only what it last read.
"""

from coordinator import Skipped
from coordinator.core import messages as m
from coordinator.errors import CoordinatorError
from coordinator.runtime.replica import Replica
from tests.support.core import FORCE, Core, entries, names


def play(transcript):
    core, held = Core(trigger_items=1), {}
    here, elsewhere = core.replica, Replica("s")
    for line in transcript.strip().splitlines():
        said, _, expected = line.partition("->")
        words = said.split()
        core.replica = elsewhere if words[0] == "elsewhere" else here
        try:
            answer = perform(core, held, *words[words[0] == "elsewhere" :])
        except CoordinatorError as error:
            assert type(error).__name__ == expected.strip(), line
        else:
            assert not expected or str(answer) == expected.strip(), line


def perform(core, held, *words):
    match words:
        case "add", *items:
            return core.add(" ".join(items))
        case ["window" | "stored" as what]:
            return getattr(core, what) or "nothing"
        case ["pop"]:
            return names([core.send(m.Pop())])
        case ["clear" | "delete" | "undo" as verb]:
            return core.send(getattr(m, verb.title())())
        case ["drop"]:
            return core.send(m.DropOriginals())
        case "truncate", name:
            return core.send(m.Truncate(core.id(name)))
        case "erase", name:
            return names(entry for _, entry in core.send(m.Erase(core.id(name))))
        case "wait", seconds:
            core.context.now += float(seconds)
            return None
        case "compact" | "auto" as verb, attempt:
            answer = held[attempt] = core.claim(FORCE if verb == "compact" else m.AUTOMATIC)
            if isinstance(answer, m.Assignment):
                return names(core.select(answer).sent)
            return answer.reason.value if isinstance(answer, Skipped) else "busy"
        case "finish", attempt, summary:
            return core.window if core.finish(held[attempt], summary) else "stale"
        case "begin", run, *limit:
            held[run] = core.begin(*map(int, limit))
            return names(held[run].held) or "nothing"
        case "write", run, *items:
            return held[run].write(" ".join(items))
        case "answer", run, *items, "hiding" | "showing" as how, name:
            return held[run].answer(" ".join(items), **{how: name})
        case "answer", run, question, summary, reply if summary[0] == "S":
            held[run].answer(f"{question} {reply}", summary=(1, *entries(summary, 0)))
            return core.window
        case "answer", run, *items:
            return held[run].answer(" ".join(items))
    raise ValueError(words)


def test_an_append_does_not_void_an_attempt():
    play("""
        add u1 a2
        compact A           -> u1 a2
        elsewhere add u3
        finish A S4         -> S4 u3
    """)


def test_a_pop_voids_an_attempt_only_if_it_reaches_the_prefix():
    play("""
        add u1 a2
        compact A           -> u1 a2
        add u3
        pop                 -> u3
        finish A S4         -> S4
        add u5 a6
        compact B           -> S4 u5 a6
        elsewhere pop       -> a6
        finish B S7         -> stale
        window              -> S4 u5
    """)


def test_a_pop_and_an_append_leave_the_same_length_but_not_the_same_history():
    play("""
        add u1 a2
        compact A           -> u1 a2
        pop                 -> a2
        add a3
        finish A S4         -> stale
    """)


def test_a_clear_voids_an_attempt_even_if_the_same_items_come_back():
    play("""
        add u1 a2
        compact A           -> u1 a2
        elsewhere clear
        elsewhere add u1 a2
        finish A S3         -> stale
    """)


def test_an_undo_voids_the_attempt_that_builds_on_the_checkpoint():
    play("""
        add u1 a2
        compact A
        finish A S3         -> S3
        add u4 a5
        compact B           -> S3 u4 a5
        undo                -> True
        finish B S6         -> stale
        stored              -> u1 a2 u4 a5
    """)


def test_a_silent_worker_loses_its_lease_and_its_late_result_is_refused():
    play("""
        add u1 a2
        compact A               -> u1 a2
        wait 29
        elsewhere compact B     -> busy
        wait 1
        elsewhere compact B     -> u1 a2
        finish A S3             -> stale
        elsewhere finish B S4   -> S4
    """)


def test_an_erase_takes_the_summaries_that_covered_the_item_and_no_others():
    play("""
        add u1 a2
        compact A
        finish A S3             -> S3
        add u4 c5 o5 a6
        compact A
        finish A S7             -> S7
        elsewhere erase o5      -> c5 o5
        window                  -> S3 u4 a6
        stored                  -> S3 u1 a2 u4 a6 #
    """)


def test_a_truncation_behind_the_cut_voids_the_attempt_and_dropped_originals_stop_it():
    play("""
        add u1 a2 u3 a4
        compact A               -> u1 a2 u3 a4
        truncate u3             -> 2
        finish A S5             -> stale
        compact B               -> u1 a2
        finish B S6             -> S6
        drop                    -> 2
        pop                     -> OriginalsDropped
        undo                    -> OriginalsDropped
    """)


def test_a_filter_voids_an_attempt_that_was_sent_what_it_hides():
    play("""
        add u1 a2
        begin R                     -> u1 a2
        compact A                   -> u1 a2
        answer R u3 a4 hiding a2
        finish A S5                 -> stale
        compact B                   -> u1 u3 a4
        finish B S6                 -> S6 a2
    """)


def test_a_changed_item_is_folded_in_its_last_changed_form():
    play("""
        add u1 a2
        begin R
        answer R u3 a4 showing u1'1
        compact A                   -> u1'1 a2 u3 a4
        begin Q
        answer Q u5 a6 showing u1'2
        finish A S7                 -> stale
        begin R
        answer R u8 a9
        compact B                   -> u1'2 a2 u3 a4 u5 a6 u8 a9
        erase u1                    -> u1
        stored                      -> a2 u3 a4 u5 a6 u8 a9
    """)


def test_the_input_of_a_run_that_died_is_carried_until_a_request_shows_it():
    play("""
        begin R
        write R u1
        begin Q 0                   -> nothing
        answer Q u2 a3
        compact A                   -> u2 a3
        finish A S4                 -> S4 u1
        begin Q                     -> S4 u1
        answer Q u5 a6
        compact B                   -> S4 u1 u5 a6
    """)


def test_a_request_vouches_only_for_what_was_there_when_its_run_read():
    play("""
        add u1 a2
        begin R                     -> u1 a2
        elsewhere add u3 a4
        answer R u5 a6
        auto A                      -> u1 a2
    """)


def test_a_call_stays_in_the_window_until_its_output_comes():
    play("""
        add u1 c2 u3 a4
        compact A                   -> u1 u3 a4
        add o2
        finish A S5                 -> S5 c2 o2
    """)


def test_a_run_cannot_write_across_a_clear_or_a_deletion():
    play("""
        add u1 a2
        begin R
        elsewhere clear
        answer R u3 a4              -> SessionCleared
        begin Q                     -> nothing
        elsewhere delete            -> True
        answer Q u5 a6              -> SessionCleared
        stored                      -> nothing
    """)


def test_clearing_a_session_that_does_not_exist_does_not_stop_its_first_run():
    play("""
        begin R                     -> nothing
        elsewhere clear
        answer R u1 a2
        window                      -> u1 a2
    """)


def test_a_summary_within_a_response_wins_over_an_attempt():
    play("""
        add u1 a2
        begin R
        compact A                   -> u1 a2
        answer R u3 S4 a5           -> S4 a5
        finish A S6                 -> stale
    """)


def test_a_summary_within_a_response_is_dropped_if_history_changed_under_its_run():
    play("""
        add u1 a2
        begin R
        elsewhere erase u1          -> u1
        answer R u3 S4 a5           -> a2 u3 a5
        begin Q
        elsewhere add u6
        answer Q u7 S8 a9           -> a2 u3 a5 u6 u7 a9
    """)

"""Callers who own their history, edit it at will, and hand all of it to `follow`."""

from coordinator.testing.simulation import apis
from coordinator.testing.simulation.conversation import Conversation
from coordinator.testing.simulation.names import Item, Names, group, item, items, name_of, names_of
from coordinator.testing.simulation.visit import Visit


async def converse(visit: Visit, earlier: Names = ()) -> None:
    """A turn on a copy of the history, so callers that overlap bring different ones."""
    world, run = visit.world, Conversation(visit)
    history = [*world.followed[visit.name], *items(earlier, run.api), *run.input()]
    if not world.calm and len(history) > 1 and world.chance(0.3):
        _edit(visit, history)
    for letter in "a" if world.calm else world.random.choice(("a", "a", "ca", "cca")):
        world.followed[visit.name] = history
        names = names_of(history)
        with visit.call("follow", names=names, shows=names) as call:
            window = await visit.session.follow(history)
            call.window = names_of(window)
        # `follow` never learns which window the thinking in a history was a reply to.
        world.validate(visit.name, window, run.api, signatures=False)
        reply = run.reply(letter)
        history = history + apis.output_of(run.response(window, reply))
        history += items([f"o{group(reply[-1])}"] * (letter == "c"), run.api)
        await world.sleep(0, 20)
    world.followed[visit.name] = history


def _edit(visit: Visit, history: list[Item]) -> None:
    """Go back to before an earlier question, or give that question new words."""
    world = visit.world
    at = world.random.choice([at for at, old in enumerate(history) if name_of(old)[0] in "up"])
    if world.chance(0.5):
        del history[at:-1]
    else:
        history[at] = item("u" + world.new_group(visit.name))
    world.history.counts["followed history edited"] += 1

"""Small talk with facts planted in it."""

import json
import lzma
import random
from itertools import chain, cycle, groupby
from typing import NamedTuple

CREDIT = "LoCoMo (snap-research/LoCoMo, CC BY-NC 4.0)"
FACTS_IN_A_TALK = 10


class Exchange(NamedTuple):
    said: str
    reply: str


def recorded(path):
    """Each conversation of a file, without the speakers' names."""
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as lines:
        return [_exchanges(json.loads(line)["items"]) for line in lines]


def _exchanges(items):
    runs = [
        (role, " ".join(item["content"].partition(": ")[2] for item in run))
        for role, run in groupby(items, lambda item: item["role"])
    ]
    texts = [text for _, text in runs[runs[0][0] != "user" :]]
    return list(map(Exchange, texts[::2], texts[1::2]))


def made_up():
    """Enough to try the benchmark without the recordings. It is far easier than they are."""
    things = ("weather", "garden", "match", "concert", "book", "walk", "film", "market", "cake")
    moods = ("great", "lovely", "so relaxing", "really fun", "amazing", "a joy", "nice")
    return [
        Exchange(
            f"Hey! The {thing} was {mood} today. How was your {thing}? Hope it was {mood}!",
            f"Glad to hear that the {thing} was {mood}! Mine was too, thanks for asking.",
        )
        for mood in moods
        for thing in things
    ]


def of_length(conversations, first, tokens):
    """From the conversation at `first`, and then from the next ones. A token is four bytes."""
    talk, size = [], 0
    for exchange in cycle(chain(*conversations[first:], *conversations[:first])):
        if size >= tokens * 4:
            break
        talk.append(exchange)
        size += len((exchange.said + exchange.reply).encode())
    return talk


def with_facts(talk, facts, seed):
    """They lie evenly over the first three quarters, so that all of them are summarised.

    Each is a message by itself, or stands before or after some small talk. A correction comes a
    seventh of the talk later.
    """
    draw, talk = random.Random(seed), list(talk)
    step = len(talk) * 0.6 / len(facts)
    planted = [(int(n * step), fact.said) for n, fact in enumerate(facts)]
    planted += [
        (int(n * step + len(talk) / 7), fact.correction)
        for n, fact in enumerate(facts)
        if fact.correction
    ]
    for at, text in sorted(planted, reverse=True):
        said, reply = talk[at]
        match draw.randrange(3):
            case 0:
                talk.insert(at, Exchange(text, "Got it."))
            case 1 if text[-1] in ".!":
                talk[at] = Exchange(f"{text} {said}", reply)
            case _:
                talk[at] = Exchange(f"{said} {text}", reply)
    return talk


def is_held(fact, request):
    """Whether the request has it word for word. A correction must follow what it corrects."""
    text = "\n".join(message["content"] for message in request)
    at = text.find(fact.said)
    return at >= 0 and fact.correction in text[at:]


def is_stale(fact, request):
    """Whether the request has a statement without its correction."""
    return not is_held(fact, request) and any(fact.said in each["content"] for each in request)

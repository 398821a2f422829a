"""A real model answers a question about each fact."""

import re

from openai import AsyncOpenAI

_ANSWER_TOKENS = 32


async def answers(server, history, facts):
    """Each question is asked by itself after the same history, which the server can cache."""
    found = []
    async with AsyncOpenAI(base_url=server, api_key="none", timeout=900) as client:
        for fact in facts:
            reply = await client.chat.completions.create(
                model="m",
                messages=[*history, {"role": "user", "content": fact.question}],
                temperature=0,
                max_tokens=_ANSWER_TOKENS,
            )
            found.append(reply.choices[0].message.content or "")
            # A pattern can misjudge an answer, so each one is shown.
            print(is_right(fact, found[-1]), fact.question, repr(found[-1]), flush=True)
    return found


def is_right(fact, answer):
    return bool(re.search(fact.answer, answer, re.IGNORECASE))

"""A client with canned replies, and conversations for it to summarise."""

import json

import httpx2
import openai

from coordinator import SummaryCompactor
from tests.support import assistant, user

TRIP = [
    user("Please book the Lisbon trip for Marta Sousa. Her passport number is 4471902."),
    assistant("Sorry for the wait. I can help with that request. Which dates suit her?"),
    user("She leaves on 14 March, needs a window seat and is allergic to peanuts."),
    assistant("Booked flight TP1342 and the Avenida hotel, for 860 euros in all."),
]
TRIP_IN_CHINESE = [
    user("请帮我预订三月去里斯本的机票。我对花生过敏。我想要靠窗的座位。"),
    assistant("好的。已经为您预订了航班和市中心的酒店。总价是八百六十欧元。"),
]
GOOD = "Marta Sousa flies to Lisbon on TP1342 in March, by the window, with no peanuts."


BUSY = httpx2.Response(500, json={"error": {"message": "Context size has been exceeded."}})
TOO_LONG = httpx2.Response(
    400,
    json={"error": {"message": "request (2308 tokens) exceeds the context size (2048 tokens)"}},
)


def reply(content, finish="stop", read=10, written=5, **message):
    choice = {"finish_reason": finish, "message": {"content": content, **message}}
    usage = {"prompt_tokens": read, "completion_tokens": written}
    return httpx2.Response(200, json={"choices": [choice], "usage": usage})


def answering(*replies, **options):
    """A compactor that gets these replies, the last for ever, and the list of its requests."""
    sent = []

    def answer(body):
        sent.append(body)
        return replies[min(len(sent), len(replies)) - 1]

    return SummaryCompactor(canned(answer), "m", **options), sent


def canned(reply):
    """A real client whose every request is answered by `reply(body)`."""
    transport = httpx2.MockTransport(lambda request: reply(json.loads(request.content)))
    http = httpx2.AsyncClient(transport=transport)
    return openai.AsyncOpenAI(api_key="-", base_url="http://127.0.0.1/v1", http_client=http)

"""A model service that never parses a request, so that the time measured is the client's."""

import asyncio
import itertools
import json
from functools import cache

import anyio
import httpx2
from openai import AsyncOpenAI

from benchmarks import streams
from benchmarks.traffic import BYTES_PER_TOKEN
from coordinator.testing import message

MODEL = "gpt-simulated"
DELTAS_PER_READ = 20
"""In process. Over a socket, a read holds whatever has arrived."""
_ANSWER = "I changed the parser, and the tests pass again. " * 4


def _template(kind, item):
    usage = {
        "input_tokens": "TOKENS",
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": 50,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": "TOKENS",
    }
    reply = {"id": "resp_SERIAL", "object": kind, "created_at": 1_800_000_000, "model": MODEL}
    reply |= {"status": "completed", "output": [item], "usage": usage}
    reply |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return json.dumps(reply).encode()


_REPLY = _template("response", {"id": "msg_SERIAL", **message(f"SERIAL. {_ANSWER}")})
_SUMMARY = _template(
    "response.compaction",
    {"id": "cmp_SERIAL", "type": "compaction", "encrypted_content": "SERIAL." + "x" * 1_500},
)
_COMPLETION = {
    "id": "chatcmpl-SERIAL",
    "object": "chat.completion",
    "created": 1_800_000_000,
    "model": MODEL,
    "choices": [
        {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": _ANSWER}}
    ],
    "usage": {"prompt_tokens": "TOKENS", "completion_tokens": 50, "total_tokens": "TOKENS"},
}
_MESSAGE = {
    "id": "msg_SERIAL",
    "type": "message",
    "role": "assistant",
    "model": MODEL,
    "content": [{"type": "text", "text": _ANSWER}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": "TOKENS", "output_tokens": 50},
}
_BY_PATH = {
    "/v1/responses": _REPLY,
    "/v1/responses/compact": _SUMMARY,
    "/v1/chat/completions": json.dumps(_COMPLETION).encode(),
    "/v1/messages": json.dumps(_MESSAGE).encode(),
}


@cache
def _events(path):
    """The streamed form of the reply at this path, with a longer text."""
    return tuple(streams.RETELLERS[path](json.loads(_BY_PATH[path])))


@cache
def _reads(path):
    events = _events(path)
    starts = range(0, len(events), DELTAS_PER_READ)
    return tuple(b"".join(events[start : start + DELTAS_PER_READ]) for start in starts)


@cache
def _places_to_fill(templates):
    return [at for at, piece in enumerate(templates) if b"SERIAL" in piece or b"TOKENS" in piece]


def _filled(template, serial, request):
    tokens = b"%d" % (len(request) // BYTES_PER_TOKEN)
    return template.replace(b"SERIAL", b"%d" % serial).replace(b'"TOKENS"', tokens)


def asks_for_stream(request):
    """The option comes before or after the window, which would be slow to search."""
    return b'"stream":true' in request[:1_000] + request[-1_000:]


class CannedService:
    """If it `remembers`, it keeps each request's bytes, for an audit once the clock has stopped."""

    def __init__(self, remembers=False):
        self.latency = self.compact_latency = 0.0
        self.compactions = 0
        self._remembers = remembers
        self._serials = itertools.count()
        self._exchanges = {}

    def client(self):
        return AsyncOpenAI(base_url="http://service.invalid/v1", **self._options())

    def anthropic_client(self):
        from anthropic import AsyncAnthropic

        return AsyncAnthropic(base_url="http://service.invalid", **self._options())

    def _options(self):
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(self._answer), trust_env=False)
        return {"api_key": "canned", "max_retries": 0, "http_client": http}

    async def _answer(self, request):
        path, body = request.url.path, request.content
        await anyio.sleep(self.seconds_for(path))
        if asks_for_stream(body):
            headers = {"content-type": "text/event-stream"}
            return httpx2.Response(200, headers=headers, content=self._in_bursts(path, body))
        headers = {"content-type": "application/json"}
        return httpx2.Response(200, headers=headers, content=self.reply(path, body))

    async def _in_bursts(self, path, request):
        for read in self._stream(_reads(path), request):
            yield read
            await asyncio.sleep(0)

    def seconds_for(self, path):
        return self.compact_latency if path.endswith("/compact") else self.latency

    def reply(self, path, request):
        serial = next(self._serials)
        self.compactions += path.endswith("/compact")
        reply = _filled(_BY_PATH[path], serial, request)
        if self._remembers:
            self._exchanges[serial] = request, reply
        return reply

    def events(self, path, request):
        return self._stream(_events(path), request)

    def _stream(self, templates, request):
        """Only the ends of a stream differ from one reply to the next."""
        serial, pieces = next(self._serials), list(templates)
        for at in _places_to_fill(templates):
            pieces[at] = _filled(pieces[at], serial, request)
        if self._remembers:
            self._exchanges[serial] = request, pieces[-1]
        return pieces

    def unfolded(self, items):
        """The items, with each summary replaced by all that was sent to make it."""
        for item in items:
            if item.get("type") == "compaction":
                serial = int(item["encrypted_content"].partition(".")[0])
                yield from self.unfolded(self._input(serial))
            else:
                yield item

    def _input(self, serial):
        request = json.loads(self._exchanges[serial][0])
        if not (previous := request.get("previous_response_id")):
            return request["input"]
        serial = int(previous.removeprefix("resp_"))
        reply = json.loads(self._exchanges[serial][1].rpartition(b"data: ")[2])
        return self._input(serial) + reply.get("response", reply)["output"]

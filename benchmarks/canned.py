"""A model service that never parses a request, so that the time measured is the client's."""

import itertools
import json

import anyio
import httpx2
from openai import AsyncOpenAI

from benchmarks.traffic import BYTES_PER_TOKEN
from coordinator.testing import message

MODEL = "gpt-simulated"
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
        compacts, serial = request.url.path.endswith("/compact"), next(self._serials)
        await anyio.sleep(self.compact_latency if compacts else self.latency)
        self.compactions += compacts
        reply = _BY_PATH[request.url.path].replace(b"SERIAL", b"%d" % serial)
        reply = reply.replace(b'"TOKENS"', b"%d" % (len(request.content) // BYTES_PER_TOKEN))
        if self._remembers:
            self._exchanges[serial] = request.content, reply
        return httpx2.Response(200, headers={"content-type": "application/json"}, content=reply)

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
        return self._input(serial) + json.loads(self._exchanges[serial][1])["output"]

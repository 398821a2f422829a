"""A provider that takes any request and keeps its bytes, behind the real clients."""

import json

import anthropic
import httpx2
import msgspec
import openai

from tests.support.validity import FIELD, signature


class Stub:
    """Its replies are drawn by `writer`. Set `call_ids` to make the next one call tools."""

    def __init__(self, api, writer):
        self.api, self.writer = api, writer
        self.requests, self.call_ids, self.refuses = [], (), False
        self.options = {"model": "m", "api": api}
        make, address = openai.AsyncOpenAI, "http://stub.invalid/v1"
        if api == "anthropic":
            make, address = anthropic.AsyncAnthropic, "http://stub.invalid"
            self.options["max_tokens"] = 100
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(self._handle), trust_env=False)
        self.client = make(api_key="-", base_url=address, max_retries=0, http_client=http)

    @property
    def body(self):
        """Of the latest request."""
        return json.loads(self.requests[-1])

    @property
    def items(self):
        return self.body[FIELD[self.api]]

    @property
    def encoded_items(self):
        fields = msgspec.json.decode(self.requests[-1], type=dict[str, msgspec.Raw])
        items = msgspec.json.decode(fields[FIELD[self.api]], type=list[msgspec.Raw])
        return [bytes(item) for item in items]

    async def respond(self, session, input):
        return await session.respond(self.client, input, **self.options)

    def send(self, items):
        """A request of the caller's own. Returns the reply, for `turn.record`."""
        return self._answer(json.dumps({"model": "m", FIELD[self.api]: items}).encode())

    def _handle(self, request):
        if request.method != "POST":
            return httpx2.Response(404, json={})
        if self.refuses:
            self.requests.append(request.content)
            return httpx2.Response(401, json={"error": {"message": "The key has expired."}})
        return httpx2.Response(200, json=self._answer(request.content))

    def _answer(self, raw):
        self.requests.append(raw)
        call_ids, self.call_ids = self.call_ids, ()
        signed = signature(self.items) if self.api == "anthropic" else None
        said = self.writer.reply(call_ids, signed)
        read, written = len(raw) // 4, len(json.dumps(said)) // 4
        reply = {"id": f"resp_{len(self.requests)}", "model": "m"}
        usage = {"input_tokens": read, "output_tokens": written}
        if self.api == "anthropic":
            ending = "tool_use" if call_ids else "end_turn"
            return reply | said[0] | {"type": "message", "stop_reason": ending, "usage": usage}
        if self.api == "chat":
            ending = "tool_calls" if call_ids else "stop"
            reply["choices"] = [{"index": 0, "message": said[0], "finish_reason": ending}]
            usage = {"prompt_tokens": read, "completion_tokens": written}
        else:
            reply |= {"status": "completed", "output": said}
        return reply | {"usage": usage | {"total_tokens": read + written}}

"""A model service that gives one recording's replies, and keeps the bill.

It checks none of the APIs' rules and refuses nothing: a request over the limit is only counted.
"""

import re
from collections import Counter

import genai_prices
import msgspec

from benchmarks.cost.reading import CHARACTERS_PER_TOKEN, holds, text_of, tokens_of
from coordinator.testing import PromptCache, function_call, message
from coordinator.testing.service import admission, in_process, routes, wire

MODELS = {"openai": "gpt-5.4", "anthropic": "claude-sonnet-4-6"}
CONTEXT_TOKENS = 128_000
MAX_TOKENS = 8_000
LONGEST_SUMMARY_TOKENS = 2_500
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": True}
DESCRIPTION = "Works on the project."

_ASKED = re.compile(r"Begin your reply with <(summary\d*)>|<compaction>\n<summary>")


def _filler(sentence, tokens):
    characters = round(tokens * CHARACTERS_PER_TOKEN)
    return (sentence * (characters // len(sentence) + 1))[:characters].strip()


INSTRUCTIONS = _filler("Work with care, and check what you change. ", 3_000)


class Provider:
    """`clock` has `now()` and `async advance_to(seconds)`, which never goes back."""

    def __init__(self, name, recording, needs, clock, openai_seconds):
        self.name, self.model = name, MODELS[name]
        self.recording, self.clock = recording, clock
        self.bill = Counter()
        self._steps = iter(zip(recording.steps, needs, strict=True))
        self._cache = PromptCache(clock.now, openai_seconds=openai_seconds, count=tokens_of)
        self._stored = {}
        self._outputs = {}
        for step, following in zip(recording.steps, recording.steps[1:], strict=False):
            self._outputs |= {call.id: (call.output, following.sent_at) for call in step.calls}

    def client(self):
        connect = in_process.connect if self.name == "openai" else in_process.connect_anthropic
        # Some recorded replies took longer than a client would wait.
        return connect(self._handle, {"timeout": 1e6})

    async def prompts(self):
        for turn in self.recording.turns:
            await self.clock.advance_to(turn.steps[0].sent_at)
            yield turn.prompt

    async def run_tool(self, call_id):
        output, done_at = self._outputs[call_id]
        await self.clock.advance_to(done_at)
        return output

    async def _handle(self, method, path, headers, raw):
        api = routes.route(path)
        if api is None:
            return wire.error_reply("responses", 404, "unknown_url", f"No route for {path}.")
        body = msgspec.json.decode(raw)
        window = body.get("input" if api == "responses" else "messages") or []
        if isinstance(window, str):
            window = [{"role": "user", "content": window}]
        if previous := self._stored.get(body.get("previous_response_id")):
            window = previous.window() + window
        use = self._cache.use(api, body, window)
        self.bill["overflows"] += use.tokens > CONTEXT_TOKENS
        is_native = path.endswith("/compact") or "compaction" in body
        asked = _ASKED.search(text_of(window[-1]))
        if is_native or asked or not body.get("tools"):
            output = self._summarise(use, asked)
            if is_native:
                output = self._compacted(api, text_of(output), window)
        else:
            output = await self._take_step(window, use)
        reply = self._reply(api, output, use)
        if api == "responses":
            said = msgspec.json.encode(reply["output"])
            self._stored[reply["id"]] = admission.StoredResponse(previous, raw, said)
        return routes.encode(api, reply, body)

    async def _take_step(self, window, use):
        step, needs = next(self._steps)
        shown = text_of(window) if needs else ""
        output = [message(step.text)] if step.text else []
        output += [function_call(call.name, call.arguments, call.id) for call in step.calls]
        self.bill.update(steps=1, short_steps=int(not all(holds(shown, n) for n in needs)))
        self.bill.update(step_input=use.tokens, step_input_read=use.read)
        self._charge(use, sum(map(tokens_of, output)))
        await self.clock.advance_to(step.replied_at)
        return output

    def _summarise(self, use, asked):
        """No two summaries are alike, and none holds a name or a line of the history."""
        tokens = min(use.tokens // 3, LONGEST_SUMMARY_TOKENS)
        self.bill.update(summaries=1, summary_input=use.tokens, summary_input_read=use.read)
        self.bill["summary_dollars"] += self._charge(use, tokens)
        number = self.bill["summaries"]
        text = _filler(f"The user asked for work, and stage {number} of it was done. ", tokens)
        if asked and asked[1]:
            text = f"<{asked[1]}>{text}</{asked[1]}>"
        elif asked:
            text = f"<compaction>\n<summary>{text}</summary>\n</compaction>"
        return [message(text)]

    def _compacted(self, api, text, window):
        if api == "anthropic":
            return [{"type": "compaction", "content": text, "signature": "signed"}]
        retained = [
            {"type": "message", "role": "user", "status": "completed", "content": [part]}
            for item in window
            if item.get("role") == "user"
            for part in [{"type": "input_text", "text": text_of(item)}]
        ]
        return [*retained, {"type": "compaction", "encrypted_content": text}]

    def _charge(self, use, output_tokens):
        usage = {"input_tokens": use.tokens, "cache_read_tokens": use.read}
        usage |= {"cache_write_tokens": use.written, "output_tokens": output_tokens}
        if use.written_for_an_hour:
            usage["cache_write_1h_tokens"] = use.written_for_an_hour
        price = genai_prices.calc_price(
            genai_prices.Usage(**usage), self.model, provider_id=self.name
        )
        self.bill["dollars"] += float(price.total_price)
        return float(price.total_price)

    def _reply(self, api, output, use):
        number = self.bill["steps"] + self.bill["summaries"]
        written = sum(tokens_of(item) for item in output if item.get("role") != "user")
        shape = {"responses": _response, "chat": _completion, "anthropic": _message}[api]
        return {"model": self.model, **shape(number, output, use, written)}


def _response(number, output, use, written):
    prefixes = {"message": "msg", "function_call": "fc", "compaction": "cmp"}
    return {
        "id": f"resp_{number}",
        "object": "response.compaction" if output[-1]["type"] == "compaction" else "response",
        "created_at": 1,
        "status": "completed",
        "output": [
            {"id": f"{prefixes[item['type']]}_{number}_{at}", **item}
            for at, item in enumerate(output)
        ],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": use.tokens,
            "input_tokens_details": {"cached_tokens": use.read, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": use.tokens + written,
        },
    }


def _completion(number, output, use, written):
    said = {"role": "assistant", "content": text_of(output)}
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": 1,
        "choices": [{"index": 0, "message": said, "finish_reason": "stop"}],
        "usage": {
            "prompt_tokens": use.tokens,
            "prompt_tokens_details": {"cached_tokens": use.read},
            "completion_tokens": written,
            "total_tokens": use.tokens + written,
        },
    }


def _message(number, output, use, written):
    endings = {"message": "end_turn", "function_call": "tool_use", "compaction": "compaction"}
    usage = {
        "input_tokens": use.tokens - use.read - use.written,
        "cache_read_input_tokens": use.read,
        "cache_creation_input_tokens": use.written,
        "output_tokens": written,
    }
    if output[-1]["type"] == "compaction":
        usage = {**dict.fromkeys(usage, 0), "iterations": [{"type": "compaction", **usage}]}
    return {
        "id": f"msg_{number}",
        "type": "message",
        "role": "assistant",
        "content": [_block(item) for item in output],
        "stop_reason": endings[output[-1]["type"]],
        "stop_sequence": None,
        "usage": usage,
    }


def _block(item):
    if item["type"] == "function_call":
        arguments = msgspec.json.decode(item["arguments"])
        return {"type": "tool_use", "id": item["call_id"], "name": item["name"], "input": arguments}
    return {"type": "text", "text": text_of(item)} if item["type"] == "message" else item

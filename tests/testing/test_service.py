import inspect
import json
import random
import re
from functools import partial
from pathlib import Path

import anyio
import openai
import pytest
import trio.testing
from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool

from coordinator.testing import (
    Fault,
    Rejection,
    SimulatedService,
    check_window,
    folded_texts,
    function_call,
    message,
    reasoning,
    texts,
)

pytestmark = pytest.mark.anyio

TOOLS = ["function", "custom_tool", "shell", "local_shell", "apply_patch", "computer", "clock"]
MEDIA_TOOLS = ["video_read", "video_metadata"]
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def user(content):
    return {"role": "user", "content": content}


def item(kind, **fields):
    return {"type": kind, **fields}


CALL = function_call("look", {}, call_id="c")
OUTPUT = item("function_call_output", call_id="c", output="seen")
APPROVAL = item("mcp_approval_request", id="a")
THOUGHT = {**reasoning(), "id": "rs_1"}


async def post(endpoint, service, items, **options):
    send = getattr(service.client().responses.with_raw_response, endpoint)
    return json.loads((await send(model="m", input=items, **options)).content)


create, compact = partial(post, "create"), partial(post, "compact")


async def chat(service, text):
    messages = [{"role": "system", "content": "Summarise."}, user(text)]
    reply = await service.client().chat.completions.create(model="m", messages=messages)
    return reply.choices[0]


async def refusal(request):
    with pytest.raises(openai.APIStatusError) as caught:
        await request
    return caught.value.status_code, caught.value.code


def test_the_service_imports_nothing_from_the_library_it_judges():
    for path in Path(inspect.getfile(SimulatedService)).parent.glob("*.py"):
        assert not re.search(r"(from|import) (coordinator|\.\.)", path.read_text())


@pytest.mark.parametrize("kind", [*(f"{tool}_call" for tool in TOOLS + MEDIA_TOOLS), "program"])
def test_calls_and_outputs_come_in_pairs(kind):
    call, output = item(kind, call_id="c"), item(f"{kind}_output", call_id="c")

    def check(window):
        check_window({**entry, "id": str(at)} for at, entry in enumerate(window))

    check([call, output, call, output])
    for broken in ([call], [output], [output, call], [call, output, output], [call, call, output]):
        with pytest.raises(Rejection, match=r"missing_tool|duplicate_call"):
            check(broken)


@pytest.mark.parametrize(
    "window",
    [
        [item("local_shell_call", id="c", call_id="c"), item("local_shell_call_output", id="c")],
        [item("tool_search_call")] * 2 + [item("tool_search_output")] * 2,
        [APPROVAL, item("mcp_approval_response", approval_request_id="a")],
        [{**CALL, "async": True}, item("tool_search_call", call_id="s", execution="server")],
        [item("program", id="p", call_id="p"), {**CALL, "caller": {"caller_id": "p"}}, OUTPUT],
        [THOUGHT, item("not_invented_yet")],
    ],
)
def test_a_valid_window_stops_being_so_with_a_stray_output(window):
    check_window(window)
    with pytest.raises(Rejection, match="missing_tool_call"):
        check_window([*window, item("tool_search_output")])


@pytest.mark.parametrize(
    ("window", "code"),
    [
        ([item("tool_search_call")], "missing_tool_output"),
        ([APPROVAL], "missing_tool_output"),
        ([item("web_search_call")], "missing_required_parameter"),
        ([item("compaction_trigger"), user("a")], "invalid_value"),
        ([item("configuration_update", tools={"add": [item("function")]})], "invalid_value"),
        ([item("configuration_update", tools={"add": [], "replace": []})], "invalid_value"),
        ([item("configuration_update", tools={"remove": [{"reference": {}}]})], "invalid_value"),
        ([CALL, item("custom_tool_call_output", call_id="c")], "missing_tool_call"),
        ([THOUGHT], "missing_following_item"),
        ([THOUGHT, user("a")], "missing_following_item"),
        ([CALL, THOUGHT, OUTPUT], "missing_following_item"),
        ([{**message("a"), "id": "msg_1"}] * 2, "duplicate_item"),
        ([CALL, {**OUTPUT, "created_by": "x"}], "unknown_parameter"),
        ([{**CALL, "parsed_arguments": None}, OUTPUT], "unknown_parameter"),
        ([{**user("a"), "_agents_note": 1}], "unknown_parameter"),
        ([user([item("input_text", text="a", parsed=None)])], "unknown_parameter"),
        ([item("compaction", encrypted_content="x", status="completed")], "unknown_parameter"),
        ([user([{**IMAGE, "file_id": None}])], "invalid_value"),
        ([CALL, {**OUTPUT, "output": [item("input_file", file_id=None)]}], "invalid_value"),
        ([user([item("output_text", text="a")])], "invalid_value"),
        ([{**user("a"), "id": 5}], "invalid_type"),
        ([{**CALL, "arguments": "x" * 1_048_577}, OUTPUT], "string_above_max_length"),
        ([CALL, {**OUTPUT, "output": "x" * 10_485_761}], "string_above_max_length"),
        ([user("a")] * 131_073, "array_above_max_length"),
    ],
)
async def test_a_broken_window_is_refused_everywhere(window, code):
    with pytest.raises(Rejection, match=code):
        check_window(window)
    service = SimulatedService()
    for endpoint in (create, compact):
        assert await refusal(endpoint(service, [], extra_body={"input": window})) == (400, code)
    assert [rejection.code for rejection in service.rejections] == [code, code]


@pytest.mark.parametrize("script", [[reasoning(), message("a")], [THOUGHT, message("a")]])
async def test_an_issued_id_needs_the_reasoning_that_led_to_it(script):
    service = SimulatedService()
    service.script(script)
    thought, answer = (await create(service, "q"))["output"]
    await create(service, [thought, answer])
    await create(service, [reasoning(), answer])
    await create(service, [message("a")])
    assert await refusal(create(service, [answer])) == (400, "missing_reasoning_item")


@pytest.mark.parametrize("kind", ["web_search_call", "computer_call", "program", "clock_call"])
async def test_a_hosted_call_needs_its_id_and_its_reasoning(kind):
    service = SimulatedService()
    service.script([reasoning(), item(kind)])
    thought, call = (await create(service, "q"))["output"]
    rest = [item(f"{kind}_output", id="o", call_id=call["call_id"])] if "call_id" in call else []
    await create(service, [thought, call, *rest])
    assert await refusal(create(service, [call, *rest])) == (400, "missing_reasoning_item")
    del call["id"]
    assert await refusal(create(service, [call, *rest])) == (400, "missing_required_parameter")


async def test_stricter_rules_on_request():
    nameless = [item("function_call", call_id="c", arguments="{}"), OUTPUT]
    service = SimulatedService()
    await create(service, nameless * 2)
    service.complete_items = service.unique_call_ids = True
    assert await refusal(create(service, nameless)) == (400, "missing_required_parameter")
    assert await refusal(create(service, [CALL, OUTPUT] * 2)) == (400, "duplicate_call_id")


async def test_a_final_trigger_compacts():
    reply = await create(SimulatedService(), [user("a"), item("compaction_trigger")])
    assert folded_texts(reply["output"])[0] == "a"


@pytest.mark.parametrize("inline", [False, True])
async def test_a_summary_stays_small_unless_it_must_travel(inline):
    text = random.Random(0).randbytes(100_000).hex()
    (summary,) = (await compact(SimulatedService(retain="none", inline_records=inline), text))[
        "output"
    ]
    assert folded_texts([summary]) == [text]
    assert (len(summary["encrypted_content"]) > 8_100) == inline


def test_recorded_items_have_the_fields_that_the_client_requires(recordings):
    for line in (recordings / "conversations.jsonl").read_text().splitlines():
        try:
            check_window(json.loads(line)["items"], complete_items=True)
        except Rejection as rejection:
            assert rejection.code != "missing_required_parameter"


async def test_unstored_reasoning_needs_its_encrypted_content():
    service = SimulatedService(reasoning=True)
    bare = (await create(service, "q", store=False))["output"]
    assert await refusal(create(service, bare)) == (404, "item_not_found")
    with pytest.raises(Rejection, match="404"):
        check_window([THOUGHT, message("a")], store=False)
    whole = (await create(service, "q", include=["reasoning.encrypted_content"]))["output"]
    await create(service, whole, store=False)
    service.account = "b"
    assert await refusal(create(service, whole)) == (400, "invalid_encrypted_content")


async def test_reasoning_after_a_changed_prefix_is_reported():
    service = SimulatedService(reasoning=True)
    output = (await create(service, "q"))["output"]
    assert "input_transformations" not in await create(service, [user("q"), *output, user("r")])
    changed = await create(service, [user("other"), *output, user("r")])
    (dropped,) = changed["input_transformations"]
    assert (dropped["id"], dropped["reason"]) == (output[0]["id"], "prefix_mismatch")


async def test_only_remembered_stored_responses_can_be_chained():
    service = SimulatedService(history=2)
    service.script([], [message("b")], [message("d")])
    evicted = await create(service, "old")
    first = await create(service, "a")
    second = await create(service, "c", previous_response_id=first["id"])
    compacted = await compact(service, [], previous_response_id=second["id"])
    assert folded_texts(compacted["output"]) == ["a", "b", "c", "d"]
    unstored = await create(service, "e", store=False)
    assert [body["input"] for body in service.requests("create")] == ["c", "e"]

    missing = (400, "previous_response_not_found")
    for reply in (evicted, compacted, unstored):
        assert await refusal(create(service, "x", previous_response_id=reply["id"])) == missing
    service.forget_responses()
    assert await refusal(compact(service, [], previous_response_id=second["id"])) == missing


@pytest.mark.parametrize(("retain", "kept"), [("none", 0), ("user", 1), ("messages", 2)])
async def test_retained_messages_count_once_and_doubled_ones_twice(retain, kept):
    service = SimulatedService(retain=retain)
    rules = {"role": "developer", "content": "rules"}
    window = (await compact(service, [rules, user("a"), CALL, OUTPUT, message("b")]))["output"]
    assert texts(window) == ["a", "b"][:kept]
    folded = ["a", "{}", "seen", "b"]
    for _ in range(2):
        window = (await compact(service, [rules, *window, user("a")]))["output"]
        folded.append("a")
        assert folded_texts(window) == folded
    if kept:
        doubled = await compact(service, [user("a"), *window])
        assert folded_texts(doubled["output"]) == ["a", *folded]


async def test_retained_messages_need_cleaning_before_they_are_replayed():
    service = SimulatedService(retain="messages", reasoning=True)
    output = (await create(service, "q"))["output"]
    picture, answer, summary = (await compact(service, [user([IMAGE]), *output]))["output"]
    assert picture["content"][0]["file_id"] is None
    assert await refusal(create(service, [picture, summary])) == (400, "invalid_value")
    with pytest.raises(Rejection, match="missing_reasoning_item"):
        check_window([answer, summary])
    del answer["id"]
    assert folded_texts((await compact(service, [answer, summary]))["output"]) == texts(output)


async def test_a_summary_is_bound_to_its_id_and_account_but_not_to_an_instance():
    (summary,) = (await compact(SimulatedService(retain="none"), "a"))["output"]
    other = SimulatedService(seed=1, retain="none")
    (again,) = (await compact(other, [summary, user("b")]))["output"]
    assert again["id"] != summary["id"]
    assert folded_texts([again]) == ["a", "b"]
    invalid = (400, "invalid_encrypted_content")
    assert await refusal(create(other, [{**summary, "id": "cmp_1"}])) == invalid
    assert await refusal(create(other, [{**summary, "encrypted_content": "x"}])) == invalid
    other.account = "b"
    assert await refusal(create(other, [summary])) == invalid


async def test_compact_has_rules_of_its_own():
    service = SimulatedService()
    first = await create(service, [item("configuration_update"), user("a")])
    inheriting = compact(service, [], previous_response_id=first["id"])
    assert await refusal(inheriting) == (400, "invalid_value")
    clicks = [item("computer_call", id="c", call_id="c"), item("computer_call_output", call_id="c")]
    assert await refusal(compact(service, clicks)) == (400, "invalid_value")
    await compact(service, clicks, extra_body={"tools": [{"type": "computer"}]})
    stored = compact(service, "a", extra_body={"store": False})
    assert await refusal(stored) == (400, "unknown_parameter")
    assert await refusal(compact(service, [])) == (400, "missing_required_parameter")


async def test_size_limits():
    service = SimulatedService(context_tokens=10, compact_context_tokens=20, max_body_bytes=500)
    too_long = (400, "context_length_exceeded")
    assert (await create(service, "x" * 40))["usage"]["input_tokens"] == 10
    assert await refusal(create(service, "x" * 41)) == too_long
    await compact(service, "x" * 80)
    assert await refusal(compact(service, "x" * 81)) == too_long
    assert await refusal(chat(service, "x" * 81)) == too_long
    assert await refusal(compact(service, "x" * 500)) == (413, None)


@pytest.mark.parametrize("pruned", [False, True])
async def test_server_side_compaction_covers_the_input_and_the_output(pruned):
    service = SimulatedService()
    service.script([message("b")], [message("d")])
    options = {"context_management": [{"type": "compaction", "compact_threshold": 100}]}
    window = [user("a" * 400)]
    window += (await create(service, window, **options))["output"]
    assert folded_texts(window) == ["a" * 400, "b"]
    window = [*(window[-1:] if pruned else window), user("c")]
    reply = await create(service, window, **options)
    assert [entry["type"] for entry in reply["output"]] == ["message"]
    assert folded_texts((await compact(service, window))["output"]) == ["a" * 400, "b", "c"]


async def test_chat_summaries_nest_and_survive_quoting():
    service = SimulatedService()
    first = (await chat(service, "a")).message.content
    second = (await chat(service, json.dumps([first, "b"]))).message.content
    quoted = user(f"Earlier: {json.dumps(second)}")
    assert folded_texts([quoted]) == ['["', "a", '", "b"]']
    assert folded_texts((await compact(service, [quoted]))["output"]).count("a") == 1
    service.fail("chat", Fault.CUT_OFF)
    cut = await chat(service, "a")
    assert (cut.finish_reason, folded_texts([user(cut.message.content)])) == ("length", [])


async def test_a_stream_reassembles_into_the_response():
    service = SimulatedService()
    service.script([reasoning(), message("Let me look."), function_call("look", {"a": 1})])
    async with service.client().responses.stream(model="m", input="q") as stream:
        events = [event async for event in stream]
        response = await stream.get_final_response()
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert deltas == 'Let me look.{"a":1}' == "".join(texts(response.output))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert service.billed["create"] == response.usage.total_tokens > 0


async def test_faults_come_in_order_and_spare_the_script():
    service = SimulatedService(model=lambda body: [message(body["input"].upper())])
    service.script([message("scripted")])
    service.fail("create", Fault.SERVER_ERROR, times=2)
    service.fail("create", Fault.BAD_REQUEST)
    service.fail("create", Fault.RATE_LIMIT, retry_after=1.5)
    assert [(await refusal(create(service, "q")))[0] for _ in range(3)] == [500, 500, 400]
    with pytest.raises(openai.RateLimitError) as caught:
        await create(service, "q")
    assert caught.value.response.headers["retry-after"] == "1.5"
    assert texts((await create(service, "q"))["output"]) == ["scripted"]
    assert texts((await create(service, "q"))["output"]) == ["Q"]
    assert (service.calls["create"], service.rejections) == (6, [])


async def test_malformed_replies():
    service = SimulatedService()
    for fault in (Fault.ZERO_USAGE, Fault.EMPTY, Fault.NO_COMPACTION_ITEM, Fault.ERROR_TEXT):
        service.fail("compact", fault)
    assert (await compact(service, "a"))["usage"]["total_tokens"] == service.billed["compact"] == 0
    assert (await compact(service, "a"))["output"] == []
    assert [entry["type"] for entry in (await compact(service, "a"))["output"]] == ["message"]
    with pytest.raises(json.JSONDecodeError):
        await compact(service, "a")
    with pytest.raises(ValueError, match="CUT_OFF"):
        service.fail("compact", Fault.CUT_OFF)


async def test_a_gate_holds_one_request_whose_fate_can_still_be_decided():
    service = SimulatedService()
    gate = service.hold("compact")

    async def held():
        assert await refusal(compact(service, "first")) == (500, "server_error")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(held)
        await gate.arrived()
        await compact(service, "second")
        service.fail("compact", Fault.SERVER_ERROR)
        gate.release()
    assert [body["input"] for body in service.requests("compact")] == ["first", "second"]
    assert service.peak["compact"] == 2


@pytest.mark.parametrize("route", ["in process", "http", "azure"])
async def test_a_client_recovers_from_a_hang_and_a_disconnect(route):
    service = SimulatedService()
    service.fail("create", Fault.HANG)
    service.fail("create", Fault.DISCONNECT)
    async with service.serve() as base_url:
        url = base_url.replace("/v1", "/openai/v1") if route == "azure" else base_url
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        remote = openai.AsyncOpenAI(base_url=url, api_key="x", max_retries=0, http_client=direct)
        client = service.client() if route == "in process" else remote
        impatient = openai.Timeout(9, read=0.05)
        async with remote:
            with pytest.raises(openai.APITimeoutError):
                await client.responses.create(model="m", input="q", timeout=impatient)
            with pytest.raises(openai.APIConnectionError):
                await client.responses.create(model="m", input="q")
            stream = await client.responses.create(model="m", input="q", stream=True)
            assert [event.type async for event in stream][-1] == "response.completed"
            compacted = await client.responses.compact(model="m", input="x" * 200_000)
            assert folded_texts(compacted.output) == ["x" * 200_000]


async def test_an_error_in_the_serve_block_comes_out_as_itself():
    with pytest.raises(KeyError):
        async with SimulatedService().serve():
            raise KeyError


def test_a_seed_decides_everything_on_virtual_time():
    async def run(seed):
        service = SimulatedService(seed, latency=(10, 60), fault_rate=0.3)
        log = []
        for _ in range(20):
            try:
                log.append((await create(service, "q"), trio.current_time()))
            except openai.APIStatusError as error:
                log.append((error.status_code, trio.current_time()))
        return log

    clock = partial(trio.testing.MockClock, autojump_threshold=0)
    first, same, other = (trio.run(run, seed, clock=clock()) for seed in (1, 1, 2))
    assert first == same != other
    assert {outcome for outcome, _ in first if isinstance(outcome, int)} == {429, 500}
    assert 200 <= first[-1][1] <= 1200


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # The Agents SDK runs on nothing else.
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("id_policy", ["preserve", "omit"])
async def test_the_agents_runner_completes_a_tool_loop(anyio_backend, streamed, id_policy):
    @function_tool
    async def double(number: int) -> int:
        return 2 * number

    service = SimulatedService(reasoning=True)
    service.script([reasoning(), function_call("double", {"number": 21})])
    agent = Agent("a", model=OpenAIResponsesModel("m", service.client()), tools=[double])
    config = RunConfig(tracing_disabled=True, reasoning_item_id_policy=id_policy)
    history = []
    for question in ("one", "two"):
        if streamed:
            result = Runner.run_streamed(agent, [*history, user(question)], run_config=config)
            assert [event async for event in result.stream_events()]
        else:
            result = await Runner.run(agent, [*history, user(question)], run_config=config)
        history = result.to_input_list()
    assert texts(history)[:3] == ["one", '{"number":21}', "42"]
    assert texts(history)[-1] == result.final_output
    assert (service.calls["create"], service.rejections) == (3, [])

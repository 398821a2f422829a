"""The rule that calls and outputs come in pairs."""

from collections import Counter
from collections.abc import Iterable

from .wire import Json, Rejection

OUTPUT_OF_CALL = {
    "function_call": "function_call_output",
    "custom_tool_call": "custom_tool_call_output",
    "shell_call": "shell_call_output",
    "local_shell_call": "local_shell_call_output",
    "apply_patch_call": "apply_patch_call_output",
    "computer_call": "computer_call_output",
    "clock_call": "clock_call_output",
    "video_read_call": "video_read_call_output",
    "video_metadata_call": "video_metadata_call_output",
    "tool_search_call": "tool_search_output",
    "program": "program_output",
    "mcp_approval_request": "mcp_approval_response",
}
CALL_OF_OUTPUT = {output: call for call, output in OUTPUT_OF_CALL.items()}


def check_pairs(window: list[Json]) -> None:
    # Only anonymous tool searches can have several calls waiting under one key.
    waiting: dict[tuple[str, str | None], list[Json]] = {}
    running_programs: set[str | None] = set()
    for item in window:
        kind = item.get("type")
        if kind in OUTPUT_OF_CALL:
            call_id = _pair_id(item)
            if call_id is None and kind != "tool_search_call":
                raise Rejection(400, "missing_required_parameter", f"A {kind} has no call_id.")
            calls = waiting.setdefault((kind, call_id), [])
            if calls and call_id is not None:
                message = f"Two {kind} items are waiting under the call_id '{call_id}'."
                raise Rejection(400, "duplicate_call_id", message)
            calls.append(item)
        elif kind in CALL_OF_OUTPUT:
            call_id = _pair_id(item)
            if not waiting.get((CALL_OF_OUTPUT[kind], call_id)):
                message = f"No tool call found for {kind} with call_id '{call_id}'."
                raise Rejection(400, "missing_tool_call", message)
            waiting[CALL_OF_OUTPUT[kind], call_id].pop(0)
            if kind == "program_output":
                running_programs.discard(call_id)
        caller = item.get("caller")
        if isinstance(caller, dict) and isinstance(caller.get("caller_id"), str):
            running_programs.add(caller["caller_id"])

    for (kind, call_id), calls in waiting.items():
        for call in calls:
            if not _may_stay_open(call, running_programs):
                message = f"No tool output found for {kind} '{call_id}'."
                raise Rejection(400, "missing_tool_output", message)


def check_unique_calls(call_ids: Iterable[str]) -> None:
    for call_id, count in Counter(call_ids).items():
        if count > 1:
            raise Rejection(400, "duplicate_call_id", f"The call id '{call_id}' is used twice.")


def names_call_in_id(item: Json) -> bool:
    return item.get("type") == "local_shell_call_output" and not item.get("call_id")


def _may_stay_open(call: Json, running_programs: set[str | None]) -> bool:
    if call["type"] == "program" and call["call_id"] in running_programs:
        return True
    # The real service accepts a search that it ran itself without that search's output.
    return bool(call.get("async")) or call.get("execution") == "server"


def _pair_id(item: Json) -> str | None:
    if item["type"] == "mcp_approval_request" or names_call_in_id(item):
        return item.get("id")
    if item["type"] == "mcp_approval_response":
        return item.get("approval_request_id")
    return item.get("call_id")

"""The fields that Responses items must have, read from the `openai` client's input types."""

import functools
from typing import Any, Required, get_args, get_origin, get_type_hints

from openai.types.responses import ResponseInputItemParam

from .wire import Json, Rejection

# The service is known to take these without: the Agents SDK omits reasoning ids on request,
# and names a local shell call by `call_id`.
_OPTIONAL = {"reasoning": {"id"}, "local_shell_call_output": {"id"}}


def check_required(item: Json, index: int, complete: bool) -> None:
    """Ids, which a client may wrongly drop, and with `complete` all the other fields too."""
    for field in _required_fields().get(item.get("type") or "", ()):
        if (not item.get("id")) if field == "id" else (complete and field not in item):
            message = f"'input[{index}].{field}' is required."
            raise Rejection(400, "missing_required_parameter", message)


def check_configuration(item: Json, index: int) -> None:
    if problem := _tools_problem(item.get("tools") or {}) or _reasoning_problem(item):
        raise Rejection(400, "invalid_value", f"In 'input[{index}]', {problem}.")


@functools.cache
def _required_fields() -> dict[str, list[str]]:
    """Where several shapes share a type, what all of them require."""
    required: dict[str, set[str]] = {}
    for shape in get_args(ResponseInputItemParam):
        hints = get_type_hints(shape, include_extras=True)
        fields = {name for name, hint in hints.items() if get_origin(hint) is Required}
        kind = hints["type"]
        while not isinstance(kind, str):
            kind = get_args(kind)[0]
        required[kind] = required.get(kind, fields) & fields
    del required["message"]  # it has rules of its own
    return {kind: sorted(fields - _OPTIONAL.get(kind, set())) for kind, fields in required.items()}


def _tools_problem(tools: Any) -> str | None:
    if not isinstance(tools, dict) or not all(isinstance(v, list | None) for v in tools.values()):
        return "'tools' must hold lists"
    changes = {name: entries for name, entries in tools.items() if entries is not None}
    if changes.keys() != {"replace"} and not changes.keys() <= {"add", "remove"}:
        return "'tools' takes 'replace' alone, or 'add' and 'remove'"
    for entry in (*changes.get("add", ()), *changes.get("replace", ())):
        match entry:
            case {"definition": {"type": str()}} | {"reference": {"type": str()}} if (
                len(entry) == 1
            ):
                continue
        return "a tool entry needs one 'definition' or 'reference'"
    if not all(isinstance(entry, dict) and "type" in entry for entry in changes.get("remove", ())):
        return "'remove' takes bare references"
    return None


def _reasoning_problem(item: Json) -> str | None:
    match item.get("reasoning"):
        case {"effort": str(), "experimental": {"persistent": dict()}}:
            return "persistent reasoning cannot have an 'effort'"
    return None

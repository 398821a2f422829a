"""What makes a window of items acceptable."""

from collections.abc import Iterable

from .fields import check_configuration, check_required
from .ids import Ids
from .items import ItemLike, as_dicts, kind_of, parts_of
from .pairing import CALL_OF_OUTPUT, check_pairs, names_call_in_id
from .wire import Json, Rejection

MAX_ITEMS = 131_072
MAX_CHARACTERS = {"output": 10_485_760, "arguments": 1_048_576, "call_id": 64}

_ROLES = ("user", "assistant", "system", "developer")
_STRING_FIELDS = frozenset(
    {"type", "id", "role", "call_id", "approval_request_id", "encrypted_content"}
)
_OUTPUT_ONLY_FIELDS = frozenset({"created_by", "parsed", "parsed_arguments"})
_MEDIA_PARTS = ("input_image", "input_file", "computer_screenshot")
_MEDIA_SOURCES = ("image_url", "file_id", "file_url", "file_data")
_NOT_LED_BY_REASONING = frozenset(
    {
        *CALL_OF_OUTPUT,
        "compaction",
        "configuration_update",
        "additional_tools",
        "compaction_trigger",
    }
)
_COMPUTER_TOOLS = ("computer", "computer_use", "computer_use_preview")


def check_window(
    items: Iterable[ItemLike], store: bool = True, *, complete_items: bool = False
) -> None:
    """Raise `Rejection` if the create endpoint would refuse these items on their structure.

    Encrypted content and the context limit are not checked: they depend on the service.
    """
    window = as_dicts(items)
    ids = Ids()
    check_items(window, store, ids, complete_items)
    check_order(window, ids)


def check_items(items: list[Json], store: bool, ids: Ids, complete: bool) -> None:
    """The rules for each item that a client sends, as opposed to those it inherits."""
    if len(items) > MAX_ITEMS:
        message = f"'input' has {len(items)} items; the most allowed is {MAX_ITEMS}."
        raise Rejection(400, "array_above_max_length", message)
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise Rejection(400, "invalid_type", f"'input[{index}]' must be an object.")
        _check_fields(item, index)
        kind = kind_of(item)
        if kind == "message":
            _check_message(item, index)
        elif kind == "compaction":
            if "status" in item:
                raise _unknown_parameter(index, "status")
            if not item.get("encrypted_content"):
                raise _missing_parameter(index, "encrypted_content")
        elif kind == "reasoning":
            _check_reasoning_is_available(item, store, ids)
        elif kind == "item_reference" and not item.get("id"):
            raise _missing_parameter(index, "id")
        elif kind == "configuration_update":
            check_configuration(item, index)
        elif kind == "compaction_trigger" and index < len(items) - 1:
            message = f"The compaction_trigger at 'input[{index}]' must be the final input item."
            raise Rejection(400, "invalid_value", message)
        check_required(item, index, complete)
        for part in parts_of(item):
            _check_part(part, index)


def check_order(window: list[Json], ids: Ids) -> None:
    """The rules that relate the items of a whole window to each other."""
    _check_unique_ids(window)
    check_pairs(window)
    _check_reasoning_has_followers(window)
    _check_followers_have_reasoning(window, ids)


def check_compactable(window: list[Json], tools: list[Json]) -> None:
    kinds = {item.get("type") for item in window}
    if "configuration_update" in kinds:
        raise Rejection(400, "invalid_value", "A configuration_update item cannot be compacted.")
    has_computer = any(tool.get("type") in _COMPUTER_TOOLS for tool in tools)
    if "computer_call_output" in kinds and not has_computer:
        message = "A computer_call_output item needs the computer tool in 'tools'."
        raise Rejection(400, "invalid_value", message)


def _check_fields(item: Json, index: int) -> None:
    for field, value in item.items():
        if field in _STRING_FIELDS and not isinstance(value, str | None):
            raise Rejection(400, "invalid_type", f"'input[{index}].{field}' must be a string.")
        if field in MAX_CHARACTERS:
            if isinstance(value, str) and len(value) > MAX_CHARACTERS[field]:
                raise _too_long(index, field)
        elif field in _OUTPUT_ONLY_FIELDS or field.startswith("_agents_"):
            raise _unknown_parameter(index, field)


def _check_message(item: Json, index: int) -> None:
    role, content = item.get("role"), item.get("content")
    if role not in _ROLES:
        raise Rejection(400, "invalid_value", f"'input[{index}].role' cannot be {role!r}.")
    if isinstance(content, str):
        return
    if not isinstance(content, list):
        raise _missing_parameter(index, "content")
    foreign_part = "input_text" if role == "assistant" else "output_text"
    for part in content:
        if not isinstance(part, dict):
            raise Rejection(400, "invalid_type", f"'input[{index}].content' must hold objects.")
        if part.get("type") == foreign_part:
            message = f"'input[{index}]' has the role '{role}' and cannot hold {foreign_part}."
            raise Rejection(400, "invalid_value", message)


def _check_part(part: Json, index: int) -> None:
    for field in part:
        if field in _OUTPUT_ONLY_FIELDS or field.startswith("_agents_"):
            raise _unknown_parameter(index, field)
    if isinstance(text := part.get("text"), str) and len(text) > MAX_CHARACTERS["output"]:
        raise _too_long(index, "output")
    if part.get("type") in _MEDIA_PARTS:
        sources = [part[source] for source in _MEDIA_SOURCES if source in part]
        if not sources or None in sources:
            message = f"The {part['type']} in 'input[{index}]' has a null or missing source."
            raise Rejection(400, "invalid_value", message)


def _check_reasoning_is_available(item: Json, store: bool, ids: Ids) -> None:
    item_id = item.get("id")
    if item_id and not item.get("encrypted_content") and (not store or ids.is_unstored(item_id)):
        message = f"Item with id '{item_id}' not found. Nothing is kept when 'store' is false."
        raise Rejection(404, "item_not_found", message)


def _check_unique_ids(window: list[Json]) -> None:
    seen = set()
    for item in window:
        if (item_id := item.get("id")) and not names_call_in_id(item):
            if item_id in seen:
                raise Rejection(400, "duplicate_item", f"Duplicate item found with id {item_id}.")
            seen.add(item_id)


def _check_reasoning_has_followers(window: list[Json]) -> None:
    for index, item in enumerate(window, start=1):
        if item.get("type") == "reasoning" and (
            index == len(window) or not _may_follow_reasoning(window[index])
        ):
            message = (
                f"Item '{item.get('id')}' of type 'reasoning' was provided without its required "
                "following item."
            )
            raise Rejection(400, "missing_following_item", message)


def _may_follow_reasoning(item: Json) -> bool:
    kind = kind_of(item)
    return item["role"] == "assistant" if kind == "message" else kind not in _NOT_LED_BY_REASONING


def _check_followers_have_reasoning(window: list[Json], ids: Ids) -> None:
    present: set[str | None] = set()
    unnamed_reasoning = False
    for item in window:
        item_id = item.get("id")
        if item.get("type") == "reasoning":
            present.add(item_id)
            unnamed_reasoning = not item_id
        elif item.get("role") == "user":
            unnamed_reasoning = False
        elif item_id and (leader := ids.leader_of(item_id)) and leader not in present:
            if not unnamed_reasoning:
                message = (
                    f"Item '{item_id}' of type '{kind_of(item)}' was provided without its "
                    f"required 'reasoning' item: '{leader}'."
                )
                raise Rejection(400, "missing_reasoning_item", message)
            # A reasoning item sent without its id stands in for one leader only.
            present.add(leader)
            unnamed_reasoning = False


def _unknown_parameter(index: int, field: str) -> Rejection:
    return Rejection(400, "unknown_parameter", f"Unknown parameter '{field}' in 'input[{index}]'.")


def _missing_parameter(index: int, field: str) -> Rejection:
    return Rejection(400, "missing_required_parameter", f"'input[{index}].{field}' is required.")


def _too_long(index: int, field: str) -> Rejection:
    message = f"'input[{index}]' has a string of more than {MAX_CHARACTERS[field]} characters."
    return Rejection(400, "string_above_max_length", message)

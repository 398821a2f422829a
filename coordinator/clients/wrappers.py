"""Tell whether a user's code, or a tracing library, stands between us and the wire.

Our shortcuts hand a client its request in a form that only the client's own code understands. They
are taken only when every method on the way is known to be that. Tracing can be turned on at any
time, so the question is asked again for each request.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from inspect import unwrap
from operator import is_
from types import FunctionType, MethodType
from typing import Any

# Not `openai.lib` or `anthropic.lib`, whose clients for Azure, Bedrock and Vertex read the body.
_CLIENT_MODULES = ("openai._", "openai.resources.", "anthropic._", "anthropic.resources.")
_STANDARD_BASES = ("builtins", "abc", "typing")
_HARMLESS = frozenset({"__init__", "__dict__", "__weakref__"})
_FUNCTION_OF = {
    MethodType: "__func__",
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    cached_property: "func",
}

_passed: dict[tuple[type, tuple[str, ...]], tuple[object, ...]] = {}
"""The members that each class had when it was last found unchanged."""


def is_direct(client: Any, resource: Any) -> bool:
    """Whether a call to `resource`, such as `client.responses`, runs only the client's own code."""
    return (
        is_unchanged(client, _CLIENT_MODULES)
        and is_unchanged(resource, _CLIENT_MODULES)
        and not getattr(client, "middleware", None)
        and not _traces_itself(client)
        and _holds_only_own_methods(resource)
        # The Agents SDK streams through this one, which the resource keeps once it is made.
        and _holds_only_own_methods(vars(resource).get("with_streaming_response"))
    )


def is_own_stream(client: Any, stream: object) -> bool:
    """Whether a direct client's stream would do no more than split events and build their types."""
    return is_unchanged(stream, _CLIENT_MODULES) and not client._strict_response_validation


def _traces_itself(client: Any) -> bool:
    """Anthropic's client reports each request's body and events, once OpenTelemetry is set up."""
    settings = getattr(client, "open_telemetry", None)
    if not (settings and settings["traces"]["enabled"]):
        return False
    if settings.get("tracer_provider") or os.environ.get("OTEL_PYTHON_TRACER_PROVIDER"):
        return True
    trace = sys.modules["opentelemetry.trace"]
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def is_replaced(method: Any) -> bool:
    """Whether it is a mock. A tracer's wrapper says that it leads to the client's own method."""
    inner = None if method is None else unwrap(method)
    return inner is None or not _is_written_in(inner, ("openai.", "anthropic."))


@contextmanager
def untraced() -> Iterator[None]:
    """OpenTelemetry's instrumentations would report any request of a client as a model call."""
    context: Any = sys.modules.get("opentelemetry.context")
    key = getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", None)
    token = context.attach(context.set_value(key, True)) if key else None
    try:
        yield
    finally:
        if token is not None:
            context.detach(token)


def is_unchanged(instance: object, modules: tuple[str, ...]) -> bool:
    """Whether all of its methods were written in `modules`, and none has been wrapped."""
    classes = [kind for kind in type(instance).__mro__ if kind.__module__ not in _STANDARD_BASES]
    return (
        any(_is_class_of(kind, modules) for kind in classes)
        and not has_patched_methods(instance)
        and all(_is_unchanged_class(kind, modules) for kind in classes)
    )


def _is_unchanged_class(kind: type, modules: tuple[str, ...]) -> bool:
    members, passed = tuple(vars(kind).values()), _passed.get((kind, modules), ())
    if len(members) == len(passed) and all(map(is_, members, passed)):
        return True
    code = (m for name, m in vars(kind).items() if name not in _HARMLESS and _is_code(m))
    if not all(_is_written_in(member, modules) for member in code):
        return False
    if _is_class_of(kind, modules):  # a user may make any number of subclasses
        _passed[kind, modules] = members
    return True


def _is_class_of(kind: type, modules: tuple[str, ...]) -> bool:
    """A client's public classes name only its package."""
    return f"{kind.__module__}._".startswith(modules)


def has_patched_methods(instance: object) -> bool:
    """Whether it has been given methods of its own, in place of its class's."""
    kind = type(instance)
    return any(
        callable(value) and callable(getattr(kind, name, None))
        for name, value in getattr(instance, "__dict__", {}).items()
    )


def _holds_only_own_methods(instance: object) -> bool:
    held = getattr(instance, "__dict__", {}).values()
    return all(_is_written_in(value, _CLIENT_MODULES) for value in held if callable(value))


def _is_code(member: object) -> bool:
    return not isinstance(member, type) and (callable(member) or hasattr(type(member), "__get__"))


def _is_written_in(method: Any, modules: tuple[str, ...]) -> bool:
    """A wrapper may copy a function's name and module, or pose as its type, but not its globals."""
    while method is not None:
        if attribute := _FUNCTION_OF.get(type(method)):
            method = getattr(method, attribute)
        if type(method) is not FunctionType:
            return False
        if not method.__globals__.get("__name__", "").startswith(modules):
            return False
        method = vars(method).get("__wrapped__")
    return True

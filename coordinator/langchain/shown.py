"""Notice that a model has streamed output, which LangChain passes on through callbacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook


class OutputWatch(BaseCallbackHandler):
    run_inline = True
    saw_output = False

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        if token or getattr(getattr(chunk, "message", None), "tool_call_chunks", None):
            self.saw_output = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        """It joins the callbacks of each model that is called inside this."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[BaseCallbackHandler | None] = ContextVar("output_watch", default=None)
register_configure_hook(_current, inheritable=True)

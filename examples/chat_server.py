"""A streaming chat backend. Any worker can serve any user, with no sticky routing and no lock.

    uvicorn --app-dir examples chat_server:app --workers 2
    curl -N localhost:8000/chats/ada --json '{"text": "Hello", "key": "k1"}'
    curl localhost:8000/chats/ada
    curl -N localhost:8000/chats/ada --json '{"text": "Good day", "key": "k2", "replaces": 1}'

To stop a reply, hang up: what was sent of it is kept. To edit a message, send the new text with
the id that it replaces, and to regenerate its reply, send the same text so. A client makes a new
`key` for each thing that its user does, so a request that arrives twice is paid for once.

It has no login. In a real server, take the session id from the authenticated user.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Path, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent
from model import connect
from openai import APIError
from pydantic import BaseModel, Field

from coordinator import (
    Coordinator,
    CoordinatorError,
    InvalidInput,
    OpenAICompactor,
    Policy,
    Session,
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    client, model = connect()
    host = Coordinator(
        os.environ.get("COORDINATOR_DB", "chats.db"),  # or a postgresql:// URL
        compactor=OpenAICompactor(client, model=model),
        policy=Policy(trigger_items=4),  # low, so that a short chat shows a compaction
    )
    async with client, host:
        yield {"host": host, "client": client, "model": model}


app = FastAPI(lifespan=lifespan)


async def session_of(
    request: Request, user: Annotated[str, Path(pattern=r"^\w{1,64}$")]
) -> Session:
    host: Coordinator = request.state.host
    return host.session(user)


Chat = Annotated[Session, Depends(session_of)]


class Message(BaseModel):
    text: str = Field(min_length=1)
    key: str = Field(min_length=1)
    replaces: int | None = None


@app.post("/chats/{user}", response_class=EventSourceResponse)
async def say(chat: Chat, message: Message, request: Request) -> AsyncIterator[ServerSentEvent]:
    client, model = request.state.client, request.state.model
    if message.replaces is not None:
        with suppress(InvalidInput):  # a twin of this request has removed it already
            await chat.truncate(message.replaces)
    ending = "saved"
    try:
        async with chat.stream(client, message.text, model=model, key=message.key) as stream:
            async for delta in stream.text_stream:
                yield ServerSentEvent(event="delta", data=delta)
    except (APIError, CoordinatorError) as error:  # such as an edit during the reply
        ending = type(error).__name__
    yield ServerSentEvent(event="end", data=ending)


@app.get("/chats/{user}")
async def transcript(chat: Chat, before: int | None = None) -> list[dict[str, Any]]:
    """A page of originals, for the UI. Compaction shrinks only what the model is sent."""
    page = await chat.originals(before=before, limit=100)
    return [{"id": original.id, "item": original.item} for original in page]


@app.delete("/chats/{user}", status_code=204)
async def forget(chat: Chat) -> None:
    await chat.delete()

"""A streaming chat server. Any worker can serve any user, with no sticky routing.

    uvicorn --app-dir examples chat_server:app --workers 2
    curl -N localhost:8000/chats/ada --json '{"text": "Hello"}'
    curl localhost:8000/chats/ada

It has no login. In a real server, take the session id from the authenticated user.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Path, Query, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent
from model import connect

from coordinator import Coordinator, OpenAICompactor, Policy, Session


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


@app.post("/chats/{user}", response_class=EventSourceResponse)
async def say(
    chat: Chat, text: Annotated[str, Body(embed=True, min_length=1)], request: Request
) -> AsyncIterator[ServerSentEvent]:
    """If the user leaves before the reply is complete, nothing of the turn is stored."""
    client, model = request.state.client, request.state.model
    ending = "failed"
    async with chat.turn(text) as turn:
        sent = turn.input
        async with await client.responses.create(model=model, input=sent, stream=True) as stream:
            async for event in stream:
                if event.type == "response.output_text.delta":
                    yield ServerSentEvent(event="delta", data=event.delta)
                elif event.type in ("response.completed", "response.incomplete"):
                    await turn.record(event.response, sent=sent)
                    ending = "saved"
    yield ServerSentEvent(event="end", data=ending)


@app.get("/chats/{user}")
async def transcript(chat: Chat, start: Annotated[int, Query(ge=0)] = 0) -> list[dict[str, Any]]:
    """Every original, for the UI. Compaction shrinks only what the model is sent."""
    return await chat.transcript(start=start)


@app.delete("/chats/{user}", status_code=204)
async def forget(chat: Chat) -> None:
    await chat.clear_session()

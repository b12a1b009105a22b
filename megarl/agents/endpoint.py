"""An OpenAI-compatible chat server on loopback. A request's key says which episode it is a turn of."""

import asyncio
import contextlib
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, NamedTuple

from aiohttp import web
from pydantic import ValidationError

from megarl.agents.history import History
from megarl.agents.openai_format import ChatRequest, as_chunks, as_completion, same_message
from megarl.agents.records import LimitReached
from megarl.agents.turns import AskedTurn, AskedTurns
from megarl.cluster.network import LOOPBACK
from megarl.errors import InputError

if TYPE_CHECKING:
    from megarl.agents.chat import Chat

MODEL = "policy"  # a request may name any
_MAX_REQUEST_BYTES = 16 << 20
_KEEP_ALIVE_S = 15.0


class Address(NamedTuple):
    base_url: str
    api_key: str


class Endpoint:
    """It listens from the first time that an episode asks for it."""

    def __init__(self) -> None:
        self._chats: dict[str, tuple[Chat, AskedTurns]] = {}  # by key
        self._runner: web.AppRunner | None = None
        self._starting, self._url = asyncio.Lock(), ""

    @contextlib.asynccontextmanager
    async def serving(self, chat: "Chat") -> AsyncIterator[Address]:
        await self._start()
        key = f"sk-{secrets.token_hex(24)}"
        self._chats[key] = chat, AskedTurns()
        try:
            yield Address(self._url, key)
        finally:
            await self._chats.pop(key)[1].cancel()

    async def close(self) -> None:
        if self._runner is not None:
            await self._runner.cleanup()

    async def _start(self) -> None:
        async with self._starting:
            if self._runner is None:
                app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
                app.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._models)])
                self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
                await self._runner.setup()
                listener = socket.create_server((LOOPBACK, 0))
                await web.SockSite(self._runner, listener, backlog=socket.SOMAXCONN).start()
                self._url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/v1"

    async def _models(self, request: web.Request) -> web.Response:
        self._admit(request)
        model = {"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": "megarl"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        self._admit(request)
        body = await request.read()
        chat, turns = self._admit(request)  # its episode may have ended meanwhile
        try:
            asked = ChatRequest.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            raise _error(web.HTTPBadRequest, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        turn = turns.find_or_begin(request, body, lambda: _answer(chat, asked))
        response = web.StreamResponse()
        response.content_type = "text/event-stream" if asked.stream else "application/json"
        with contextlib.suppress(ConnectionError):  # the turn goes on, and waits for the client's retry
            await _reply(request, response, asked, turn)
        return response

    def _admit(self, request: web.Request) -> "tuple[Chat, AskedTurns]":
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in self._chats:
            raise _error(web.HTTPUnauthorized, "this is not the key of an episode under way", "invalid_api_key")
        return self._chats[key]


async def _reply(request: web.Request, response: web.StreamResponse, asked: ChatRequest, turn: AskedTurn) -> None:
    """A client gives up on a silent server, so during a long turn it is sent padding that its parser skips."""
    connection = request.transport
    while not (await asyncio.wait([turn.completion], timeout=_KEEP_ALIVE_S))[0]:
        await response.prepare(request)
        await response.write(b": waiting\n" if asked.stream else b" ")
    if connection is None or connection.is_closing():
        return
    try:
        completion = turn.completion.result()
    except web.HTTPError as error:
        if not response.prepared:
            turn.delivered = True
            raise type(error)(text=error.text, content_type=error.content_type) from None  # each is sent only once
        if not asked.stream:  # the status has gone out. A broken connection brings a retry, which gets the right one
            connection.close()
            return
        text = f"data: {error.text}\n\n"
    else:
        text = json.dumps(completion)
        if asked.stream:
            text = "".join(f"data: {event}\n\n" for event in [*map(json.dumps, as_chunks(completion, asked)), "[DONE]"])
    await response.prepare(request)
    await response.write_eof(text.encode())
    turn.delivered = True


async def _answer(chat: "Chat", asked: ChatRequest) -> dict[str, Any]:
    """A request that repeats a history and adds to it goes on from its very tokens. Any other opens a new one."""
    messages, tools = asked.template_messages(), asked.tools or []

    def is_continued(history: History) -> bool:
        known = history.messages[: history.seen]
        extends = 0 < len(known) < len(messages) and all(map(same_message, known, messages))
        return extends and not history.busy and list(history.tools) == tools

    continued = max(filter(is_continued, chat.histories), key=lambda own: own.seen, default=None)
    history = continued or chat.open([], tools, errors_as_text=True)
    history.messages[history.seen :] = messages[history.seen :]
    try:
        exchange = await chat.speak(history, asked.max_completion_tokens or asked.max_tokens, asked.stop_texts)
    except LimitReached as limit:
        code = "context_length_exceeded" if limit.finish == "length" else "max_turns_exceeded"
        raise _error(web.HTTPBadRequest, str(limit), code) from None
    except Exception as error:
        raise _error(web.HTTPBadRequest if isinstance(error, InputError) else web.HTTPGone, str(error)) from None
    sampled = len(exchange.completion.tokens)
    return as_completion(exchange.message, asked.model or MODEL, len(history.tokens()) - sampled, sampled)


def _error(kind: type[web.HTTPError], message: str, code: str | None = None) -> web.HTTPError:
    error = {"message": message, "type": "invalid_request_error", "code": code, "param": None}
    return kind(text=json.dumps({"error": error}), content_type="application/json")

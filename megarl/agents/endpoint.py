"""An OpenAI-compatible chat server on loopback, through which an external agent samples from the policy.

A request's API key identifies the episode that the request is a turn of.
"""

import asyncio
import contextlib
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from megarl.agents.chat import Chat
from megarl.agents.history import History
from megarl.agents.openai_format import ChatRequest, as_chunks, as_completion, same_message
from megarl.agents.records import Address, LimitReached
from megarl.agents.turns import RequestedTurn, RequestedTurns
from megarl.cluster.network import LOOPBACK
from megarl.errors import InputError

MODEL = "policy"  # the model name that the server reports; a request may name any model
_MAX_REQUEST_BYTES = 16 << 20
_KEEP_ALIVE_S = 15.0


class Endpoint:
    """The chat server that all episodes of one process share. It starts listening when an episode first needs it."""

    def __init__(self) -> None:
        self._chats: dict[str, tuple[Chat, RequestedTurns]] = {}  # by API key
        self._runner: web.AppRunner | None = None
        self._starting, self._url = asyncio.Lock(), ""

    @contextlib.asynccontextmanager
    async def serving(self, chat: Chat) -> AsyncIterator[Address]:
        """Issue an API key for `chat` that is valid inside the block. Turns still running at its end are cancelled."""
        await self._start()
        key = f"sk-{secrets.token_hex(24)}"
        self._chats[key] = chat, RequestedTurns()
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
        self._authenticate(request)
        model = {"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": "megarl"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        self._authenticate(request)
        body = await request.read()
        chat, turns = self._authenticate(
            request
        )  # checked again, since the episode may have ended while the body was read
        try:
            chat_request = ChatRequest.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            raise _error(web.HTTPBadRequest, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        turn = turns.find_or_begin(request, body, lambda: _sample_turn(chat, chat_request))
        response = web.StreamResponse()
        response.content_type = "text/event-stream" if chat_request.stream else "application/json"
        with contextlib.suppress(ConnectionError):  # if the client hangs up, the turn continues and waits for its retry
            await _send_response(request, response, chat_request, turn)
        return response

    def _authenticate(self, request: web.Request) -> tuple[Chat, RequestedTurns]:
        """Return the episode that the request's API key belongs to, or raise HTTP 401."""
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in self._chats:
            raise _error(web.HTTPUnauthorized, "this is not the key of an episode under way", "invalid_api_key")
        return self._chats[key]


async def _send_response(
    request: web.Request, response: web.StreamResponse, chat_request: ChatRequest, turn: RequestedTurn
) -> None:
    """Wait for a turn to finish, and write its completion or its error to the client.

    A client gives up on a silent server, so during a long turn it is sent padding that its parser skips.
    """
    connection = request.transport
    while not (await asyncio.wait([turn.completion], timeout=_KEEP_ALIVE_S))[0]:
        await response.prepare(request)
        await response.write(b": waiting\n" if chat_request.stream else b" ")
    if connection is None or connection.is_closing():
        return
    try:
        completion = turn.completion.result()
    except web.HTTPError as error:
        if not response.prepared:
            turn.delivered = True
            # A copy, since aiohttp can send an error object only once.
            raise type(error)(text=error.text, content_type=error.content_type) from None
        # Status 200 has already gone out. Closing the connection makes the client retry and get the real status.
        if not chat_request.stream:
            connection.close()
            return
        text = f"data: {error.text}\n\n"
    else:
        text = json.dumps(completion)
        if chat_request.stream:
            text = "".join(
                f"data: {event}\n\n" for event in [*map(json.dumps, as_chunks(completion, chat_request)), "[DONE]"]
            )
    await response.prepare(request)
    await response.write_eof(text.encode())
    turn.delivered = True


async def _sample_turn(chat: Chat, chat_request: ChatRequest) -> dict[str, Any]:
    """Sample the turn that a request asks for, and return it as an OpenAI chat completion.

    If the request's messages extend one of the episode's histories, sampling continues from that history's exact
    tokens. Any other request opens a new history.
    """
    messages, tools = chat_request.template_messages(), chat_request.tools or []

    def is_continued(history: History) -> bool:
        known = history.messages[: history.tokenized_count]
        extends = 0 < len(known) < len(messages) and all(map(same_message, known, messages))
        return extends and not history.busy and list(history.tools) == tools

    continued = max(filter(is_continued, chat.histories), key=lambda history: history.tokenized_count, default=None)
    history = continued or chat.open_history([], tools, errors_as_text=True)
    history.messages[history.tokenized_count :] = messages[history.tokenized_count :]
    try:
        turn = await chat.generate_in(
            history, chat_request.max_completion_tokens or chat_request.max_tokens, chat_request.stop_texts
        )
    except LimitReached as limit:
        code = "context_length_exceeded" if limit.finish == "length" else "max_turns_exceeded"
        raise _error(web.HTTPBadRequest, str(limit), code) from None
    except Exception as error:
        raise _error(web.HTTPBadRequest if isinstance(error, InputError) else web.HTTPGone, str(error)) from None
    sampled = len(turn.completion.tokens)
    return as_completion(turn.message, chat_request.model or MODEL, len(history.tokens()) - sampled, sampled)


def _error(kind: type[web.HTTPError], message: str, code: str | None = None) -> web.HTTPError:
    error = {"message": message, "type": "invalid_request_error", "code": code, "param": None}
    return kind(text=json.dumps({"error": error}), content_type="application/json")

"""The endpoint's HTTP server. A request's API key identifies the episode that the request is a turn of."""

import asyncio
import contextlib
import ipaddress
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from megarl.agents.chat import Chat
from megarl.agents.endpoint.anthropic_messages import AnthropicMessages
from megarl.agents.endpoint.chat_completions import ChatCompletions
from megarl.agents.endpoint.dialect import MODEL, Conversations, Dialect, Refusal
from megarl.agents.endpoint.responses import Responses
from megarl.agents.endpoint.retries import RequestedTurn, RequestedTurns
from megarl.agents.endpoint.sampling import count_tokens, sample_turn
from megarl.agents.live_turn import LiveTurn
from megarl.agents.records import Address, Message
from megarl.cluster.network import LOOPBACK, family_of, join_address
from megarl.data.images.reader import ImageReader
from megarl.errors import InputError

_DIALECTS: tuple[type[Dialect], ...] = (ChatCompletions, Responses, AnthropicMessages)
_MAX_REQUEST_BYTES, _MAX_BYTES_WITH_IMAGES = 16 << 20, 128 << 20
_KEEP_ALIVE_S = 15.0
_SAMPLED_AGAIN = Refusal("an engine was lost, and the turn came out otherwise on the next; repeat the request", 503)

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@dataclass
class _Served:
    """An episode whose key is valid."""

    chat: Chat
    turns: RequestedTurns = field(default_factory=RequestedTurns)
    conversations: Conversations = field(default_factory=dict)


class Endpoint:
    """The server that all episodes of one process share. It starts listening when an episode first needs it."""

    def __init__(self, address: str = LOOPBACK, host: str | None = None, images: ImageReader | None = None) -> None:
        """It listens on `address`, and `host` is the name under which clients reach it."""
        self._address, self._images = address, images
        self._host = host or (socket.gethostname() if ipaddress.ip_address(address).is_unspecified else address)
        self._episodes: dict[str, _Served] = {}  # by API key
        self._runner: web.AppRunner | None = None
        self._starting, self._url = asyncio.Lock(), ""

    def check(self) -> None:
        """Raise InputError if this machine does not have the address."""
        try:
            with socket.socket(family_of(self._address)) as trial:
                trial.bind((self._address, 0))
        except OSError as error:
            raise InputError(
                f"{socket.gethostname()} cannot listen on agent.endpoint_address={self._address}: {error.strerror}; "
                "give an address that every node has, or 0.0.0.0"
            ) from None

    @contextlib.asynccontextmanager
    async def serving(self, chat: Chat) -> AsyncIterator[Address]:
        """Issue an API key for `chat` that is valid inside the block. Turns still running at its end are cancelled."""
        await self._start()
        key = f"sk-{secrets.token_hex(24)}"
        self._episodes[key] = _Served(chat)
        try:
            yield Address(self._url, key)
        finally:
            await self._episodes.pop(key).turns.cancel()

    async def close(self) -> None:
        if self._runner is not None:
            await self._runner.cleanup()

    async def _start(self) -> None:
        async with self._starting:
            if self._runner is None:
                app = web.Application(client_max_size=_MAX_BYTES_WITH_IMAGES if self._images else _MAX_REQUEST_BYTES)
                for dialect in _DIALECTS:
                    app.router.add_post(dialect.route, _refusing_as(dialect, partial(self._complete, dialect)))
                app.router.add_post("/v1/messages/count_tokens", _refusing_as(AnthropicMessages, self._count_tokens))
                app.router.add_get("/v1/models", _refusing_as(ChatCompletions, self._models))
                self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
                await self._runner.setup()
                listener = socket.create_server((self._address, 0), family=family_of(self._address))
                await web.SockSite(self._runner, listener, backlog=socket.SOMAXCONN).start()
                self._url = f"http://{join_address(self._host, listener.getsockname()[1])}/v1"

    async def _models(self, request: web.Request) -> web.Response:
        self._authenticate(request)
        model = {"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": "megarl"}
        return web.json_response({"object": "list", "data": [model]})

    async def _count_tokens(self, request: web.Request) -> web.Response:
        episode, _, dialect = await self._read(request, AnthropicMessages)
        return web.json_response({"input_tokens": count_tokens(episode.chat, dialect.request)})

    async def _complete(self, kind: type[Dialect], request: web.Request) -> web.StreamResponse:
        episode, body, dialect = await self._read(request, kind)
        streams = dialect.request.stream
        turn = episode.turns.find_or_begin(
            request, body, lambda live: sample_turn(episode.chat, dialect.request, live if streams else None)
        )
        turn.reply_id = dialect.head["id"] = turn.reply_id or dialect.head["id"]
        response = web.StreamResponse()
        response.content_type = "text/event-stream" if streams else "application/json"
        with contextlib.suppress(ConnectionError):  # if the client hangs up, the turn continues and waits for its retry
            await _send_reply(request, response, dialect, turn)
        return response

    async def _read(self, request: web.Request, kind: type[Dialect]) -> tuple[_Served, bytes, Dialect]:
        self._authenticate(request)
        body = await request.read()
        episode = self._authenticate(request)  # again, since the episode may have ended while the body was read
        try:
            read = partial(kind, body, episode.conversations, self._images)
            dialect = await asyncio.to_thread(read) if self._images else read()  # an image may have to be fetched
            return self._authenticate(request), body, dialect
        except ValidationError as error:
            first = error.errors()[0]
            raise Refusal(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None

    def _authenticate(self, request: web.Request) -> _Served:
        """Return the episode that the request's API key belongs to. Anthropic's clients send it in either header."""
        keys = request.headers.get("Authorization", "").removeprefix("Bearer "), request.headers.get("X-Api-Key", "")
        for key in keys:
            if key in self._episodes:
                return self._episodes[key]
        raise Refusal("this is not the key of an episode under way", 401, "invalid_api_key")


def _refusing_as(dialect: type[Dialect], handler: _Handler) -> _Handler:
    """Wrap a route's handler, so that a `Refusal` becomes an error in the form of that route's API."""

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except Refusal as refusal:
            return web.json_response(dialect.error(refusal), status=refusal.status)

    return handle


class _Stream:
    """Turns the growth of a turn's text into one connection's events."""

    def __init__(self, dialect: Dialect, live: LiveTurn) -> None:
        self._dialect, self._live = dialect, live
        self.sent: Message | None = None

    def events_up_to(self, message: Message) -> Iterator[str]:
        if self.sent is None:
            yield from self._dialect.begin(self._live.prompt_tokens)
        sent, self.sent = self.sent or Message(""), message
        if more := message.reasoning[len(sent.reasoning) :]:
            yield from self._dialect.reasoning(more)
        if more := message.content[len(sent.content) :]:
            yield from self._dialect.content(more)


async def _send_reply(
    request: web.Request, response: web.StreamResponse, dialect: Dialect, turn: RequestedTurn
) -> None:
    """Write a turn to the client: as it is sampled if the client streams, and otherwise when it has ended.

    A client gives up on a silent server, so during a long wait it is sent padding that its parser skips.
    """
    connection, streams, stream = request.transport, dialect.request.stream, _Stream(dialect, turn.live)
    while not turn.reply.done():
        news: list[asyncio.Future[Any]] = [turn.reply, turn.live.change]
        if turn.live.shown != (stream.sent or Message("")):
            text = "".join(stream.events_up_to(turn.live.shown))
        elif (await asyncio.wait(news, timeout=_KEEP_ALIVE_S, return_when=asyncio.FIRST_COMPLETED))[0]:
            continue
        else:
            text = ": waiting\n" if streams else " "
        await response.prepare(request)
        await response.write(text.encode())
    if connection is None or connection.is_closing():
        return
    if turn.live.is_void and stream.sent is not None:  # not delivered, so the client's retry gets this turn
        await response.write_eof("".join(dialect.failure(_SAMPLED_AGAIN)).encode())
        turn.connection = None
        return
    try:
        reply = turn.reply.result()
    except Refusal as refusal:
        if not response.prepared:
            turn.delivered = True
            raise
        # Status 200 has already gone out. Closing the connection makes the client retry and get the real status.
        if not streams:
            connection.close()
            return
        text = "".join(dialect.failure(refusal))
    else:
        events = [*stream.events_up_to(reply.message), *dialect.end(reply)] if streams else []
        text = "".join(events) if streams else json.dumps(dialect.whole(reply))
    await response.prepare(request)
    await response.write_eof(text.encode())
    turn.delivered = True

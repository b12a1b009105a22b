"""Calling an MCP server's tools through the official SDK. All episodes of a process share one connection."""

import asyncio
import contextlib
from typing import Any

from mcp import Client, ConnectionClosedError, StdioServerParameters

from megarl.agents.records import Reply
from megarl.agents.tools.programs import path_with_current_python
from megarl.config.agent import ToolConfig
from megarl.errors import InputError

_CONNECT_TIMEOUT_S = 120
_ANSWER_TIMEOUT_S = 3


class McpServer:
    """A connection to one MCP server.

    The server is started or connected to on first use, and again after it has died or stopped answering.
    """

    def __init__(self, config: ToolConfig) -> None:
        self._config, self._where = config, config.mcp if isinstance(config.mcp, str) else " ".join(config.mcp or [])
        self._connection: asyncio.Future[Client] | None = None
        self._holder: asyncio.Task[None]
        self._check: asyncio.Task[None] | None = None

    async def describe(self) -> list[dict[str, Any]]:
        """Return the schemas of the server's tools, or of those that the recipe's `only` lists. Raises InputError."""
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                client = await self._client()
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
        except Exception as error:
            raise InputError(f"agent.tools: the MCP server `{self._where}` did not answer: {_cause(error)!r}") from None
        names = [tool.name for tool in tools]
        if missing := set(self._config.only or []) - set(names):
            raise InputError(f"agent.tools: `{self._where}` has no tool {min(missing)}; it has {', '.join(names)}")
        wanted = [tool for tool in tools if tool.name in (self._config.only or names)]
        return [
            {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            for tool in wanted
        ]

    async def call(self, name: str, arguments: dict[str, Any], with_images: bool) -> Reply:
        if self._check is not None:
            await asyncio.wait([self._check])
        connecting = self._client()
        holder = self._holder
        try:
            result = await (await connecting).call_tool(name, arguments)
        except ConnectionClosedError:
            self._drop(holder)
            raise
        except asyncio.CancelledError:  # the call has timed out, so check whether the server still answers
            if self._check is None or self._check.done():
                self._check = asyncio.create_task(self._drop_if_stuck(holder))
            raise
        images = [{"data": block.data} for block in result.content if block.type == "image" and with_images]
        others = (block for block in result.content if block.type != "image" or not with_images)
        text = "\n".join(block.text if block.type == "text" else f"[{block.type}]" for block in others)
        if not result.content:
            text = str(result.structured_content or "")
        return Reply(text, error=bool(result.is_error), images=images)

    async def _drop_if_stuck(self, holder: asyncio.Task[None]) -> None:
        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                await (await self._client()).list_tools(cache_mode="bypass")
        except Exception:
            self._drop(holder)

    def _drop(self, holder: asyncio.Task[None]) -> None:
        """Close the connection that the task `holder` keeps open. If the SDK started the server, it also ends it."""
        if holder is self._holder and self._connection is not None and self._connection.done():
            holder.cancel()
            self._connection = None

    def _client(self) -> asyncio.Future[Client]:
        if self._connection is None or self._holder.done():
            self._connection = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._connection))
        return asyncio.shield(self._connection)

    async def _hold(self, connection: asyncio.Future[Client]) -> None:
        """Open the connection, and keep it open until cancelled.

        The SDK's client must be entered and left by one task.
        """
        server = self._config.mcp
        if isinstance(server, list):
            environment = {"PATH": path_with_current_python()} | {
                key: str(value) for key, value in self._config.config.items()
            }
            target: Any = StdioServerParameters(command=server[0], args=server[1:], env=environment)
        else:
            target = server
        try:
            async with Client(target) as client:
                connection.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            with contextlib.suppress(asyncio.InvalidStateError):
                connection.set_exception(error)


def _cause(error: BaseException) -> BaseException:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error

"""The built-in loops. A loop is an async function that takes a `Chat`, and the episode ends when it returns."""

import inspect
import json
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from megarl.agents.chat import Chat
from megarl.agents.endpoint import MODEL
from megarl.config.agent import PROGRAM, TOOL_LOOP, AgentConfig
from megarl.config.plugins import load_function
from megarl.errors import InputError

Loop = Callable[[Chat], Awaitable[object]]


async def tool_loop(chat: Chat) -> None:
    while not chat.done:
        message = await chat.generate()
        await (chat.run_tools(message) if message.calls else chat.interact())


async def program_loop(command: Sequence[str], chat: Chat) -> None:
    messages = chat.prompt.messages
    question = next((own["content"] for own in reversed(messages) if own["role"] == "user"), "")
    row = {"messages": messages, "data_source": chat.prompt.data_source, "extra_info": chat.prompt.extra_info}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:  # a variable could not hold a long row
        json.dump(row, file, default=str)
        file.flush()
        async with chat.endpoint() as (url, key):
            variables = {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": key, "OPENAI_MODEL": MODEL}
            await chat.tools.run_program(command, question, variables | {"MEGARL_ROW_FILE": file.name})


def load_loops(config: AgentConfig) -> dict[str, Loop]:
    """By name. Raises InputError."""
    loops: dict[str, Loop] = {TOOL_LOOP: tool_loop, PROGRAM: partial(program_loop, config.command or [])}
    for name, reference in config.own_loops.items():
        key = "agent.loop" if name == reference else f"agent.loops.{name}"
        loop = loops[name] = load_function(key, reference)
        try:
            inspect.signature(loop).bind(None)
        except TypeError as error:
            raise InputError(f"{key}={reference} must take one argument, the chat: {error}") from None
        if not inspect.iscoroutinefunction(loop):
            raise InputError(f"{key}={reference} must be an `async def`, since many episodes run at once")
    return loops

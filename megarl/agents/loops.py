"""The built-in agent loops. A loop is an async function that takes a `Chat`; the episode ends when it returns."""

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
    """Alternate the model's turns with its tool calls' outputs, or with the interaction's reply if it calls no tool."""
    while not chat.done:
        message = await chat.generate()
        if message.calls:
            await chat.run_tools(message)
        else:
            await chat.interact()


async def program_loop(command: Sequence[str], chat: Chat) -> None:
    """Run an external agent program as the episode. It samples from the policy through the chat endpoint."""
    messages = chat.prompt.messages
    question = next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")
    row = {"messages": messages, "data_source": chat.prompt.data_source, "extra_info": chat.prompt.extra_info}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:  # an environment variable could not hold a long row
        json.dump(row, file, default=str)
        file.flush()
        async with chat.endpoint() as (url, key):
            variables = {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": key, "OPENAI_MODEL": MODEL}
            await chat.tools.run_program(command, question, variables | {"MEGARL_ROW_FILE": file.name})


def load_loops(config: AgentConfig) -> dict[str, Loop]:
    """Return the built-in agent loops and the recipe's custom ones, by name. Raises InputError for an unusable one."""
    loops: dict[str, Loop] = {TOOL_LOOP: tool_loop, PROGRAM: partial(program_loop, config.command or [])}
    for name, import_path in config.custom_loops.items():
        key = "agent.loop" if name == import_path else f"agent.loops.{name}"
        loop = loops[name] = load_function(key, import_path)
        try:
            inspect.signature(loop).bind(None)
        except TypeError as error:
            raise InputError(f"{key}={import_path} must take one argument, the chat: {error}") from None
        if not inspect.iscoroutinefunction(loop):
            raise InputError(f"{key}={import_path} must be an `async def`, since many episodes run at once")
    return loops

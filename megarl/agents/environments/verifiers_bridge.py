"""The program that runs verifiers 0.4 for megarl, in an interpreter that has verifiers and need not have megarl.

`list` writes a task set's prompts to a file. `serve` runs episodes against megarl's endpoint.

By default verifiers reaches for Prime Intellect's cloud, and downloads programs. Here it does neither unless the recipe
asks: agents run as local processes, the model is megarl's endpoint, and scripts use this interpreter's packages. It
uploads results only from its `vf-eval` command, which this does not use.
"""

import asyncio
import contextlib
import hashlib
import itertools
import json
import os
import socket
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_NO_SERVICE = "disabled://give-this-client-a-base_url"  # no client can open this scheme, so none sends anything
_TASKS_OF_AN_ENDLESS_SET = 1000
_ERROR_CHARS = 4000

os.environ.update(PRIME_INFERENCE_URL=_NO_SERVICE, HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{os.environ.get('no_proxy', '')},127.0.0.1,localhost".lstrip(",")

try:
    from pydantic import BaseModel
    from verifiers.v1.clients import ModelContext
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.configs.client import BaseClientConfig, EvalClientConfig
    from verifiers.v1.runtimes.subprocess import SubprocessRuntime
    from verifiers.v1.utils.loaders import default_harness_id, load_environment, resolve_env_config
except ImportError as missing:
    sys.exit(f"this needs verifiers 0.4 ({missing}); install it with: {sys.executable} -m pip install 'verifiers>=0.4'")

SETTINGS = json.loads(os.environ.pop("MEGARL_VERIFIERS"))


class UnusableEnvironmentError(Exception):
    """The environment cannot be trained on as the recipe has it. The message says what to change."""


async def _script_for_this_interpreter(runtime: Any, script: str | bytes, *_: Any, **__: Any) -> list[str]:
    """Stand in for `prepare_uv_script`, which would download uv and then each script's packages."""
    content = script.encode() if isinstance(script, str) else script
    file = Path(runtime.scripts_dir, f"{hashlib.sha256(content).hexdigest()}.py")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
            partial.write(content)
        os.replace(partial.name, file)
    return [sys.executable, str(file)]


SubprocessRuntime.prepare_uv_script = _script_for_this_interpreter


class Environment:
    """One of verifiers' environments, with the recipe's settings and local defaults."""

    def __init__(self, taskset: dict[str, Any]) -> None:
        given = SETTINGS["env"] | {"taskset": SETTINGS["env"].get("taskset", {}) | taskset}
        roles = agent_config_fields(resolve_env_config(json.loads(json.dumps(given))))
        players = [name for name, role in roles.items() if role.client is None]
        if len(players) != 1:
            raise UnusableEnvironmentError(
                f"exactly one of its roles ({', '.join(roles)}) must be played by the model in training; give each "
                "other one a `model` and a `client` under agent.verifiers.env.ROLE"
            )
        (self.player,) = players
        for name, role in roles.items():
            local = (
                {} if role.runtime.type in ("docker", "podman", "apptainer") else {"runtime": {"type": "subprocess"}}
            )
            if role.harness is None and default_harness_id(taskset["id"]) == "bash":
                local["harness"] = {"id": "null"}  # a chat loop with the environment's tools, and no shell
            given[name] = local | given.get(name, {})
        own_limit = roles[self.player].max_turns or SETTINGS["max_turns"]
        given[self.player]["max_turns"] = min(own_limit, SETTINGS["max_turns"])  # so that it stops and scores
        self.env = load_environment(resolve_env_config(given))
        self._check()
        self._tasks: list[Any] = []
        self._unread = iter(self.env.taskset)

    def _check(self) -> None:
        for place, config in _nested("env", self.env.config):
            if isinstance(config, BaseClientConfig) and config.base_url == _NO_SERVICE:
                raise UnusableEnvironmentError(
                    f"{place} would call Prime Intellect's service; set its base_url under agent.verifiers.env"
                )
        for name, role in agent_config_fields(self.env.config).items():
            if (
                self.env._harnesses[name].EXECUTES_CODE
                and role.runtime.type == "subprocess"
                and not SETTINGS["unsandboxed"]
            ):
                raise UnusableEnvironmentError(
                    f"the harness of its {name} runs the model's code, here with your rights; set "
                    f"agent.verifiers.env.{name}.runtime.type=docker, or sandbox.allow_unsandboxed=true"
                )

    def tasks(self, stop: int | None) -> list[Any]:
        """Return a list that has the first `stop` tasks, or all. It is shorter if the set has fewer."""
        self._tasks += itertools.islice(self._unread, None if stop is None else max(stop - len(self._tasks), 0))
        return self._tasks

    async def run(self, request: dict[str, Any]) -> dict[str, Any]:
        """Run one episode, and return the player's reward and metrics, or the error that ended it."""
        variable = f"MEGARL_API_KEY_{request['number']}"  # verifiers hides such names from the processes it starts
        client = EvalClientConfig(base_url=request["url"], api_key_var=variable)
        (slot,) = self.env.slots(self.tasks(request["task"] + 1)[request["task"]])
        os.environ[variable] = request["key"]
        try:
            episode = await self.env.run_slot(slot, ModelContext(model=request["model"], client=client))
        finally:
            del os.environ[variable]
            await self._forget(client)
        traces = [trace for trace in episode.traces if trace.agent.name == self.player]
        if not (self.env.complete(episode) and traces):
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            return {"error": "; ".join(f"{error.type}: {error.message}" for error in errors)[-_ERROR_CHARS:]}
        parts = {name: reward.score for name, reward in traces[-1].rewards.items() if reward is not None}
        return {"reward": sum(trace.reward for trace in traces) / len(traces), "metrics": traces[-1].metrics | parts}

    async def _forget(self, client: Any) -> None:
        """Close an episode's connection. verifiers would keep one for each API key until the run ends."""
        interception = self.env._interception
        for server in getattr(interception, "servers", [interception]):
            if (connection := server.clients.pop(client.model_dump_json(), None)) is not None:
                await connection.close()
                vars(connection).update(client=_CLOSED)  # the server's exit stack still refers to it


class _Closed:
    async def aclose(self) -> None:
        """Do nothing: the connection is closed already."""


_CLOSED = _Closed()


def _nested(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a config and all the values inside it, each with its dotted name."""
    yield place, value
    if isinstance(value, BaseModel | dict | list):
        for name, inner in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from _nested(f"{place}.{name}", inner)


def _prompt_of(task: Any) -> str:
    """Return a task's prompt as text. megarl only shows and measures it: the harness decides what the model reads."""
    prompt = task.data.prompt or task.data.name or f"task {task.data.idx}"
    return prompt if isinstance(prompt, str) else "\n\n".join(str(message.content) for message in prompt)


def list_tasks(request: dict[str, Any]) -> None:
    environment, start, size = Environment(request["taskset"]), request["start"], request["size"]
    if size is None and not environment.env.taskset.bounded:
        size = _TASKS_OF_AN_ENDLESS_SET
    tasks = environment.tasks(None if size is None else start + size)
    if len(tasks) < start + (size or 1):
        raise UnusableEnvironmentError(f"it has only {len(tasks)} tasks; lower `start` or `size`")
    listed = [{"index": index, "prompt": _prompt_of(tasks[index])} for index in range(start, len(tasks))]
    Path(request["file"]).write_text(json.dumps(listed))


async def serve() -> None:
    """Run the episodes that arrive on standard input, which is a socket, until it closes."""
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    environments: dict[str, Environment] = {}
    running: dict[int, asyncio.Task[None]] = {}
    opening = asyncio.Lock()

    async def opened(taskset: dict[str, Any]) -> Environment:
        async with opening:
            if (key := json.dumps(taskset)) not in environments:
                environment = Environment(taskset)
                await stack.enter_async_context(environment.env.serving())
                environments[key] = environment
        return environments[key]

    async def answer(request: dict[str, Any]) -> None:
        try:
            reply = await (await opened(request["taskset"])).run(request)
        except Exception:
            reply = {"error": traceback.format_exc()[-_ERROR_CHARS:]}
        finally:
            del running[request["number"]]
        writer.write(json.dumps({"number": request["number"], **reply}).encode() + b"\n")

    async with contextlib.AsyncExitStack() as stack:
        async for line in reader:
            request = json.loads(line)
            if "cancel" not in request:
                running[request["number"]] = asyncio.create_task(answer(request))
            elif request["cancel"] in running:
                running[request["cancel"]].cancel()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        asyncio.run(serve())
    else:
        try:
            list_tasks(json.load(sys.stdin))
        except (UnusableEnvironmentError, ImportError, ValueError) as error:
            sys.exit(str(error))

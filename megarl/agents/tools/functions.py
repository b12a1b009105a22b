"""A user's function or class as a tool: its schema from its signature, and calling it without blocking others."""

import asyncio
import contextlib
import ctypes
import inspect
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model

from megarl.cluster.child import UnhealthyProcessError
from megarl.errors import InputError
from megarl.trajectory import ROW_FIELDS

_Job = tuple[Callable[[], Any], asyncio.Future[Any]]
_MAX_STUCK_THREADS = 256
_abandoned: list[threading.Thread] = []  # of calls that were given up, while they may still be running


class PythonTool:
    """A function is called as it is. A class is built for each episode, and its instance is called."""

    def __init__(self, key: str, target: Callable[..., Any], config: Mapping[str, Any]) -> None:
        self.target, self.stateful, self._key, self._config = target, inspect.isclass(target), key, config
        if self.stateful and not any("__call__" in vars(kind) for kind in target.__mro__):  # type: ignore[attr-defined]
            raise InputError(f"{key}: a class needs a `__call__` method")
        try:
            self._signature = inspect.signature(target)
            self._signature.bind_partial(**config)
        except TypeError as error:
            raise InputError(f"{key}: its `config` does not fit: {error}") from None

    def hidden_arguments(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """For the function, or for building the class."""
        return {name: row[name] for name in ROW_FIELDS if name in self._signature.parameters} | dict(self._config)

    def check_takes_messages(self) -> None:
        try:
            if self.stateful:
                inspect.signature(self.target.__call__).bind("self", [])  # type: ignore[operator]
            else:
                self._signature.bind([], **self.hidden_arguments(dict.fromkeys(ROW_FIELDS)))
        except TypeError as error:
            raise InputError(f"{self._key} must take the messages as its one argument: {error}") from None

    def describe(self, name: str) -> dict[str, Any]:
        """Call before `checked`."""
        called = self.target.__call__ if self.stateful else self.target  # type: ignore[operator]
        texts = [docstring_parser.parse(own.__doc__ or "") for own in (called, self.target)]
        meanings = {own.arg_name: own.description for text in texts for own in text.params}
        try:
            parameters = list(inspect.signature(called, eval_str=True).parameters.values())[self.stateful :]
            hidden = () if self.stateful else (*ROW_FIELDS, *self._config)
            shown = [p for p in parameters if p.name not in hidden and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            if untyped := [p.name for p in shown if p.annotation is p.empty]:
                raise InputError(f"{self._key}: the parameter `{untyped[0]}` needs a type, for the tool's schema")
            self._names = [p.name for p in shown]
            # Under aliases, since a parameter may be called `json` or `schema`.
            fields: dict[str, Any] = {f"p{i}": (p.annotation, _field(p, meanings)) for i, p in enumerate(shown)}
            settings = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            self._model: type[BaseModel] = create_model("arguments", __config__=settings, **fields)
            schema = self._model.model_json_schema()
        except (NameError, PydanticUserError) as error:
            raise InputError(f"{self._key}: its types have no JSON schema: {error}") from None
        properties = {key: {k: v for k, v in own.items() if k != "title"} for key, own in schema["properties"].items()}
        shape = {"type": "object", "properties": properties} | {
            k: schema[k] for k in ("required", "$defs") if k in schema
        }
        description = next((text.description.strip() for text in texts if text.description), "")
        return {"name": name, "description": description, "parameters": shape}

    def checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        try:
            model = self._model.model_validate(arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, own['loc']))}: {own['msg']}" for own in error.errors())
            raise ValueError("; ".join(faults)) from None
        return {name: getattr(model, f"p{i}") for i, name in enumerate(self._names)}


def _field(parameter: inspect.Parameter, meanings: Mapping[str, str | None]) -> Any:
    meaning: dict[str, Any] = {"description": meanings[parameter.name]} if meanings.get(parameter.name) else {}
    return Field(... if parameter.default is parameter.empty else parameter.default, alias=parameter.name, **meaning)


class Lane:
    """Runs plain functions in turn on one thread, which objects such as SQLite's demand, and async ones on the loop."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] | None = None

    async def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            self._thread = threading.Thread(target=_work, args=[self._jobs], daemon=True)
            self._thread.start()
        outcome = asyncio.get_running_loop().create_future()
        self._jobs.put((lambda: function(*args, **kwargs), outcome))
        try:
            result, error = await outcome
        except asyncio.CancelledError:
            # This ends a loop in Python at once, and a wait when it returns. Later calls get a new thread.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
            )
            self.close()
            _abandoned[:] = filter(threading.Thread.is_alive, [*_abandoned, self._thread])
            if len(_abandoned) > _MAX_STUCK_THREADS:
                raise UnhealthyProcessError(f"held over {_MAX_STUCK_THREADS} calls that never returned") from None
            raise
        if error is not None:
            raise error if isinstance(error, Exception) else RuntimeError(f"it raised {error!r}")
        return await result if inspect.isawaitable(result) else result

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


def _work(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    def settle(outcome: asyncio.Future[Any], value: Any) -> None:
        with contextlib.suppress(asyncio.InvalidStateError):
            outcome.set_result(value)

    while job := jobs.get():
        function, outcome = job
        try:
            value: tuple[Any, BaseException | None] = function(), None
        except BaseException as error:
            value = None, error
        outcome.get_loop().call_soon_threadsafe(settle, outcome, value)

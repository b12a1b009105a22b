"""Running a class with `reset` and `step` (`agent.env`), and making sense of what those methods return."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from megarl.agents.environments.openenv import OpenEnv
from megarl.agents.observations import marks_of, observation_text
from megarl.agents.records import Reply
from megarl.config.agent import AgentConfig
from megarl.config.plugins import built_in_or_custom, short_reference
from megarl.data.files.columns import Columns
from megarl.data.images.reader import ImageReader
from megarl.data.messages import as_messages, read_prompt
from megarl.data.reading import with_images_read
from megarl.errors import InputError
from megarl.rewards.terms import finite, finite_numbers
from megarl.trajectory import ROW_FIELDS, Messages

_BUILT_IN: dict[str, Callable[..., Any]] = {"openenv": OpenEnv}
_STEP_FORMS = "(observation, reward, done), with or without an info dict, Gymnasium's five values, or a Reply"


class EnvironmentClass:
    """The class of `agent.env`, with its signatures checked. Each episode has an instance."""

    def __init__(self, config: AgentConfig) -> None:
        """Raises InputError if the class cannot serve as an environment."""
        self._class: Any = built_in_or_custom("agent.env", str(config.env), _BUILT_IN)
        self.name, self._args = short_reference(str(config.env)).rpartition(":")[2], config.env_args
        key = f"agent.env={short_reference(str(config.env))}"
        for method in ("reset", "step"):
            if not (inspect.isclass(self._class) and callable(getattr(self._class, method, None))):
                raise InputError(f"{key} must be a class with the methods `reset` and `step`, and not an instance")
        self._row_fields = [name for name in ROW_FIELDS if name in inspect.signature(self._class).parameters]
        self._reset = list(inspect.signature(self._class.reset).parameters.values())[1:]
        try:
            inspect.signature(self._class).bind(**dict.fromkeys(self._row_fields) | self._args)
        except TypeError as error:
            raise InputError(f"{key}: agent.env_args does not fit its constructor: {error}") from None
        try:
            inspect.signature(self._class.step).bind("self", "action")
        except TypeError as error:
            raise InputError(f"{key}: `step` must take the model's text as its one argument: {error}") from None
        if self._class is OpenEnv:
            OpenEnv.check(**self._args)

    def new_instance(self, columns: Mapping[str, Any]) -> Any:
        return self._class(**{name: columns[name] for name in self._row_fields} | self._args)

    def reset_arguments(self, columns: Mapping[str, Any], seed: int) -> dict[str, Any]:
        """Return the seed and the row's columns that `reset` names. With `**kwargs` it gets all of the row's own."""
        offered = {**columns, "seed": seed}
        named = [p for p in self._reset if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if missing := [p.name for p in named if p.default is p.empty and p.name not in offered]:
            raise TypeError(
                f"it takes `{missing[0]}`, and the row has no such column. It can take {', '.join(offered)}"
            )
        names = [p.name for p in named]
        if any(p.kind is p.VAR_KEYWORD for p in self._reset):
            names += ["seed", *(name for name in columns if name not in (*ROW_FIELDS, "prompt"))]
        return {name: offered[name] for name in names if name in offered}


def seed_in(extra_info: Mapping[str, Any]) -> int | None:
    """Return a row's seed, or None if it has none. Raises InputError if it is not a whole number."""
    seed = extra_info.get("seed")
    if isinstance(seed, str) and seed.strip().isdecimal() and len(seed) < 100:  # as a CSV file has it
        return int(seed)
    if seed in (None, ""):
        return None
    if type(seed) is not int or seed < 0:
        raise InputError(f"`seed` must be a whole number of 0 or more, and is {seed!r:.100}")
    return seed


def first_observation(result: Any, reader: ImageReader | None = None) -> Messages:
    """Convert what `reset` returned to the messages that open the episode. Raises TypeError for nonsense."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):  # Gymnasium's, with `info`
        result = result[0]
    elif isinstance(result, tuple):
        raise TypeError(f"it must return an observation, or (observation, info), and returned {result!r:.200}")
    if isinstance(result, list) and result and all(isinstance(item, dict) and "role" in item for item in result):
        record = with_images_read("the first observation", {"prompt": result}, Columns(), reader)
        return as_messages(read_prompt(record["prompt"], "the first observation"))
    text = _as_text(result, reader)
    return [{"role": "user", "content": text}] if text else []


def step_reply(result: Any, reader: ImageReader | None = None) -> Reply:
    """Convert what `step` returned to a `Reply`. The numbers in its `info` become metrics. Raises TypeError."""
    if isinstance(result, Reply):
        shown = result if result.images else result.text
        result = shown, result.reward, result.done, result.metrics
    if not (isinstance(result, tuple) and 3 <= len(result) <= 5):
        raise TypeError(f"it must return {_STEP_FORMS}, and returned {result!r:.200}")
    observation, reward, *endings = result
    info = endings.pop() if len(result) > 3 else {}
    if (number := finite(reward)) is None:
        raise TypeError(f"its reward must be a finite number, and is {reward!r:.100}")
    if not all(isinstance(ending, numbers.Integral | np.bool_) and ending in (0, 1) for ending in endings):
        raise TypeError(f"whether it is done must be True or False; it returned {result!r:.200}")
    if not isinstance(info, Mapping):
        raise TypeError(f"it must return {_STEP_FORMS}, and returned {result!r:.200}")
    if observation is None and not any(endings):
        raise TypeError("its observation is None, and it is not done")
    return Reply(_as_text(observation, reader), number, any(endings), finite_numbers(info))


def _as_text(observation: Any, reader: ImageReader | None) -> str:
    """Return an observation's text, which for None is empty."""
    if isinstance(observation, Reply):
        return marks_of(observation.images, reader) + _as_text(observation.text, reader)
    if observation is None:
        return ""

    def as_data(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(f"an observation must be text, an image or JSON data, and it has a {type(value).__name__}")
        return reader.mark(_as_picture(value)) if reader and _is_frame(value) else value.tolist()

    if reader and _is_frame(observation):
        observation = _as_picture(observation)
    return observation_text(observation, reader, as_data)


def _is_frame(value: Any) -> bool:
    """Return whether a value is an array of RGB pixels, as Gymnasium renders one."""
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,)


def _as_picture(frame: Any) -> Any:
    from PIL import Image

    return Image.fromarray(frame)

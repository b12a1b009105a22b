"""The custom weight loader, which runs inside every SGLang rank and drives that rank's `Receiver`.

SGLang 1.0.1 moves each value of an update to the device, gives the loader no way to reply, and dies if it raises.
So a command travels as JSON in a tensor's name, and a failure comes back as a file.
"""

import dataclasses
import json
import traceback
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from megarl.errors import RunError
from megarl.weights.buckets import BucketHandle
from megarl.weights.plan import Slot
from megarl.weights.receiver import Link, Receiver

_receivers: WeakKeyDictionary[nn.Module, Receiver] = WeakKeyDictionary()


def encode_command(name: str, argument: Link | int | None, failure_file: Path) -> str:
    value = dataclasses.asdict(argument) if isinstance(argument, Link) else argument
    return json.dumps([name, value, str(failure_file)])


def run_command(model: nn.Module, named_tensors: list[tuple[str, Tensor]]) -> None:
    name, argument, failure_file = json.loads(named_tensors[0][0])
    try:
        match name:
            case "connect":
                _receivers[model] = Receiver(model, _decode_link(argument))
            case "begin":
                _receivers[model].begin(argument)
            case "load":
                _receivers[model].load(argument)
            case "rebuild":  # SGLang skips this step after a custom loader
                from sglang.srt.model_loader.loader import post_load_weights

                post_load_weights(model)
            case "finish":
                _receivers[model].finish()
            case _:
                raise RunError(f"unknown command {name}")
    except Exception as error:
        Path(failure_file).write_text(str(error) if isinstance(error, RunError) else traceback.format_exc())


def _decode_link(fields: dict[str, Any]) -> Link:
    rounds = [[Slot(*slot) for slot in slots] for slots in fields["rounds"]]
    return Link(BucketHandle(**fields["inbox"]), fields["shapes"], fields["filled"], rounds)

"""The custom weight loader, which runs inside every SGLang rank and drives that rank's `Receiver`.

SGLang 1.0.1 moves each value of an update to the device, gives the loader no way to reply, and dies if it raises.
So a command travels as JSON in a tensor's name, and failures come back as a file that rank 0 writes.
"""

import json
import traceback
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from megarl.errors import RunError
from megarl.weights.sync.receiver import Link, Receiver, StagingReceiver, receiver_for

_receivers: WeakKeyDictionary[nn.Module, Receiver | StagingReceiver] = WeakKeyDictionary()


def encode_command(name: str, argument: Path | int | None, failure_file: Path) -> str:
    return json.dumps([name, argument, failure_file], default=str)


def run_command(model: nn.Module, named_tensors: list[tuple[str, Tensor]]) -> None:
    name, argument, failure_file = json.loads(named_tensors[0][0])
    failure = None
    try:
        match name:
            case "connect":
                _receivers[model] = receiver_for(model, Link.collect(Path(argument)))
            case "begin":
                _receivers[model].begin(argument)
            case "load":
                _receivers[model].load(argument)
            case "finish":
                from sglang.srt.model_loader.loader import post_load_weights

                post_load_weights(model)  # which SGLang skips after a custom loader
                _receivers[model].finish()
            case _:
                raise RunError(f"unknown command {name}")
    except Exception as error:
        failure = str(error) if isinstance(error, RunError) else traceback.format_exc()
    _report(failure, Path(failure_file))


def _report(failure: str | None, file: Path) -> None:
    """Also a barrier, without which rank 0's reply could free an inbox that another rank is still reading."""
    from sglang.srt.distributed.parallel_state import get_tp_group

    group = get_tp_group()
    failures = [failure] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(failures, failure, group.cpu_group)
    if group.rank_in_group == 0 and any(failures):
        file.write_text("; ".join(f"SGLang rank {rank}: {text}" for rank, text in enumerate(failures) if text))

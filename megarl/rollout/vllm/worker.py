"""What vLLM mixes into each of its ranks, to drive that rank's receiver."""

import traceback
from pathlib import Path
from typing import Any

from megarl.errors import RunError
from megarl.weights.sync.receiver import Link, receiver_for


class WeightSync:
    rank: int  # the worker's own

    def megarl_sync(self: Any, command: str, argument: Any = None) -> str | None:
        """Returns a failure as text, since after an exception vLLM would not wait for the other ranks."""
        try:
            match command:
                case "connect":
                    self._megarl_receiver = receiver_for(self.get_model(), Link.collect(Path(argument[self.rank])))
                case "begin":
                    self._megarl_receiver.begin(argument)
                case "load":
                    self._megarl_receiver.load(argument)
                case "finish":
                    self._megarl_receiver.finish()
                    self.model_runner.on_target_weights_replaced()
                case _:
                    raise RunError(f"unknown command {command}")
        except Exception as error:
            return f"vLLM rank {self.rank}: {error if isinstance(error, RunError) else traceback.format_exc()}"
        return None

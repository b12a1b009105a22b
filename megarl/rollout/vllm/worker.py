"""What vLLM mixes into each of its ranks, to drive that rank's receiver."""

from typing import Any

from megarl.rollout.served import Argument, Command, obey


class WeightSync:
    def megarl_sync(self: Any, name: Command, argument: Argument) -> str | None:
        return obey(self.get_model(), self.rank, name, argument, self.model_runner.on_target_weights_replaced)

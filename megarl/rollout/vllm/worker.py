"""What vLLM mixes into each of its ranks, to drive that rank's receiver and to check its memory."""

from typing import Any

from megarl.errors import RunError
from megarl.rollout.room import check_room, parameter_bytes
from megarl.rollout.served import Argument, Command, handle_weight_update


class WeightSync:
    def megarl_sync(self: Any, name: Command, argument: Argument) -> str | None:
        return handle_weight_update(
            self.get_model(), self.rank, name, argument, self.model_runner.on_target_weights_replaced
        )

    def megarl_shortage(self: Any, part: str) -> str | None:
        """Why the part cannot be taken back, if it cannot. vLLM would not wait for the other ranks after an error."""
        needed = parameter_bytes(self.get_model()) if part == "weights" else _cache_bytes(self.model_runner)
        try:
            check_room(part, needed, self.device)
        except RunError as error:
            return str(error)
        return None


def _cache_bytes(runner: Any) -> int:
    """An extensible cache, the default on a GPU, has tensors that span more addresses than it has memory."""
    if (cache := getattr(runner, "extensible_kv_cache", None)) is not None:
        return int(cache.physical_bytes_for(cache.num_committed_blocks))
    storages = (tensor.untyped_storage() for tensor in runner.kv_caches)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

"""What vLLM mixes into each of its ranks, to drive that rank's receiver and to check its memory."""

from typing import Any

from megarl.errors import RunError
from megarl.rollout.room import check_room, parameter_bytes
from megarl.rollout.served import Argument, Command, handle_weight_update


class WorkerExtension:
    def megarl_sync(self: Any, name: Command, argument: Argument) -> str | None:
        return handle_weight_update(
            self.get_model(), self.rank, name, argument, self.model_runner.on_target_weights_replaced
        )

    def megarl_shortage(self: Any, part: str) -> str | None:
        """Return why there is no room to wake this part, or None.

        vLLM would not wait for other ranks after an exception.
        """
        needed = parameter_bytes(self.get_model()) if part == "weights" else _cache_bytes(self.model_runner)
        try:
            check_room(part, needed, self.device)
        except RunError as error:
            return str(error)
        return None


def _cache_bytes(runner: Any) -> int:
    """Return the KV cache's physical bytes.

    An extensible cache, the default on a GPU, spans more addresses than that.
    """
    if (cache := getattr(runner, "extensible_kv_cache", None)) is not None:
        return int(cache.physical_bytes_for(cache.num_committed_blocks))
    storages = (tensor.untyped_storage() for tensor in runner.kv_caches)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

"""Gathering updated weights from the data-parallel ranks while other work goes on."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any


class Gathering:
    """The all-gather of updated weights, which starts right after the optimizer's step.

    A forward pass waits for each layer's buckets as it reaches them. Anything else that reads or frees weights must
    call `finish` first.

    Megatron's own hooks would start the gather only with the next pass, which in RL comes after the weights have been
    published, and would miss the head, whose weight is used without a call to its module.
    """

    def __init__(self, models: Sequence[Any]) -> None:
        self._buckets: list[Any] = []  # in the order of a pass
        self._under_way: set[Any] = set()
        for model in models:
            model.disable_forward_pre_hook(param_sync=False)
            chunk, decoder = model.module, model.module.decoder
            modules = [chunk.embedding] if chunk.pre_process else []
            for module in filter(None, [*modules, *decoder.layers, decoder.final_layernorm]):
                buckets = self._of(model, module)
                if module in modules and hasattr(chunk, "vision"):  # the tower runs right after the embedding
                    buckets += self._of(model, chunk.vision)
                module.register_forward_pre_hook(partial(self._before, buckets))
                self._buckets += buckets
            self._buckets += self._of(model, chunk)
        self._buckets = list(dict.fromkeys(self._buckets))

    def start(self) -> None:
        for bucket in self._buckets:
            bucket.start_param_sync()
        self._under_way.update(self._buckets)

    def finish(self, buckets: Iterable[Any] | None = None) -> None:
        """Wait for these buckets, or for all. On a GPU it is the stream that waits, and not the host."""
        for bucket in self._buckets if buckets is None else buckets:
            if bucket in self._under_way:
                self._under_way.remove(bucket)
                bucket.finish_param_sync(skip_next_bucket_dispatch=True)

    def _before(self, buckets: list[Any], *_: Any) -> None:
        self.finish(buckets)

    @staticmethod
    def _of(model: Any, module: Any) -> list[Any]:
        return list(dict.fromkeys(model.param_to_bucket_group[parameter] for parameter in module.parameters()))

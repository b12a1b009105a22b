"""Adapters on Megatron's linear layers. Every rank ends with a term of each gradient, and never with all of it."""

import functools
from collections.abc import Callable
from typing import Any

from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from megarl.learners.log_probs import ValueHead
from megarl.learners.lora import LowRank


def attach(module: nn.Module, term: LowRank, sequence_parallel: bool) -> None:
    form = functools.partial(_form(module, sequence_parallel), term)

    def add(_: nn.Module, inputs: tuple[Tensor], output: Any) -> Any:
        if not term.enabled:
            return output
        return (output[0] + form(inputs[0]), *output[1:]) if isinstance(output, tuple) else output + form(inputs[0])

    module.register_forward_hook(add)


def _form(module: nn.Module, sequence_parallel: bool) -> Callable[[LowRank, Tensor], Tensor]:
    """Under sequence parallelism only the narrow vectors cross ranks."""
    spread = tensor_parallel.copy_to_tensor_model_parallel_region
    add_up = tensor_parallel.reduce_from_tensor_model_parallel_region
    if isinstance(module, tensor_parallel.ColumnParallelLinear):
        if sequence_parallel:
            return lambda term, x: term.up(tensor_parallel.gather_from_sequence_parallel_region(term.down(x)))
        return lambda term, x: term.up(term.down(spread(x)))
    if isinstance(module, tensor_parallel.RowParallelLinear):
        if sequence_parallel:
            return lambda term, x: term.up(tensor_parallel.reduce_scatter_to_sequence_parallel_region(term.down(x)))
        return lambda term, x: add_up(term.up(term.down(x)))
    if isinstance(module, ValueHead):  # every tensor rank has the same rows
        ranks = parallel_state.get_tensor_model_parallel_world_size()
        return lambda term, x: add_up(term.up(term.down(spread(x.float()))) / ranks)
    return lambda term, x: term.up(term.down(x))  # a replicated layer, on the rank's own rows

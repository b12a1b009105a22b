"""A transformers model that takes a pack, and gives log-probs or values at its sampled tokens."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor, nn

from megarl.data.packing import Pack
from megarl.learners.attention import PackedInputs, packed_attention
from megarl.learners.head import LOG_PROBS, Readout, read_head, read_logits
from megarl.learners.log_probs import ValueHead, VocabShard
from megarl.learners.rows import select_rows

ATTENTION = "megarl_packed"
_NOT_IMPLEMENTED = ("softcap", "position_bias", "alibi")


@dataclass(frozen=True)
class Shortcuts:
    """Which of megarl's two optimisations can be used on a model without changing its output."""

    packing: bool = True  # tokens meet only in plain attention, so a micro-batch can hold many sequences
    chunked_head: bool = True  # the logits are the last hidden states times a matrix


class Network(nn.Module):
    def __init__(self, model: Any, shortcuts: Shortcuts, temperature: float, value_width: int | None = None) -> None:
        """Wrap transformers' model. With a `value_width`, its vocabulary head is replaced by a value head."""
        super().__init__()
        self.model, self._shortcuts, self._temperature, self._values = model, shortcuts, temperature, bool(value_width)
        if shortcuts.packing:
            transformers.AttentionInterface.register(ATTENTION, _attention)
            model.config._attn_implementation = ATTENTION
        if value_width:
            for name in [
                name for name, child in model.named_children() if child is not model.base_model and name != "vision"
            ]:
                delattr(model, name)
            model.score = ValueHead(value_width, model.dtype, "meta")

    def expect(self, packs: Sequence[Pack]) -> None:
        """Announce the micro-batches of the next pass. Only `WholeNetwork` uses this, to encode their images once."""

    def forward(self, inputs: PackedInputs, readout: Readout = LOG_PROBS) -> tuple[Tensor, ...]:
        """Return values, or log-probs and entropy with what else `readout` asks for, for the pack's predictions."""
        if self._values:
            return (self.model.score(self.predicting(inputs)).sum(1),)  # FSDP wants no view
        if self._shortcuts.chunked_head:
            weight = self.model.get_output_embeddings().weight
            hidden = self.predicting(inputs).to(weight.dtype)  # some models keep theirs in fp32
            return read_head(hidden, weight, inputs, self._temperature, VocabShard(0, len(weight)), readout)
        return read_logits(self._logits(inputs), inputs, self._temperature, readout)

    def predicting(self, inputs: PackedInputs) -> Tensor:
        """Return the final hidden states of the positions that predict a trained token."""
        return select_rows(self.model.base_model(**self._arguments(inputs))[0][0], inputs.predictors)

    def _logits(self, inputs: PackedInputs) -> Tensor:
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            kept: Tensor = self.model(**self._arguments(inputs), logits_to_keep=inputs.predictors).logits[0]
            return kept
        return select_rows(self.model(**self._arguments(inputs)).logits[0], inputs.predictors)

    def _arguments(self, inputs: PackedInputs) -> dict[str, Any]:
        packed = {"position_ids": inputs.positions[None], "pack": inputs, "sequences": inputs.sequences}
        return {"input_ids": inputs.tokens[None], "use_cache": False, **(packed if self._shortcuts.packing else {})}


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, *_: Any, pack: PackedInputs, **options: Any
) -> tuple[Tensor, None]:
    """Packed attention for transformers' `AttentionInterface`: [1, heads, rows, dim] to [1, rows, heads, dim]."""
    if mask is not None or any(options.get(name) is not None for name in _NOT_IMPLEMENTED):
        raise NotImplementedError(f"{type(module).__name__} is not plain attention")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    output = packed_attention(query, key, value, pack, scale, options.get("sliding_window"), options.get("s_aux"))
    return output[None], None


def layers_of(model: nn.Module) -> nn.ModuleList:
    """Return the model's decoder layers, taken to be its `ModuleList` with the most parameters."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda modules: sum(p.numel() for p in modules.parameters()), default=nn.ModuleList())

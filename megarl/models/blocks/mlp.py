"""The dense gated MLP."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from megarl.models.blocks.base import MLP_NORM, Activations, FeedForwardBlock, TrainingPass
from megarl.models.blocks.pieces import EngineRank, LayerPieces, MegatronRank, Share
from megarl.models.layout import Shape
from megarl.models.miniature import ALIGNMENT, Cuts, narrowed


class MlpTensors(NamedTuple):
    """The names of the three matrices of a dense MLP or of one expert. Every holder fuses `gate` and `up`."""

    gate: str
    up: str
    down: str

    def inside(self, module: str) -> "MlpTensors":
        """Return the full names of these matrices in `module`."""
        return MlpTensors(*(f"{module}.{matrix}.weight" for matrix in self))

    def shapes(self, hidden: int, width: int) -> dict[str, Shape]:
        return {self.gate: (width, hidden), self.up: (width, hidden), self.down: (hidden, width)}

    def add_to_megatron(self, pieces: LayerPieces, module: str, share: Share) -> None:
        pieces.add_rows(f"{module}.linear_fc1.weight", [self.gate, self.up], share)
        pieces.add_columns(f"{module}.linear_fc2.weight", self.down, share)

    def add_to_engine(self, pieces: LayerPieces, module: str, share: Share) -> None:
        pieces.add_rows(f"{module}.gate_up_proj.weight", [self.gate, self.up], share)
        pieces.add_columns(f"{module}.down_proj.weight", self.down, share)


USUAL_MATRICES = MlpTensors("gate_proj", "up_proj", "down_proj")
_MATRICES = USUAL_MATRICES.inside("mlp")
# What the norms before and after the MLP are called, if it has both.
_NORM_BEFORE, _NORM_AFTER = "pre_feedforward_layernorm.weight", "post_feedforward_layernorm.weight"


@dataclass(frozen=True, kw_only=True)
class Mlp(FeedForwardBlock):
    """An MLP that every token passes through: `down(activation(gate(x)) * up(x))`."""

    width: int
    activation: Literal["silu", "gelu_tanh"] = "silu"

    def tensors(self) -> dict[str, Shape]:
        return dict.fromkeys(self._norms, (self.hidden,)) | _MATRICES.shapes(self.hidden, self.width)

    def add_megatron_pieces(self, pieces: LayerPieces, rank: MegatronRank) -> None:
        pieces.add_whole("mlp.linear_fc1.layer_norm_weight", self._norms[0])
        _MATRICES.add_to_megatron(pieces, "mlp", rank.tp)
        if self.output_norm:
            pieces.add_whole("mlp.post_layernorm.weight", _NORM_AFTER)

    def add_engine_pieces(self, pieces: LayerPieces, rank: EngineRank) -> None:
        for name in self._norms:
            pieces.add_whole(name, name)
        _MATRICES.add_to_engine(pieces, "mlp", rank.mlp)

    def tp_error(self, tp: int) -> str | None:
        return f"MLP width of {self.width}" if self.width % tp else None

    def activations(self, step: TrainingPass) -> Activations:
        if step.lean_operators and self.activation == "silu":
            kept = 3 * step.itemsize * self.width / step.tp
            return Activations(kept, 2 / 3 * kept)
        kept = 5 * step.itemsize * self.width / step.tp
        return Activations(kept, 0.4 * kept)

    def inference_elements(self) -> int:
        return 3 * self.width

    def miniature_settings(self, cuts: Cuts) -> dict[str, Any]:
        return {"intermediate_size": narrowed(self.width, ALIGNMENT * cuts.tp)}

    @property
    def _norms(self) -> tuple[str, ...]:
        return (_NORM_BEFORE, _NORM_AFTER) if self.output_norm else (MLP_NORM,)

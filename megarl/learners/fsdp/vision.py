"""The networks of a run with images, on FSDP2."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megarl.data.images.processor import ImageProcessor
from megarl.data.packing import Pack
from megarl.learners.attention import PackedInputs
from megarl.learners.fsdp.network import Network
from megarl.learners.fsdp.shared_images import SharedImages
from megarl.learners.positions import pack_positions
from megarl.learners.rows import select_rows
from megarl.operators.vision import ImageEncoder, splicing, whole_model_inputs


class SplicingNetwork(Network):
    """A language model that takes packs, into which the tower's features are spliced."""

    encoder: ImageEncoder

    def predicting(self, inputs: PackedInputs) -> Tensor:
        packed, encoder = inputs.share.pack, self.encoder
        positions = pack_positions(packed, encoder.tower, encoder.images)
        with splicing(self.model.base_model, encoder, packed.tokens, positions):
            return super().predicting(inputs)


class WholeNetwork(Network):
    """transformers' class for a whole image-text model, which takes one sequence at a time."""

    images: ImageProcessor
    shared: SharedImages

    def expect(self, packs: Sequence[Pack]) -> None:
        self.shared.expect(packed.tokens for packed in packs)

    def predicting(self, inputs: PackedInputs) -> Tensor:
        return self._rows_of(self.model.whole.model, inputs)

    def _logits(self, inputs: PackedInputs) -> Tensor:
        return self._rows_of(self.model.whole, inputs)

    def _rows_of(self, model: Any, inputs: PackedInputs) -> Tensor:
        tokens = inputs.share.pack.tokens
        with whole_model_inputs(self.model, self.images, tokens) as arguments, self.shared.reading(tokens):
            return select_rows(model(**arguments, use_cache=False)[0][0], inputs.predictors)

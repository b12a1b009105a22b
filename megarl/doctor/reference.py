"""The reference that a trial must equal: plain transformers and autograd on the CPU, one whole sequence at a time."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from megarl.algorithms.objectives import Objective
from megarl.config.schema import LoraConfig
from megarl.doctor.states import Tensors
from megarl.models.architecture import Architecture
from megarl.models.layout import slices
from megarl.sample import Sample
from megarl.trajectory import Floats
from megarl.weights.adapters import adapted_tensors, factor_names
from megarl.weights.hf_model import plain_kernels
from megarl.weights.sync.buckets import as_matrix


class ReferenceModel:
    def __init__(self, folder: Path, dtype: torch.dtype, temperature: float) -> None:
        self._temperature = temperature
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", trust_remote_code=False
        )

    @torch.no_grad()
    def log_probs(self, batch: Sequence[Sample]) -> list[Floats]:
        """Return the log-probs of each sample's trained tokens."""
        return [self._outputs(sample)[0].numpy() for sample in batch]

    def gradient(self, update: Sequence[Sample], objective: Objective, architecture: Architecture) -> Tensors:
        """Return the weighted loss's gradient in fp32, by the names and in the shapes of `architecture.tensors`."""
        parameters = dict(self._model.named_parameters())
        sums = {name: torch.zeros(parameter.shape) for name, parameter in parameters.items()}
        for loss in self._losses(update, objective):
            terms = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True, materialize_grads=True)
            for total, term in zip(sums.values(), terms, strict=True):
                total += term
        return {
            piece.tensor: as_matrix(sums[piece.parameter])[slices(piece.locate(piece.box))]
            for piece in architecture.transformers_parameters().layout.pieces
            if piece.parameter in sums  # which a constant is not
        }

    def _losses(self, update: Sequence[Sample], objective: Objective) -> Iterator[Tensor]:
        for sample in update:
            assert sample.weight is not None
            count = sample.trained_tokens
            columns = {
                name: torch.tensor(np.full(count, sample.columns.get(name, np.nan), np.float32))
                for name in objective.columns
            }
            terms = objective(self._outputs(sample), columns, torch.zeros(count, dtype=torch.long))
            yield terms.loss.sum() * sample.weight

    def _outputs(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """Return the log-prob of each trained token, and the entropy of the distribution that it was drawn from."""
        prompt, response = (torch.tensor(part).long() for part in (sample.prompt, sample.response))
        with plain_kernels(self._model):
            logits = self._model(torch.cat([prompt, response])[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        logits, sampled = logits.float() / self._temperature, torch.tensor(sample.mask)
        allowed = torch.ones_like(logits[sampled], dtype=torch.bool)
        if sets := sample.allowed:
            allowed.fill_(False)[np.repeat(np.arange(len(sets.sizes)), sets.sizes), torch.tensor(sets.tokens)] = True
        table = logits[sampled].masked_fill(~allowed, -torch.inf).log_softmax(-1)
        return table.gather(1, response[sampled, None])[:, 0], -(table.exp() * table.masked_fill(~allowed, 0)).sum(-1)


def adapter_gradient(
    gradient: Mapping[str, Tensor], factors: Mapping[str, Tensor], model: Architecture, lora: LoraConfig
) -> Tensors:
    """Derive a new LoRA adapter's gradient from the model's, by the chain rule. B starts at zero, so A's is zero."""
    found = {}
    for name, tensor in adapted_tensors(model, lora).items():
        down, up = factor_names(name)
        of_matrix = gradient[name].T if tensor.transposed else gradient[name]
        found[up] = lora.alpha / lora.rank * of_matrix @ factors[down].T
        found[down] = torch.zeros_like(factors[down])
    return found

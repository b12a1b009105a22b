"""Which of the trainer's memory savings apply to a model: sequence packing, the chunked head and fused attention."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from megarl.config.roles import role_named
from megarl.config.schema import Recipe
from megarl.models.architecture import Architecture
from megarl.weights.files.folder import fetch_config


class Scores(NamedTuple):
    """What transformers' eager attention does with its scores, [heads, tokens, tokens]."""

    capped: bool  # by a tanh, whose output is kept
    upcast: bool  # the softmax is in fp32, as it is unless the model has sinks

    def kept(self, itemsize: int) -> int:
        """Return the bytes that the backward pass needs kept for each score."""
        softmax = 4 + itemsize if self.upcast and itemsize < 4 else itemsize
        return softmax + (itemsize if self.capped else 0)

    def temporary(self, itemsize: int) -> int:
        """Return the bytes for each score of the two copies, or gradients, that exist while the layer runs."""
        return 2 * (4 if self.upcast else itemsize)


class Savings(NamedTuple):
    packing: bool = True  # a micro-batch holds many samples, and not one
    chunked_head: bool = True  # only a chunk of the logits exists at a time
    scores: Scores | None = None  # None: attention is fused, and stores none


def savings_of(recipe: Recipe, role: str, model: Architecture) -> Savings:
    """Return the savings of a role's model. A native one has all. A generic one is probed as FSDP2 will probe it."""
    savings = Savings() if model.layers_are_exact else _tried(_path_of(recipe, role), model)[0]
    return savings._replace(packing=False) if model.runs_whole else savings


def packing_notices(recipe: Recipe, models: Mapping[str, Architecture]) -> Iterator[str]:
    """Yield a notice, with the reason, for each trained or scoring model whose sequences cannot be packed."""
    run_by_learners = {role: model for role, model in models.items() if not role_named(role).served}
    paths = {_path_of(recipe, role): model for role, model in run_by_learners.items()}
    for path, model in paths.items():
        reason = "its images need transformers' class for the whole model" if model.runs_whole else None
        if reason := reason or (None if model.layers_are_exact else _tried(path, model)[1]):
            yield f"Sequence packing is off for {path}, so each micro-batch is one sequence, which is slower: {reason}"


def _path_of(recipe: Recipe, role: str) -> str:
    return role_named(role).model_path(recipe) or recipe.model.path


@functools.lru_cache(16)
def _tried(path: str, model: Architecture) -> tuple[Savings, str | None]:
    """Probe a generic model. Return its savings and, if packing is not one of them, the reason."""
    import torch

    from megarl.learners.fsdp.shortcuts import probe_model
    from megarl.weights.hf_model import skeleton

    folder = fetch_config(path, "model")
    (shortcuts, reason), config = probe_model(folder), skeleton(folder, torch.float32).config
    scores = None
    if not shortcuts.packing and config._attn_implementation == "eager" and hasattr(config, "num_attention_heads"):
        sinks = any(name.endswith(".sinks") for name in model.tensors())
        scores = Scores(capped=bool(getattr(config, "attn_logit_softcapping", None)), upcast=not sinks)
    return Savings(shortcuts.packing, shortcuts.chunked_head or model.scalar_head, scores), reason

"""Testing whether sequence packing and the chunked head leave a generic Hugging Face model's output unchanged.

The experiment has one layer of each kind, in fp32, with random weights that take no memory. In doubt the answer is no.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from megarl.data.packing import context_share, pack
from megarl.errors import InputError, shortened
from megarl.learners.attention import PackedInputs
from megarl.learners.fsdp.network import Network, Shortcuts, layers_of
from megarl.sample import Sample
from megarl.weights.hf_model import give_memory, plain_kernels, skeleton

_WINDOW = 4  # shorter than the sequences, so that a window which only a mask applies is missed, and shows
_LONGEST_REASON = 300
# They change the result only in sequences that are too long to try.
_LENGTH_DEPENDENT = ("attention_chunk_size", "llama_4_scaling_beta", "'dynamic'", "'longrope'", "index_topk")


class Probe(NamedTuple):
    shortcuts: Shortcuts
    why_not_packed: str | None


def find_shortcuts(folder: Path) -> Shortcuts:
    """Return the optimisations that are safe for the folder's model. Raises InputError if it is not causal."""
    return probe_model(folder).shortcuts


@torch.no_grad()
def probe_model(folder: Path) -> Probe:
    """Run a miniature of the model with and without each optimisation. Raises InputError if it is not causal."""
    chunked_head, causal, stage = False, True, "running a miniature of it"
    try:
        model = _miniature(folder)
        with plain_kernels(model):
            first, other = (
                model.base_model(input_ids=torch.tensor([[1, last]]), use_cache=False)[0][0, 0] for last in (2, 3)
            )
            causal = not (first - other).norm() > 1e-4 * first.norm()
            chunked_head = _has_plain_head(model)
            stage = "packing a miniature of it"
            reason = _why_not_packed(model)
    except Exception as error:  # a model can raise anything, as when its kernels need a GPU
        reason = f"{stage} raised {type(error).__name__}: {shortened(' '.join(str(error).split()), _LONGEST_REASON)}"
    if not causal:
        raise InputError(f"the model in {folder} is not causal: each position would see the token that it predicts")
    return Probe(Shortcuts(reason is None, chunked_head), reason)


def _miniature(folder: Path) -> Any:
    model = skeleton(folder, torch.float32, window=_WINDOW, attn_implementation="eager", experts_implementation="eager")
    layers, kinds = layers_of(model), getattr(model.config, "layer_types", None) or []
    firsts: dict[Any, int] = {}
    for index, layer in enumerate(layers):
        firsts.setdefault((*kinds[index : index + 1], *dict(layer.named_parameters())), index)
    del layers[max(firsts.values(), default=0) + 1 :]
    generator = torch.Generator().manual_seed(0)

    def overlapping(like: Tensor) -> Tensor:
        noise = torch.randn(sum(like.shape), generator=generator)
        return (noise / like.shape[-1] ** 0.5 if like.ndim > 1 else 1 + noise / 10).as_strided(
            like.shape, [1] * like.ndim
        )

    give_memory(model, overlapping)
    return model


def _has_plain_head(model: Any) -> bool:
    head, tokens, seen = model.get_output_embeddings(), torch.arange(1, 4)[None], list[Tensor]()
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    extremes = torch.linspace(-1e3, 1e3, len(head.weight)).expand(1, 3, -1)

    def in_its_place(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return extremes.clone()

    head.forward = in_its_place
    logits, hidden = (module(input_ids=tokens, use_cache=False)[0] for module in (model, model.base_model))
    return torch.equal(logits, extremes) and torch.equal(seen[0], hidden)


def _why_not_packed(model: Any) -> str | None:
    settings = repr({name: value for name, value in model.config.to_dict().items() if value})
    if marks := [mark for mark in _LENGTH_DEPENDENT if mark in settings]:
        return f"its config has {marks[0]}, which makes a token's result depend on the length of the whole input"
    prompts = np.arange(1, 4), np.arange(9, 3, -1)
    answers = [Sample(prompts[index > 0], np.arange(index + 2, index + 9)) for index in range(3)]
    tree, alone = pack(answers, 1), []
    for answer in tree.samples:
        tokens = torch.from_numpy(np.concatenate([answer.prompt, answer.response[:-1]])).long()
        alone.append(model.base_model(input_ids=tokens[None], use_cache=False)[0][0, -len(answer.response) :])
    network = Network(model, Shortcuts(), 1.0)
    packed = network.predicting(PackedInputs.of(context_share(tree, 0, 1), torch.device("cpu")))[tree.predictions]
    if (packed - torch.cat(alone)).norm() < 1e-5 * packed.norm():
        return None
    return "packing changes the output of a miniature of it, so its tokens meet in more than plain attention"

"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), and the short convolution that comes before it.

Each head keeps a matrix S, [key width, value width]. For each token, with keys and queries of unit length:

    S = exp(log_decay) * S
    S = S + key^T (strength * (value - key S))
    output = query S / sqrt(key width)
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu, softplus

from megarl.cluster.transfers import to_device
from megarl.models.blocks.delta_net import CHUNK_TOKENS


class DeltaInputs(NamedTuple):
    """What the rule reads for some tokens. Several value heads may share one key head."""

    query: Tensor  # [rows, key heads, key width]
    key: Tensor
    value: Tensor  # [rows, heads, value width]
    log_decay: Tensor  # [rows, heads], in fp32
    strength: Tensor  # [rows, heads]

    def zero_states(self, sequences: int) -> Tensor:
        """Return the state with which each of so many sequences begins, [sequences, heads, key width, value width]."""
        _, heads, value_width = self.value.shape
        return self.value.new_zeros(sequences, heads, self.key.shape[-1], value_width, dtype=torch.float32)


def log_decay(a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    """Return the logarithm of each head's decay from its projection `a`, [rows, heads], in fp32."""
    return -a_log.float().exp() * softplus(a.float() + dt_bias.float())


def convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return the SiLU of each channel's own convolution: [..., width - 1 + rows, channels] to [..., rows, channels].

    The first `width - 1` rows are those that came before. `weight` is [channels, width].
    """
    return silu(conv1d(inputs.mT, weight[:, None], groups=len(weight)).mT)


def delta_rule_step(inputs: DeltaInputs, states: Tensor) -> Tensor:
    """Advance each of `states` by one token, in place, and return the outputs, [rows, heads, value width]."""
    query, key, value, decay, strength = _in_fp32(inputs)
    states.mul_(decay.exp()[..., None, None])
    error = (value - (key[..., None, :] @ states).squeeze(-2)) * strength[..., None]
    states.addcmul_(key[..., None], error[..., None, :])
    return (query[..., None, :] @ states).squeeze(-2).to(inputs.value.dtype)


def delta_rule(inputs: DeltaInputs, lengths: Sequence[int], states: Tensor) -> tuple[Tensor, Tensor]:
    """Run the rule over sequences of these lengths, whose rows follow each other, and which begin with `states`.

    Return the outputs, [rows, heads, value width], and the final states. Gradients flow through the states too.
    """
    if inputs.value.is_cuda and inputs.value.dtype != torch.float32 and _fused_kernel():
        return _fused(inputs, lengths, states)
    return _in_chunks(inputs, np.array(lengths), states)


def _fused(inputs: DeltaInputs, lengths: Sequence[int], states: Tensor) -> tuple[Tensor, Tensor]:
    """The rule in flash-linear-attention's kernels."""
    kernel, offsets = _fused_kernel(), np.array([0, *itertools.accumulate(lengths)])
    assert kernel is not None
    output, final = kernel(
        *(tensor[None] for tensor in inputs),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=to_device(offsets, states.device),
        cu_seqlens_cpu=torch.from_numpy(offsets),
    )
    return output[0], final


@functools.cache
def _fused_kernel() -> Callable[..., Any] | None:
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError as error:
        warnings.warn(f"Linear attention is much slower without fla-core: {error}", stacklevel=1)
        return None
    kernel: Callable[..., Any] = chunk_gated_delta_rule
    return kernel


def _in_fp32(inputs: DeltaInputs) -> DeltaInputs:
    """Return the inputs in fp32, with queries and keys that are normalised, and repeated for each value head."""
    query, key, value, decay, strength = (tensor.float() for tensor in inputs)
    query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query * key.shape[-1] ** -0.5, key))
    return DeltaInputs(query, key, value, decay, strength)


class _Chunks(NamedTuple):
    """Sequences cut into chunks. All first chunks come first, then all second ones; among them, the longest first."""

    order: Tensor  # the sequences, longest first
    counts: list[int]  # how many sequences have a first chunk, a second one, and so on
    rows: Tensor  # [chunks, size]: the rows in each chunk, and past a sequence's end the row after the last
    places: Tensor  # where each row lies in `rows`, flattened


def _cut_into_chunks(lengths: Any, device: torch.device) -> _Chunks:
    size, order = min(CHUNK_TOKENS, lengths.max()), np.argsort(-lengths, kind="stable")
    ends = lengths.cumsum()
    step, rank = np.nonzero(np.arange(0, lengths.max(), size)[:, None] < lengths[order])
    rows = ((ends - lengths)[order[rank]] + step * size)[:, None] + np.arange(size)
    rows = np.where(rows < ends[order[rank], None], rows, ends[-1])
    places = np.argsort(rows, axis=None, kind="stable")[: ends[-1]]
    return _Chunks(
        to_device(order, device), np.bincount(step).tolist(), to_device(rows, device), to_device(places, device)
    )


def _in_chunks(inputs: DeltaInputs, lengths: Any, states: Tensor) -> tuple[Tensor, Tensor]:
    """The rule in torch's operators. Within a chunk it is a triangular system, and only the states go in turn."""
    chunks = _cut_into_chunks(lengths, states.device)

    def by_chunk(rows: Tensor) -> Tensor:
        """[rows, heads, ...] to [chunks, heads, size, ...]. A padding row is all zeros, and leaves the state alone."""
        padded = pad(rows, (0, 0) * (rows.ndim - 1) + (0, 1)).index_select(0, chunks.rows.flatten())
        return padded.view(*chunks.rows.shape, *rows.shape[1:]).transpose(1, 2).contiguous()

    query, key, value, decay, strength = map(by_chunk, _in_fp32(inputs))
    since_start, strength = decay.cumsum(-1)[..., None], strength[..., None]
    # The decay from one token to a later one. As a difference of two long sums, it would lose most of its digits.
    between = decay[..., None].expand(*decay.shape, decay.shape[-1]).tril(-1).cumsum(-2).exp().tril()
    system = key @ key.mT * between * strength
    identity = torch.eye(system.shape[-1], device=system.device)
    solver = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * strength.mT
    parts = (
        solver @ value,  # what the tokens would write into an empty state
        (solver * since_start.exp().mT) @ key,  # times the first state: what they find there already
        query * since_start.exp(),
        query @ key.mT * between,
        key * between[..., -1, :, None],
        since_start[..., -1:, :].exp(),
    )
    state, outputs, ended = states.index_select(0, chunks.order), [], []
    for fresh, found, reading, scores, writing, kept in zip(
        *(part.split(chunks.counts) for part in parts), strict=True
    ):
        if len(fresh) < len(state):
            state, done = state.split([len(fresh), len(state) - len(fresh)])
            ended.append(done)
        written = fresh - found @ state
        outputs.append(reading @ state + scores @ written)
        state = kept * state + writing.mT @ written
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, chunks.places)
    return output.to(inputs.value.dtype), torch.cat([state, *reversed(ended)]).index_select(0, chunks.order.argsort())

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from megarl.data.packing import context_share, pack
from megarl.learners.attention import PackedInputs, packed_attention
from megarl.learners.rows import select_rows
from megarl.sample import Sample


def test_what_is_kept_for_the_backward_pass_does_not_repeat_the_prompt():
    packed = pack([Sample(range(200), range(i, i + 3)) for i in range(32)], 1)
    inputs = PackedInputs.of(context_share(packed, 0, 1), torch.device("cpu"))
    query, key, value = (torch.randn(len(packed.tokens), heads, 32, requires_grad=True) for heads in (4, 2, 2))
    made = {}

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                made[StorageWeakRef(result.untyped_storage())] = len(result.untyped_storage())
            return result

    with Allocations():
        output = packed_attention(query, key, value, inputs, 0.2)
    repeated = len(packed.key_rows) * key[0].nbytes
    assert max(made.values()) == repeated > 20 * key.nbytes
    assert sum(size for storage, size in made.items() if not storage.expired()) < repeated / 2
    output.sum().backward()
    assert key.grad.any()


def test_a_recomputed_layer_keeps_none_of_its_queries_keys_or_values():
    packed = pack([Sample(range(20), range(i, i + 3)) for i in range(4)], 1)
    inputs, made = PackedInputs.of(context_share(packed, 0, 1), torch.device("cpu")), []
    hidden = torch.randn(len(packed.tokens), 2, 32, requires_grad=True)

    def layer(hidden):
        projected = [hidden * factor for factor in (1, 2, 3)]
        made.extend(StorageWeakRef(tensor.untyped_storage()) for tensor in projected)
        return packed_attention(*projected, inputs, 0.2)

    output = checkpoint(layer, hidden, use_reentrant=False)
    assert [storage.expired() for storage in made] == [True] * 3
    recomputed, kept = (torch.autograd.grad(result.square().sum(), hidden) for result in (output, layer(hidden)))
    torch.testing.assert_close(recomputed, kept, rtol=0, atol=0)


def test_a_repeated_rows_gradient_is_added_up_in_fp32():
    tensor = torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True)
    select_rows(tensor, torch.zeros(1024, dtype=torch.long)).sum().backward()
    assert tensor.grad.tolist() == [[1024, 1024]]  # in bf16, 256 + 1 is 256


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_on_a_gpu_a_whole_pack_is_one_flash_attention_call():
    """Tensors that only have a shape can be on a GPU that is not there."""
    packed = pack([Sample(range(group, 20), range(i, i + 5)) for group in range(3) for i in range(4)], 1)
    inputs, called = PackedInputs.of(context_share(packed, 0, 1), torch.device("cpu")), []

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.append(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    with FakeTensorMode():
        fields = {name: value for name, value in vars(inputs).items() if torch.is_tensor(value)}
        moved = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda") for name, tensor in fields.items()}
        tensors = [
            torch.empty(len(packed.tokens), heads, 64, dtype=torch.bfloat16, device="cuda") for heads in (4, 2, 2)
        ]
        with Calls():
            packed_attention(*tensors, replace(inputs, **moved), 0.2)
    assert [name for name in called if "att" in name] == ["_varlen_attn"]


@pytest.mark.parametrize("window", [None, 7, 400])
@pytest.mark.parametrize("ranks", [1, 2])
def test_tiles_give_the_attention_of_one_masked_matrix(window, ranks):
    """Segments that are cut into tiles, and short ones that are padded into batches."""
    lengths = [600, 290, 40, 38, 35, 3, 2]
    packed = pack([Sample(range(30 + i % 3), range(i, i + length)) for i, length in enumerate(lengths)], ranks)
    ages = torch.full((len(packed.tokens),) * 2, -1)
    paths = np.split(packed.key_rows, np.cumsum(packed.key_lengths)[:-1])
    for path, own in zip(paths, packed.query_lengths, strict=True):
        for place in range(len(path) - own, len(path)):
            ages[path[place], path[: place + 1]] = torch.arange(place, -1, -1)
    tensors = [
        torch.randn(len(packed.tokens), heads, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)
    ]
    query, key, value = tensors
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) * 0.3
    weights = scores.masked_fill((ages < 0) | (ages >= (window or 10**6)), -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(2, 1))
    for rank in range(ranks):
        share = context_share(packed, rank, ranks)
        inputs, joined = PackedInputs.of(share, torch.device("cpu")), share.gathered.argsort()
        outputs = (
            packed_attention(query[share.rows], key[joined], value[joined], inputs, 0.3, window),
            expected[share.rows],
        )
        ours, theirs = ((x, *torch.autograd.grad(x.square().sum(), tensors, retain_graph=True)) for x in outputs)
        torch.testing.assert_close(*([x.float() for x in side] for side in (ours, theirs)))  # keys add up in fp32

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.data.packing import context_share, pack
from megarl.training.attention import PackedInputs, packed_attention
from megarl.training.rows import select_rows

from tiny import trajectory


def test_what_is_kept_for_the_backward_pass_does_not_repeat_the_prompt():
    packed = pack([trajectory(range(200), range(3), sample=i) for i in range(32)], 1)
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


def test_a_repeated_rows_gradient_is_added_up_in_fp32():
    tensor = torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True)
    select_rows(tensor, torch.zeros(1024, dtype=torch.long)).sum().backward()
    assert tensor.grad.tolist() == [[1024, 1024]]  # in bf16, 256 + 1 is 256

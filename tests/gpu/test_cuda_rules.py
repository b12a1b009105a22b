"""The rules of CUDA and NCCL that the rehearsal enforces. On a real GPU, these tests check the rehearsal's claims."""

import pytest
import torch
import torch.distributed as dist

from megarl.learners.world import World

pytestmark = pytest.mark.gpu

MIB = 1 << 20


def on_gpu(*shape):
    return torch.ones(*shape, device="cuda")


REFUSED = {
    "a host operand": lambda: on_gpu(3) + torch.ones(3),
    "a host matrix": lambda: on_gpu(3, 3) @ torch.ones(3, 3),
    "a host part of a concatenation": lambda: torch.cat([on_gpu(3), torch.ones(3)]),
    "host rows for index_select": lambda: on_gpu(3).index_select(0, torch.tensor([1])),
    "device indices into a host tensor": lambda: torch.ones(3)[on_gpu(1).long()],
    "adding into a host scalar": lambda: torch.zeros(()).add_(on_gpu(1).sum()),
    "a host generator": lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
    "an array of a device tensor": lambda: on_gpu(3).numpy(),
    "pinning a device tensor": lambda: on_gpu(3).pin_memory(),
    "a device that is not there": lambda: torch.ones(1, device=f"cuda:{torch.cuda.device_count()}"),
}
ALLOWED = {
    "a host scalar": lambda: on_gpu(3) * torch.tensor(1.0),
    "host indices": lambda: on_gpu(5)[torch.tensor([0, 1, 2])],
    "a copy from the host": lambda: torch.empty(3, device="cuda").copy_(torch.ones(3)),
    "a tensor like another": lambda: torch.ones_like(on_gpu(3)),
    "a tensor from a list": lambda: torch.tensor([1.0, 1.0, 1.0], device="cuda"),
    "a view": lambda: on_gpu(2, 3)[1],
}


@pytest.mark.parametrize("name", REFUSED)
def test_cuda_refuses(name):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|cpu"):
        REFUSED[name]()


@pytest.mark.parametrize("name", ALLOWED)
def test_cuda_allows(name):
    result = ALLOWED[name]()
    assert result.is_cuda and result.tolist() == [1, 1, 1]


def test_a_gradient_lies_where_its_tensor_does_and_a_backward_pass_obeys_the_rules():
    host, device = torch.ones(3, requires_grad=True), on_gpu(3).requires_grad_()
    (host.cuda() * device[:2].sum()).sum().backward()
    assert (host.grad.device.type, device.grad.device.type) == ("cpu", "cuda")
    device.register_hook(lambda grad: grad * torch.ones(3))
    with pytest.raises(RuntimeError, match="same device"):
        device.sum().backward()


def test_nccl_takes_only_dense_device_tensors(tmp_path):
    world = World(0, 1, "cuda", (tmp_path / "store").as_uri(), 60)
    try:
        dist.all_reduce(on_gpu(3))
        with pytest.raises(RuntimeError, match="cpu"):
            dist.all_reduce(torch.ones(3))
        with pytest.raises(ValueError, match=r"dense|contiguous"):
            dist.all_reduce(on_gpu(3, 3)[:, :2])
    finally:
        world.close()


def test_bytes_count_while_their_storage_lives():
    before = torch.cuda.memory_allocated()
    view = on_gpu(4, MIB)[0]
    assert torch.cuda.memory_allocated() - before == 16 * MIB
    view.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == before


def test_a_small_tensor_pins_the_large_freed_one_that_it_was_carved_from():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    on_gpu(100 * MIB)
    small = on_gpu(25 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before == 400 * MIB
    del small
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before

"""The check that an engine's GPU has room for it to wake."""

import pytest
import torch

from megarl.errors import RunError
from megarl.rollout.room import check_room, parameter_bytes

MIB = 1 << 20


@pytest.mark.gpu
def test_memory_that_torch_holds_is_missing_for_a_wake_until_it_is_given_back():
    device = torch.device("cuda", 0)
    model = torch.nn.Linear(8192, 8192, bias=False, device=device)
    assert parameter_bytes(model) == 256 * MIB
    torch.cuda.empty_cache()
    needed = torch.cuda.mem_get_info(device)[0] + 128 * MIB
    del model  # into torch's cache, which the engine's allocator cannot use
    with pytest.raises(RunError, match=r"cannot wake: it needs .* MiB for its KV cache"):
        check_room("cache", needed, device)
    torch.cuda.empty_cache()
    check_room("cache", needed, device)

import pytest
import torch
from torch import nn

from megarl.learners.fsdp.unused import reduce_unused_parameters


@pytest.mark.parametrize("as_tuple", [False, True])
def test_without_torchs_own_switch_an_unused_parameter_still_gets_a_gradient(as_tuple):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(3))

        def forward(self, hidden):
            return (hidden * self.used, None) if as_tuple else hidden * self.used

    reduce_unused_parameters(layer := Layer())
    output = layer(torch.tensor([2.0, 5.0]))
    (output[0] if as_tuple else output).sum().backward()
    assert layer.used.grad.tolist() == [2, 5] and layer.unused.grad.tolist() == [0, 0, 0]

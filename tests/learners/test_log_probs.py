import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.learners.log_probs import VocabShard, log_probs_and_entropy


@pytest.mark.parametrize("chunk_elements", [1, 7 * 13, 1 << 25])
@pytest.mark.parametrize(("of_log_probs", "of_entropy"), [(1, 0), (0, 1), (1, 0.01)])
def test_values_and_gradients_equal_log_softmax_and_padding_is_outside_it(chunk_elements, of_log_probs, of_entropy):
    torch.manual_seed(0)
    hidden, weight = torch.randn(7, 5, requires_grad=True), torch.randn(104, 5, requires_grad=True)
    labels, gains = torch.tensor([0, 100, 12, 13, 50, 50, 99]), torch.randn(7)

    def differentiate(log_probs, entropy):
        loss = sum(
            (scale * gains * term).sum() for scale, term in ((of_log_probs, log_probs), (of_entropy, entropy)) if scale
        )
        return log_probs, entropy, *torch.autograd.grad(loss, (hidden, weight))

    table = (hidden @ weight[:101].T / 0.7).log_softmax(-1)
    expected = differentiate(table[range(7), labels], -(table.exp() * table).sum(-1))
    found = differentiate(*log_probs_and_entropy(hidden, weight, labels, 0.7, VocabShard(0, 101, None, chunk_elements)))
    torch.testing.assert_close(found, expected)


def test_full_logits_never_exist():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, weight = torch.randn(200, 2, requires_grad=True), torch.randn(1000, 2, requires_grad=True)
    with Sizes():
        outputs = log_probs_and_entropy(hidden, weight, torch.arange(200), 1.0, VocabShard(0, 1000, None, 20_000))
        sum(outputs).sum().backward()
    assert max(sizes) == 20_000  # of 200,000

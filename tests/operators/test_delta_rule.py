"""The chunked delta rule against transformers' loop over tokens."""

import itertools

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from megarl.operators.delta_rule import DeltaInputs, delta_rule, delta_rule_step
from megarl.weights.hf_model import plain_kernels


def random_inputs(rows, decay=1.0):
    torch.manual_seed(0)
    parts = *torch.randn(2, rows, 2, 6), torch.randn(rows, 4, 5), -decay * torch.rand(rows, 4), torch.rand(rows, 4)
    return DeltaInputs(*(part.clone().requires_grad_() for part in parts))


def by_transformers(inputs, state):
    query, key = (part.repeat_interleave(2, 1)[None] for part in inputs[:2])
    with plain_kernels(object.__new__(modeling_qwen3_5.Qwen3_5ForCausalLM)):
        output, final = modeling_qwen3_5.torch_recurrent_gated_delta_rule(
            query,
            key,
            *(part[None] for part in inputs[2:]),
            initial_state=state[None],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
    return output[0], final[0]


@pytest.mark.parametrize("decay", [0.0, 0.05, 200.0])  # the last would overflow if a decay were ever inverted
@pytest.mark.parametrize("lengths", [[1], [3, 1, 2], [64, 130, 1, 65, 63]], ids=str)
def test_outputs_final_states_and_all_gradients(lengths, decay):
    inputs = random_inputs(sum(lengths), decay)
    states = torch.randn(len(lengths), 4, 6, 5, requires_grad=True)
    sequences = itertools.starmap(DeltaInputs, zip(*(part.split(lengths) for part in inputs), strict=True))
    outputs, finals = zip(*map(by_transformers, sequences, states), strict=True)
    expected, found = (torch.cat(outputs), torch.stack(finals)), delta_rule(inputs, lengths, states)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    grads = [torch.randn_like(tensor) for tensor in found]
    ours, theirs = (torch.autograd.grad(results, [*inputs, states], grads) for results in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_step_advances_each_row_by_one_token():
    inputs, states = random_inputs(3), torch.randn(3, 4, 6, 5)
    expected = delta_rule(inputs, [1, 1, 1], states)
    torch.testing.assert_close((delta_rule_step(inputs, states), states), expected)


def test_the_gradient_of_a_fast_decay_keeps_its_digits():
    """Summed over the tokens, as for `A_log`."""
    inputs, states = random_inputs(200, decay=20.0), torch.zeros(1, 4, 6, 5)
    outputs = delta_rule(inputs, [200], states)[0], by_transformers(inputs, states[0])[0]
    grad = torch.randn_like(outputs[0])
    ours, exact = ((torch.autograd.grad(o, inputs.log_decay, grad)[0] * inputs.log_decay).sum(0) for o in outputs)
    assert (ours - exact).abs().max() < 1e-5 * exact.abs().max()

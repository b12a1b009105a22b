import numpy as np
import pytest
import torch

from megarl import InputError, Sample

from tiny import trajectory

COLUMNS = ("engine_log_probs", "old_log_probs", "reference_log_probs", "values", "advantages", "returns")


def test_each_segment_has_the_numbers_of_its_own_sampled_tokens():
    sampled = [1, 0, 1, 0, 0, 1, 0, 1, 1, 1]
    episode = trajectory([1], range(10, 20), sampled=sampled, restarts=(3, 6))
    episode = episode.with_fields(**dict.fromkeys(COLUMNS, episode.response[np.array(sampled, bool)]))
    segments = Sample.of(episode, mine=range(6), shared=0.5).segments()
    for name in COLUMNS:
        assert [segment.columns[name].tolist() for segment in segments] == [[10, 12], [15], [17, 18, 19]]
    assert [segment.columns["mine"].tolist() for segment in segments] == [[0, 1], [2], [3, 4, 5]]
    assert [segment.columns["shared"] for segment in segments] == [0.5] * 3


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_lists_arrays_and_tensors_give_the_same_sample(form):
    sample = Sample(form([1, 5]), form([7, 8, 9]), form([1, 0, 1]), advantages=form([0.5, -0.5]))
    assert (sample.prompt.dtype, sample.response.tolist(), sample.trained_tokens) == (np.int32, [7, 8, 9], 2)
    assert sample.with_columns(more=3).columns["more"] == 3 and list(sample.columns) == ["advantages"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": []}, "at least one token"),
        ({"prompt": "a text"}, "prompt must be a flat sequence of token ids"),
        ({"response": [[1, 2, 3]]}, "response must be a flat sequence"),
        ({"response": [1.5, 2, 3]}, "response must be a flat sequence"),
        ({"response": [2**32 + 1, 2, 3]}, "outside any vocabulary"),
        ({"response": [[1], 2]}, "cannot be read as an array"),
        ({"mask": [1, 1]}, r"mask has shape \(2,\), and its response has 3"),
        ({"mask": [1, 0.5, 0]}, "only 0 and 1"),
        ({"advantages": [1, 2]}, r"advantages has shape \(2,\), and its sample trains 3"),
        ({"mask": [1, 0, 1], "advantages": [1, 2, 3]}, r"shape \(3,\), and its sample trains 2"),
        ({"advantages": None}, "advantages must hold numbers"),
        ({"advantages": float("nan")}, "not finite"),
        ({"advantages": 1e39}, "not finite"),
        ({"weight": [1, 2, 3]}, "one finite number"),
        ({"bundle": [1]}, "bundle must be a number or a string"),
    ],
)
def test_a_malformed_sample_is_refused_with_its_fault(arguments, message):
    with pytest.raises(InputError, match=message):
        Sample(**{"prompt": [1], "response": [7, 8, 9]} | arguments)


@pytest.mark.parametrize("field", ["mask", "weight", "response"])
def test_a_field_cannot_be_given_as_a_column(field):
    with pytest.raises(InputError, match=f"{field} is a field"):
        Sample([1], [7, 8]).with_columns(**{field: 0.0})


def test_a_sample_keeps_its_tokens_when_the_callers_buffers_are_reused():
    tokens, mask = np.array([7, 8], np.int32), np.array([True, False])
    sample = Sample(tokens, tokens, mask)
    tokens[:], mask[:] = 3, True
    assert (sample.prompt.tolist(), sample.response.tolist(), sample.trained_tokens) == ([7, 8], [7, 8], 1)

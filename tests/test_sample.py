import numpy as np

from tiny import trajectory

PER_SAMPLED = (
    "engine_log_probs",
    "versions",
    "old_log_probs",
    "reference_log_probs",
    "values",
    "advantages",
    "returns",
)


def test_each_segment_has_the_numbers_of_its_own_sampled_tokens():
    sampled = [1, 0, 1, 0, 0, 1, 0, 1, 1, 1]
    episode = trajectory([1], range(10, 20), sampled=sampled, restarts=(3, 6))
    episode = episode.with_fields(**dict.fromkeys(PER_SAMPLED, episode.response[np.array(sampled, bool)]))
    for name in PER_SAMPLED:
        assert [getattr(own, name).tolist() for own in episode.segments()] == [[10, 12], [15], [17, 18, 19]]

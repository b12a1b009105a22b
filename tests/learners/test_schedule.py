import pytest

from megarl.config.schema import OptimizerConfig
from megarl.learners.schedule import learning_rate


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [8] * 6),
        ({"warmup_steps": 4}, [2, 4, 6, 8, 8, 8]),
        ({"warmup_share": 0.8}, [2, 4, 6, 8, 8, 8]),
        ({"warmup_steps": 8}, [1, 2, 3, 4, 5, 6]),
        ({"warmup_steps": 2, "decay": "linear"}, [4, 8, 8, 6, 4, 2]),
        ({"warmup_steps": 3, "decay": "cosine", "min_lr": 4}, [8 / 3, 16 / 3, 8, 8, 7, 5]),
    ],
)
def test_the_rate_follows_the_documented_formula(config, expected):
    assert [learning_rate(OptimizerConfig(lr=8, **config), step, 6) for step in range(1, 7)] == pytest.approx(expected)

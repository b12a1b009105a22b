"""Advantage estimators."""

import numpy as np
from numpy.typing import NDArray


def group_relative(rewards: NDArray[np.float64], scale_by_std: bool) -> NDArray[np.float64]:
    """GRPO's advantage for each member of one group, [members]."""
    if rewards.min() == rewards.max():  # exactly 0, where rounding in the mean would leave noise to be scaled up
        return np.zeros_like(rewards)
    centred: NDArray[np.float64] = rewards - rewards.mean()
    return centred / (rewards.std(ddof=1) + 1e-6) if scale_by_std else centred

"""Measure what computing a prompt once for its group gains in Qwen3.5's update, when prompts are long.

python benchmarks/shared_prompts.py [--prompt-tokens 1024] [--answer-tokens 128]

The model has random weights and four layers: three of Gated DeltaNet and one of attention, with Qwen3.5's head sizes.
Both cases train on the same group of 8 answers. They take turns, and each one's fastest update counts.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

import megarl

from measuring import UNSHARED, begin, clock, replaced, report, save_random_model

_SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_GROUP, _REPEATS = 8, 3


def compare(folder: Path, prompt_tokens: int, answer_tokens: int) -> None:
    vocab, random = save_random_model(folder, "qwen3_5_text", **_SIZES, **_HEADS), np.random.default_rng(0)
    prompt = random.integers(vocab, size=prompt_tokens)
    samples = [megarl.Sample(prompt, random.integers(vocab, size=answer_tokens)) for _ in range(_GROUP)]
    recipe = {
        "model": {"path": str(folder)},
        "data": {"max_prompt_tokens": prompt_tokens},
        "rollout": {"engine": "transformers", "max_response_tokens": answer_tokens},
        "actor": {"max_tokens_per_microbatch": prompt_tokens + _GROUP * answer_tokens},
    }
    with megarl.Session(recipe) as session:

        def update(patches: Mapping[str, Any]) -> tuple[float, float]:
            """Return the seconds that an update takes, and its gradient's norm."""
            with replaced(patches):
                begun = clock()
                session.forward_backward(samples, loss="cross_entropy")
                metrics = session.optim_step(lr=0.0)
                return clock() - begun, metrics["actor/grad_norm"]

        rounds = [(update({}), update(UNSHARED)) for _ in range(_REPEATS)]
    (shared, shared_norm), (unshared, unshared_norm) = map(min, zip(*rounds, strict=True))
    report("A prompt once for its group", f"{shared:.2f} s, off {unshared:.2f} s: {unshared / shared:.2f} x")
    if not math.isclose(shared_norm, unshared_norm, rel_tol=0.05 if torch.cuda.is_available() else 1e-4):
        sys.exit(f"turning that off changed the gradient's norm from {shared_norm} to {unshared_norm}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--answer-tokens", type=int, default=128)
    arguments = parser.parse_args()
    begin()
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch), arguments.prompt_tokens, arguments.answer_tokens)

"""GRPO, written on a session. It gives the weights of `megarl train` with the same prompts in the same order.

python examples/grpo.py quickstart prompts.jsonl runs/grpo [key=value ...]
"""

import json
import sys
from pathlib import Path

import numpy as np

import megarl
from megarl.rewards import score


def main(recipe: str, data: str, output: str, *overrides: str, prompts_per_step: int = 4) -> None:
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]  # each has `prompt` and `answer`
    with megarl.Session(recipe, *overrides) as session:
        for start in range(0, len(rows), prompts_per_step):
            batch, samples = rows[start : start + prompts_per_step], []
            for row, group in zip(batch, session.sample([row["prompt"] for row in batch]), strict=True):
                texts = [session.decode(answer.response) for answer in group]
                rewards = np.array(
                    [score(data_source="default", solution_str=t, ground_truth=row["answer"]) for t in texts]
                )
                advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
                samples += [megarl.Sample.of(t, advantages=a) for t, a in zip(group, advantages, strict=True)]
            session.forward_backward(samples, loss="ppo")
            metrics = session.optim_step()
            print(f"step {session.step}: gradient norm {metrics['actor/grad_norm']:.3f}")
        print("The trained model is in", session.export(output))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A loop of your own: sample several answers to each sum, and imitate the best one.

python examples/best_of_n.py runs/best_of_n [key=value ...]
"""

import random
import re
import sys

import megarl

RECIPE = {"model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "rollout": {"max_response_tokens": 16}}


def reward(answer: megarl.Trajectory, total: int) -> float:
    """Score 1 if the last number in the answer is right, less a little for each token."""
    numbers = re.findall(r"\d+", answer.last_words)
    return float(numbers[-1:] == [str(total)]) - 0.01 * len(answer.response)


def main(output: str, *overrides: str, steps: int = 8) -> None:
    draw = random.Random(0)
    with megarl.Session(RECIPE, *overrides) as session:
        for step in range(1, steps + 1):
            pairs = [(draw.randint(1, 9), draw.randint(1, 9)) for _ in range(4)]
            groups = session.sample([f"What is {a} + {b}?" for a, b in pairs], n=8)
            best, rewards = [], []
            for group, (a, b) in zip(groups, pairs, strict=True):
                scores = [reward(answer, a + b) for answer in group]
                best.append(megarl.Sample.of(group[scores.index(max(scores))]))
                rewards += scores
            session.forward_backward(best, loss="cross_entropy")
            metrics = session.optim_step(lr=2e-5)
            print(f"step {step}: reward {sum(rewards) / len(rewards):.2f}, loss {metrics['train/loss']:.3f}")
        print("The trained model is in", session.export(output))


if __name__ == "__main__":
    main(*sys.argv[1:])

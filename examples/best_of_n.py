"""A loop of your own: sample several answers to each sum, and imitate the best one.

python examples/best_of_n.py quickstart --output runs/best_of_n [key=value ...]
"""

import argparse
import random
import re

import megarl


def reward(answer: megarl.Trajectory, total: int) -> float:
    """Score 1 if the last number in the answer is right, less a little for each token."""
    numbers = re.findall(r"\d+", answer.last_words)
    return float(numbers[-1:] == [str(total)]) - 0.01 * len(answer.response)


def train(session: megarl.Session, steps: int) -> None:
    draw = random.Random(0)
    for step in range(1, steps + 1):
        pairs = [(draw.randint(1, 9), draw.randint(1, 9)) for _ in range(4)]
        groups = session.sample([f"What is {a} + {b}?" for a, b in pairs])
        best, rewards = [], []
        for group, (a, b) in zip(groups, pairs, strict=True):
            scores = [reward(answer, a + b) for answer in group]
            best.append(megarl.Sample.of(group[scores.index(max(scores))]))
            rewards += scores
        session.forward_backward(best, loss="cross_entropy")
        metrics = session.optim_step()
        print(f"step {step}: reward {sum(rewards) / len(rewards):.3f}, loss {metrics['train/loss']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--output", help="a new folder for the trained model")
    args = parser.parse_intermixed_args()
    with megarl.Session(args.recipe, *args.overrides) as session:
        train(session, args.steps)
        if args.output:
            print("The trained model is in", session.export(args.output))

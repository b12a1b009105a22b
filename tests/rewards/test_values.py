"""Properties of comparing by value: over spellings, real data, hostile input and votes."""

import json
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import pytest

from megarl.rewards import score
from megarl.rewards.scorers import evaluate
from megarl.trainer.logs.metrics import majority_reward

from tiny import trajectory

MARKS = [
    r"So $\boxed{@}$, in 2 steps.",
    r"\fbox{@}",
    "#### Step 1\nTake 7.\n#### @",
    "1. Take 7.\n2. Go on.\n\n**Final answer:** $@$",
    "Answer: @\nThat took 2 steps.",
    "From 7, the answer is @.",
    "<answer> @ </answer>",
]


def plain_spellings(value):
    sign, top, bottom = "-" if value < 0 else "", abs(value.numerator), value.denominator
    spellings = [
        f"{sign}{top}/{bottom}",
        rf"{sign}\frac{{{top}}}{{{bottom}}}",
        rf"\dfrac{{{sign}{3 * top}}}{{{3 * bottom}}}",
    ]
    if top > bottom > 1:
        spellings.append(rf"{sign}{top // bottom}\frac{{{top % bottom}}}{{{bottom}}}")
    if 10**9 % bottom == 0:
        decimal = Decimal(value.numerator) / bottom
        spellings += [f"{decimal:f}", f"{decimal:,f}", f"{decimal:.10f}", f"{decimal:e}"]
        spellings.append(f"{decimal:,.10f}".translate(str.maketrans(",.", ".,")))
    return spellings


def spellings(value):
    plain = plain_spellings(value)
    dressed = [rf"{plain[1]} \text{{ cm}}", f"x = {plain[1]}", plain[-1].replace("-", "\N{MINUS SIGN}")]
    return [*plain, *dressed, rf"\frac{{{value.numerator}}}{{\sqrt{{{value.denominator**2}}}}}"]


def test_every_spelling_of_a_value_earns_1_and_no_spelling_of_another_does():
    rng = random.Random(0)
    for _ in range(200):
        value = Fraction(rng.randint(-(10 ** rng.randint(1, 7)), 10**4) or 1, rng.choice([1, 1, 2, 3, 7, 8, 100]))
        others = {-value, value + 1, value * 10, value / 1000, Fraction(value.numerator), Fraction(value.denominator)}
        other = rng.choice(sorted(others - {value}))
        source, mark = rng.choice(["default", "gsm8k", "math"]), rng.choice(MARKS)
        truth, right, wrong = (rng.choice(found) for found in (plain_spellings(value), *map(spellings, (value, other))))
        if source == "math" and re.fullmatch(r"-?\d+,\d{4,}", truth):  # to `math`, a bare comma makes a list
            truth = truth.replace(",", "{,}")
        for answer, expected in ((right, 1), (wrong, 0), (f"{right} or {wrong}", 0), (f"{wrong} or {right}", 0)):
            reply = mark.replace("@", answer)
            assert score(data_source=source, solution_str=reply, ground_truth=truth) == expected, (source, reply, truth)


@pytest.mark.parametrize("source", ["default", "gsm8k", "math"])
def test_gsm8ks_own_solutions_are_right_and_wrong_for_any_other_number(gsm8k, source):
    solutions = [json.loads(line)["answer"] for line in (gsm8k / "original-test-200.jsonl").read_text().splitlines()]
    finals = [int(solution.rpartition("####")[2].replace(",", "")) for solution in solutions]
    for truths, expected in ((solutions, 200), (finals, 200), ([final + 1 for final in finals], 0)):
        rows = zip(solutions, truths, strict=True)
        assert (
            sum(score(data_source=source, solution_str=reply, ground_truth=truth) for reply, truth in rows) == expected
        )


@pytest.mark.parametrize(
    "reply",
    [
        r"\boxed{9^{9^{9^9}}}",
        "Answer: 9**9**9**9",
        r"\boxed{\{9^{9^9}, 1\}}",
        r"\boxed{(10^{9})!}",
        r"\boxed{((9^{999})^{999})^{999}}",
        r"\boxed{(x+y+1)^{5000}}",
        r"\boxed{\binom{1000000000}{500000000}}",
        r"\boxed{1e999999999}",
        r"\boxed{" + "(" * 200 + "1" + ")" * 200 + "}",
        r"\boxed{" + "x+" * 5000 + "1}",
        r"\boxed{" * 20_000,
        r"\boxed{1}" * 10_000,
        "Answer: " * 10_000,
        "#### " * 10_000,
        "Answer:" + " " * 100_000 + "x",
        "1," * 50_000,
        "1 or " * 20_000,
        "\n" * 100_000,
        "#### 1\nA\n" * 10_000,
        "Answer: 1\n" + "2\n" * 50_000,
        "Answer: " + "1 a, so " * 10_000,
    ],
    ids=lambda reply: repr(reply[:24]),
)
def test_a_reply_past_the_limits_is_wrong_at_once(reply):
    score(data_source="math", solution_str=r"\boxed{x^2}", ground_truth="4")  # imports math-verify
    started = time.process_time()
    for source, truth in (("math", "4"), ("default", "4"), ("default", "Paris"), ("multiple_choice", "B")):
        assert score(data_source=source, solution_str=reply, ground_truth=truth) == 0
    assert time.process_time() - started < 3


def test_an_expression_can_be_scored_off_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(score, data_source="default", solution_str=r"\boxed{\sqrt{49}}", ground_truth=7).result()


def test_plain_numbers_texts_and_the_check_of_truths_do_not_import_math_verify():
    rows = [("#### 3/4", "0,75"), ("It is x^2", 2), (r"\boxed{5 \text{ cm}}", 4), ("Paris", "Rome"), ("", r"\sqrt{2}")]
    script = (
        "import sys; from megarl.rewards import score\n"
        f"for reply, truth in {rows!r}: score(data_source='default', solution_str=reply, ground_truth=truth)\n"
        "assert 'math_verify' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("source", ["default", "math"])
@pytest.mark.parametrize("truth", ["0.25", "7"])
@pytest.mark.parametrize(
    "equal",
    [
        ["1/4", "0.25", r"\frac{2}{8}", r"25\%", "2^{-2}"],
        ["1,000", "1000.0", "10^3"],
        [r"2\sqrt{2}", r"\sqrt{8}"],
        ["(x+1)^2", "x^2 + 2x + 1"],
    ],
)
def test_equal_values_are_one_answer_in_a_vote(source, truth, equal):
    def vote(answer):
        return evaluate(data_source=source, solution_str=rf"\boxed{{{answer}}}", ground_truth=truth)["pred"]

    assert len(set(map(vote, equal))) == 1
    assert vote(equal[0]) != vote("3")


@pytest.mark.parametrize("equal", [["1/4", "0.25", r"\frac{2}{8}"], ["1,000", "1000", "1e3"], ["-2", "-2.0", "-4/2"]])
def test_a_users_own_answers_are_grouped_by_value_too(equal):
    votes = [*((answer, 1.0) for answer in equal), ("3", 0.0), ("3", 0.0)]
    assert majority_reward([trajectory([1], [2], reward=reward, answer=answer) for answer, reward in votes]) == 1


@pytest.mark.parametrize(
    ("source", "truth", "right", "wrong"),
    [
        ("default", r"\sqrt{2}", [r"\sqrt{2}", "2^{1/2}"], ["2"]),
        ("default", "x+1", ["x+1", "1+x"], ["x-1"]),
        ("default", "5 kg", ["5 kg", "5.0 kg"], ["5 g"]),
        ("default", "1, 2", ["1, 2", "1.0, 2"], ["2, 1", "1 or 2"]),
        ("gsm8k", "18", ["18", "18%"], ["1800%"]),
        ("math", "4:30 pm", ["4:30 pm", "4:30"], ["4:30 am", "2:15"]),
    ],
)
def test_right_answers_vote_together_and_no_wrong_one_votes_with_them(source, truth, right, wrong):
    def votes(answers):
        row = {"data_source": source, "ground_truth": truth}
        return {evaluate(**row, solution_str=f"Answer: {answer}")["pred"] for answer in answers}

    assert len(votes(right)) == 1
    assert not votes(right) & votes(wrong)

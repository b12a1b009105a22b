import pytest

from megarl.errors import InputError
from megarl.rewards import score

CASES = {
    "DigitalLearningGmbH/MATH-lighteval": [
        (r"so \boxed{\dfrac{\sqrt{2}}{2}}" + " and on" * 200, r"\frac{1}{\sqrt{2}}", 1),
        (r"\boxed{1} no, \boxed{(x+1)^2}", "x^2 + 2x + 1", 1),
        (r"\boxed{3} no, \boxed{4}", "3", 0),
        (r"\boxed{[1, 2)}", "[1,2]", 0),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        (r"The total is $1,234$.", 1234, 1),
        (r"\boxed{\frac{", "1", 0),
        (r"\boxed{7}", r"Adding them gives $\boxed{7}$, from 3 and 4.", 1),
    ],
    "aime2024": [
        ("3 cases.\nAnswer: $204$", "204", 1),
        ("**Answer:** 25", "025", 1),
        ("I give up", "204", 0),
        ("**Final Answer:**\n$$\n5\n$$", "5", 1),
        ("Answer: **5**", "5", 1),
        ("Not 4. Answer: The value is 5.", "5", 1),
    ],
    "numina_olympiads": [(r"\boxed{\{2, 1\}}", r"\{1, 2\}", 1)],
    "multiple_choice": [
        ("A is wrong. The answer is (C).", "C", 1),
        ("Answer: A\nNo wait. **Answer:** B", 1, 1),
        (r"answer: A, or rather \boxed{\text{D}}", "d", 1),
        ("The answer is B because 8 is even.\n\nOption A: 3, odd.", "B", 1),
        ("The answer is A since it is odd", "A", 1),
        ("b) Paris", "B", 1),
        ("A good question", "A", 0),
        ("The answer is I think B", "I", 0),
        ("A B C D", "A", 0),
    ],
    "searchR1_nq": [
        ("<answer>x</answer> <answer> The Eiffel  Tower. </answer>", {"target": ["tower", "Eiffel Tower"]}, 1),
        ("<answer>Eiffel Tower or Big Ben</answer>", {"target": ["Eiffel Tower"]}, 0),
    ],
    "exact_match": [("paris", "Paris", 1), ("the", "A", 0), ("", "?", 0), ("-5", "5", 0), ("1.5", "15", 0)],
}


@pytest.mark.parametrize(
    ("source", "solution", "truth", "expected"), [(s, *c) for s, cases in CASES.items() for c in cases]
)
def test_answers_are_judged_by_meaning(source, solution, truth, expected):
    assert score(data_source=source, solution_str=solution, ground_truth=truth) == expected


@pytest.mark.parametrize(
    ("source", "truth"),
    [
        ("multiple_choice", "Paris"),
        ("searchR1_nq", {"x": 1}),
        ("default", '{"text": [], "answer_start": []}'),
        ("math", "<think>2 + 2</think>"),
        ("code", "def check(candidate):\n    assert candidate()"),
        ("apps", '{"inputs": [1], "outputs": []}'),
    ],
)
def test_a_ground_truth_that_cannot_be_used_is_refused_even_with_no_answer(source, truth):
    with pytest.raises(InputError, match="ground truth"):
        score(data_source=source, solution_str="", ground_truth=truth)

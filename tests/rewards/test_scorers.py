import pytest

from megarl.errors import InputError
from megarl.rewards import score
from megarl.rewards.scorers import evaluate


@pytest.mark.parametrize(
    ("solution", "truth", "right", "marked"),
    [
        ("48 + 24 = 72\n#### 72", "72", 1, 1),
        ("#### 72\n" + "Checking 5 things. " * 40, "72", 1, 1),
        ("#### 1,234", "1234", 1, 1),
        ("#### 1234", "1,234", 1, 1),
        ("#### $18.00.", 18, 1, 1),
        ("#### -3", "-3", 1, 1),
        ("#### -3", "3", 0, 1),
        ("#### 5 or rather #### 6", "6", 1, 1),
        ("#### 5, not 6", "6", 0, 1),
        ("#### 720", "72", 0, 1),
        ("#### 72.5", "72", 0, 1),
        (r"So \boxed{\text{\$}\mathbf{1{,}234}} after 3 days", "1234", 1, 1),
        ("The answer is 72.", "72", 1, 0),
        ("It is 72 ####", "72", 1, 0),
        ("no idea", "72", 0, 0),
        ("", "0", 0, 0),
        ("#### 18", "She has 9 * 2 = 18.\n#### 18", 1, 1),
        ("9" * 10_000, "9", 0, 0),
    ],
)
def test_gsm8k_reports_format_apart_from_being_right(solution, truth, right, marked):
    result = evaluate(data_source="openai/gsm8k", solution_str=solution, ground_truth=truth)
    assert (result["score"], result["format"]) == (right, marked)


def test_equal_numbers_are_one_answer_in_a_vote():
    solutions = ["#### 1,200", "1200.0", "#### 12", "none"]
    first, second, other, none = (
        evaluate(data_source="gsm8k", solution_str=s, ground_truth=1)["pred"] for s in solutions
    )
    assert first == second != other and none is None


@pytest.mark.parametrize(
    ("solution", "expected"),
    [
        ("6", 1),
        ("4 + 2 = 6.", 1),
        ("6.0", 1),
        ("4,2,6", 1),
        ("12-6", 1),
        ("6 or 7", 0),
        ("16", 0),
        ("-6", 0),
        ("0.6", 0),
        ("", 0),
    ],
)
def test_a_sum_is_right_when_its_last_number_is(solution, expected):
    assert score(data_source="sums", solution_str=solution, ground_truth="6") == expected


@pytest.mark.parametrize(
    ("solution", "truth", "expected"),
    [
        ("It is 7", 7, 1),
        (" paris. ", "Paris", 1),
        (r"I say \boxed{New York}", "new york", 1),
        ("Not Paris", "Paris", 0),
    ],
)
def test_rows_without_a_source_are_scored_by_their_answer(solution, truth, expected):
    assert score(data_source="default", solution_str=solution, ground_truth=truth) == expected


@pytest.mark.parametrize(
    ("source", "truth", "message"),
    [("chess", "1", "no scorer is built in"), ("sums", None, "to score against"), ("sums", "six", "not a number")],
)
def test_what_cannot_be_scored_is_an_error_and_not_a_zero(source, truth, message):
    with pytest.raises(InputError, match=message):
        score(data_source=source, solution_str="1", ground_truth=truth)

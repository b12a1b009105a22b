import pytest

from megarl.rewards.grades import grade_in


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Lines (2-4) are right. Score: 4", 0.4),
        ("Score: 4 (steps (1-5) are right)", 0.4),
        ("It passes 3 (out of 5) tests. Score: 4", 0.4),
        ("Score: 4 (1-5 are right)", 0.4),
        ("Score: 4 (1-5)", 0.8),
        ("Score (1-5): 4", 0.8),
        ("Accuracy (1-5) score: 4", 0.8),
        ("On a scale of 1 to 5, score: 4", 0.8),
    ],
)
def test_a_range_is_a_scale_only_beside_the_grade_or_when_it_is_called_one(reply, expected):
    assert grade_in(reply, max_score=10) == pytest.approx(expected)


@pytest.mark.parametrize("reply", ["Score: 7, or 8", "Score: 7 (or maybe 8)", "Score: 7/10, perhaps 8/10"])
def test_two_grades_are_no_grade(reply):
    assert grade_in(reply, max_score=10) is None

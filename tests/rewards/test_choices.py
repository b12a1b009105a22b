import pytest

from megarl.errors import InputError
from megarl.rewards import score
from megarl.rewards.scorers import evaluate

CITIES = ["London", "Rome", "Paris", "Both A and B"]


def shown(choices, labels="ABCD"):
    return {"choices": choices, "choice_labels": list(labels)}


def rewarded(reply, extra_info=None, source="multiple_choice"):
    """The labels against which the reply earns 1."""
    labels = extra_info["choice_labels"] if extra_info else "ABCD"
    row = {"data_source": source, "solution_str": reply, "extra_info": extra_info}
    return "".join(label for label in labels if score(**row, ground_truth=label))


@pytest.mark.parametrize(
    "reply",
    [
        "\\boxed{v \\ll c}\nAnswer: C",
        "\\boxed{a = b}, so the answer is (C).",
        "Answer: C\n\nIt follows from \\boxed{E = mc^2}.",
        "\\boxed{B = 0}\n\\boxed{C}",
        r"\boxed{\textbf{(C)}\ 12}",
        r"\fbox{C}",
        "#### A. First idea\nIt fails.\n#### C",
        "<answer>c</answer>",
        "**Final answer:** **C**",
        "Answer: $C$",
        "The correct answer is:\n\nC) Paris",
        "The answer is C, not A.",
        "The answer is C (A is wrong).",
        "Answer: C. Vitamin D",
        "Answer: C. A dog",
        "The correct option is C.",
        "Option A: no. Option C is correct. Option D: no.",
        "A. London is wrong\nB. Rome is wrong\n\nI choose C.",
        "It is the capital.\n\n**C**",
        "C. Paris\n\nExplanation:\nA. London is in England.",
        '{"answer": "C"}',
        "Answer: C\n\nIncorrect answers:\nA) no\nB) no",
        "Answer: C\nA tempting answer is B.",
        "\\boxed{C}\nIn 1900 the answer is B.",
        "Answer: I think C",
        "Answer: I believe it is (C).",
        "Answer: C. E. coli",
        "Answer: C) B cells",
        "Answer: C. A. A. Milne",
    ],
)
def test_the_choice_that_is_marked_wins_over_the_working(reply):
    assert rewarded(reply) == "C"


@pytest.mark.parametrize(
    "reply",
    [
        r"\boxed{(A), (B), (C), (D)}",
        r"\boxed{A, B}",
        r"\boxed{ABCD}",
        r"\boxed{\text{A or B}}",
        r"\boxed{A} \boxed{B}",
        r"\boxed{A} or B",
        "Answer: A or B",
        "Answer: A and C",
        "Answer: A/B",
        "Answer: A. 5 J, B. 6 J",
        "Answer: a, b",
        "Answer: A. B. C. D.",
        "Answer: A\nAnswer: B",
        "The answer is B, or maybe C.",
        "The answer is either B or C.",
        "The answer is (A) London or (B) Rome.",
        "The answer is not A.",
        "İ",
        "A) London, B) Rome",
        "A. London\nB. Rome\nC. Paris\nD. Oslo",
        "Option A: London. Option B: Rome.",
        "Answer: A\nB\nC\nD",
        "Answer: (A)\n(B)",
        "Answer: A and also C",
        "Answer: A as well as C",
        "Answer: A, but C is also possible.",
        "Option 1: \\boxed{A}\nOption 2: \\boxed{B}",
    ],
)
def test_a_reply_that_picks_several_choices_or_none_earns_nothing(reply):
    assert rewarded(reply) == ""


@pytest.mark.parametrize("source", ["default", "multiple_choice"])
@pytest.mark.parametrize(
    ("truth", "extra_info", "label"),
    [
        ("C", shown(CITIES), "C"),
        ("(c)", shown(CITIES), "C"),
        ("<think>Not A.</think>C", shown(CITIES), "C"),
        (2, shown(CITIES), "C"),
        (0, shown(CITIES), "A"),
        ("2", shown(CITIES), "C"),
        ("Paris", shown(CITIES), "C"),
        ("Both A and B", shown(CITIES), "D"),
        ("2", shown(CITIES, "1234"), "2"),
        (1, shown(["0", "4", "1", "6"]), "B"),
        ("2", shown(["0", "4", "2", "6"]), "C"),
        ("6", shown(["0", "4", "2", "6"]), "D"),
        ("A", shown(["B", "A", "O", "AB"]), "A"),
        (11, shown(list("abcdefghijkl"), "ABCDEFGHIJKL"), "L"),
    ],
)
def test_a_truth_is_a_label_an_index_or_the_text_of_a_choice(source, truth, extra_info, label):
    row = {"data_source": source, "ground_truth": truth, "extra_info": extra_info}
    assert [shown for shown in extra_info["choice_labels"] if score(**row, solution_str=f"Answer: {shown}")] == [label]


@pytest.mark.parametrize(
    ("reply", "extra_info", "expected"),
    [
        ("Paris", shown(CITIES), "C"),
        ("The answer is paris, since it is the capital.", shown(CITIES), "C"),
        ("Answer: D. Both A and B", shown(CITIES), "D"),
        ("Answer: Both A and B", shown(CITIES), "D"),
        ("Answer: Paris or Rome", shown(CITIES), ""),
        (r"\boxed{\frac{1}{2}}", shown(["1", "0.5", "2", "4"]), "B"),
        ("Answer: B cells", shown(["B cells", "T cells", "Platelets", "None"]), "A"),
        ("Answer: aa", shown(["AA", "Aa", "aa"], "ABC"), "C"),
        ("Answer: Co", shown(["CO", "Co", "C2"], "ABC"), "B"),
        ("Answer: aA", shown(["AA", "Aa", "aa"], "ABC"), ""),
        ("The answer is A given the data.", shown(CITIES), "A"),
        ("Answer: A rather than B", shown(CITIES), "A"),
        ("Answer: A based on the map", shown(CITIES), "A"),
        ("Answer: 3. Paris", shown(CITIES, "1234"), "3"),
        ("Answer: 3 or 4", shown(CITIES, "1234"), ""),
        ("Answer: 3.5", shown(CITIES, "1234"), ""),
        ("1. Think of France.\n2. Name its capital.", shown(CITIES, "1234"), ""),
    ],
)
def test_a_reply_may_give_the_text_of_a_choice_that_the_row_shows(reply, extra_info, expected):
    assert rewarded(reply, extra_info, "default") == expected


@pytest.mark.parametrize(
    ("truth", "extra_info", "message"),
    [
        ("2", shown(["2", "4", "6", "8"]), "could be choice C, counted from 0, or the text of choice A"),
        (2, shown([2, 4, 6, 8]), "could be choice C"),
        ("E", shown(CITIES), "not one of the labels A, B, C, D"),
        (4, shown(CITIES), "an index from 0 to 3"),
        (4, shown(CITIES), "seems to count from 1: rewrite the ground truth of every row as a letter"),
        ("3.0", shown(CITIES[:3], "ABC"), "Do not just drop this row"),
        ("Oslo", shown(CITIES), "the text of a choice"),
        ("A or B", shown(CITIES), "not one of the labels"),
        ("A", shown(CITIES, "AB"), "same length"),
    ],
)
def test_a_truth_that_names_no_one_choice_is_refused_even_with_no_answer(truth, extra_info, message):
    with pytest.raises(InputError, match=message):
        evaluate(data_source="default", solution_str="", ground_truth=truth, extra_info=extra_info)


@pytest.mark.parametrize("choices", [CITIES, {"text": CITIES}, "London|Rome", None])
def test_a_users_own_choices_change_nothing(choices):
    assert score(data_source="default", solution_str="2", ground_truth=2, extra_info={"choices": choices}) == 1

"""The answer that a reply marks is found in its usual spellings, and all of it is compared."""

import pytest

from megarl.rewards import score

BY_VALUE = ["default", "gsm8k", "math"]


def scores(reply, truth, sources=BY_VALUE):
    return {score(data_source=source, solution_str=reply, ground_truth=truth) for source in sources}


@pytest.mark.parametrize(
    "marked",
    [
        r"\boxed{18}",
        r"\boxed {18}",
        r"$\boxed 18$",
        r"\fbox{18}",
        r"\[ \boxed{\$18.00} \]",
        r"\boxed{18 \text{ dollars}}",
        r"\boxed{\textbf{18}}",
        r"\boxed{18\,\mathrm{cm}^2}",
        r"\boxed{18 \text{ km/h}}",
        r"\boxed{18^\circ}",
        r"\boxed{18^{\circ}\text{C}}",
        r"\boxed{x = 18}",
        r"\boxed{9 \times 2 = 18}",
        r"\boxed{\text{The answer is } 18}",
        r"\boxed{\frac{36}{2}}",
        r"\boxed{2(9)}",
        r"\boxed{18} and so \boxed{18.0}",
        "#### 18",
        "####18",
        "####\n18",
        "#### 18 eggs",
        "#### **18**",
        "#### 18m",
        "#### Final Answer\n18",
        "### Final Answer:\n\n**18**",
        "#### Answer: 18",
        "Answer: 18",
        "Answer: <18>",
        "**Final Answer:**\n\n> **18 eggs**",
        r"\boxed{\color{red}{18^{\text{th}}}}",
        "ANSWER: $18",
        "Answer - 18",
        "**Answer**: 18 €",
        "**Final answer:** 18",
        "**Final Answer: 18**",
        "**Final Answer**\n$$\n18\n$$",
        "Answer (in dollars): 18",
        "Answer: 18 (9 x 2)",
        "Final answer: 18 dollars for 9 eggs",
        "The answer is 18.",
        "The answer is 18!",
        "The answer is: **18**",
        r"So the final answer is \(18\). I hope it is correct.",
        "The answer is 18, not 20.",
        "The answer is 18 because 9 and 9 make that.",
        "<answer>18</answer>",
        "<answer>\n$18$\n</answer>",
        r"<answer>It is 9 * 2, so \boxed{18}.</answer>",
        "<|begin_of_box|>18<|end_of_box|>",
        '{"steps": 3, "answer": 18}',
        '{"final_answer": "18"}',
        "答案是 18。",
    ],
)
def test_a_marked_answer_beats_the_numbers_around_it(marked):
    reply = f"She has 16 - 7 = 9 eggs.\n{marked}\nThat took 3 steps."
    assert scores(reply, "18") == {1}
    assert scores(reply, "3") == scores(reply, "9") == {0}


@pytest.mark.parametrize(
    ("reply", "truth"),
    [
        (r"\boxed{\frac{3}{4}}", 4),
        (r"\boxed{\frac{3}{4}}", 3),
        ("#### 4/5", 4),
        ("#### 4/5", 5),
        ("Answer: 4 1/2", 4),
        (r"\boxed{\sqrt{2}}", 2),
        (r"\boxed{x^2}", 2),
        (r"\boxed{2\pi}", 2),
        (r"\boxed{2t}", 2),
        (r"\boxed{2ab}", 2),
        (r"\boxed{\frac{1}{2}at^2}", 0.5),
        ("Answer: 2 (x + 1)", 2),
        (r"\boxed{2 + 3i}", 2),
        (r"\boxed{2^{3}}", 3),
        (r"\boxed{\log 2}", 2),
        (r"\boxed{\pm 2}", 2),
        (r"\boxed{x > 2}", 2),
        (r"\boxed{(1, 2)}", 2),
        (r"\boxed{5!}", 5),
        (r"\boxed{2(3)}", 5),
        (r"\boxed{3:4}", 4),
        (r"\boxed{\text{not } 4}", 4),
        (r"\boxed{3 \text{ hours } 20 \text{ minutes}}", 3),
        (r"\boxed{2 \times 10^{-9}}", 0),
        (r"\boxed{10^{-8}}", "0.0000001"),
        ("#### 3.0000001", 3),
        ("#### 12345678901234567891", "12345678901234567890"),
        ("#### 5 million", 5),
        ("#### √2", 2),
        ("#### 2²", 2),
        ("The answer is sqrt(2).", 2),
        ("The answer is 2x.", 2),
        ("The answer is not 4.", 4),
        ("The answer is minus 4.", 4),
        ("Answer: half of 4", 4),
        ("The answer is at least 4.", 4),
        ("The answer is 4 or more.", 4),
        ("We got 4.\nAnswer: unknown", 4),
        (r"So it is $\frac{3}{4}$.", 4),
        ("So it is 3/4.", 4),
        (r"So it is $\sqrt{2}$.", 2),
        ("So it is x^2", 2),
        ("#### 1800%", 18),
        (r"\boxed{200\%}", 2),
        ("Answer: 2024-01-05", 2018),
        ("Answer: 12/4/2000", 0.0015),
        ("Answer: 12 March 1990", 12),
        ("Answer: 12 March 1990", 1990),
        ("Answer: 12th of March, 1990", 12),
        ("The answer is 2 hours 30 minutes.", 2),
        ("The answer is 2 hours 30 minutes.", 30),
        ("Answer: He is 5 ft 3 in tall.", 3),
        ("so x = \N{EN DASH}5", 5),
        ("It falls to \N{NON-BREAKING HYPHEN}5.", 5),
        (r"So it is 0.\overline{3}", 3),
    ],
)
def test_a_part_of_the_answer_is_not_the_answer(reply, truth):
    assert scores(reply, truth) == {0}


@pytest.mark.parametrize(
    ("reply", "truth"),
    [
        (r"\boxed{\frac{1}{2}}", 0.5),
        (r"\boxed{0.5}", r"\frac{1}{2}"),
        ("#### 6/8", "3/4"),
        ("Answer: 2 1/2", 2.5),
        ("Answer: 2½", 2.5),
        (r"\boxed{\sqrt{16}}", 4),
        (r"\boxed{2^{10}}", "1,024"),
        (r"\boxed{1.5 \times 10^{-7}}", 1.5e-7),
        (r"\boxed{0.333333}", "1/3"),
        (r"\boxed{12.5\%}", 12.5),
        (r"\boxed{12.5\%}", 0.125),
        ("The answer is 50 percent.", "50%"),
        ("#### 1.5 million", 1_500_000),
        ("Answer: seven", 7),
        ("#### 0.3", 0.1 + 0.2),
        (r"\boxed{\frac{1}{2} \text{ or } 0.5}", 0.5),
        ("So it is 3/4.", 0.75),
        ("She saved 0.60 or 60%.", 60),
        ("The answer is <<2*4=8>>8.", 8),
        ("The area is 12 cm^2.", 12),
        ("On day 3, 12 remain", 12),
        ("Answer: She has 9 eggs, so she makes **$18** in 1 day.", 18),
        ("Answer: 9 eggs * $2 = $18", 18),
        (r"\boxed{0.\overline{3}}", r"\frac13"),
        (r"\boxed{-1.1\overline{6}}", "-7/6"),
        ("Answer: 3/11", r"0.\overline{27}"),
        ("so x = \N{EN DASH}5", -5),
        ("#### 200%", 200),
        ("#### 150%", 1.5),
        ("The price rose from 4 to 5.", 5),
    ],
)
def test_equal_values_are_equal_however_they_are_written(reply, truth):
    assert scores(reply, truth) == {1}


@pytest.mark.parametrize(
    "reply",
    [
        "4 or 5",
        "It could be 3, 4, or 5.",
        "4, 5",
        "3 4 5",
        r"\boxed{4, 5}",
        r"\boxed{4,5}",
        r"\boxed{4 \quad 5}",
        r"\boxed{4 \text{ or } 5}",
        r"\boxed{4 \text{ apples, or maybe 5}}",
        r"\boxed{\{4, 5\}}",
        r"\boxed{x = 4 \text{ or } x = 5}",
        r"$\boxed{4}$ or $\boxed{5}$",
        "\\boxed{4}\n\\boxed{5}",
        r"\boxed{4} (or maybe 5)",
        r"It is \boxed{4} or it is \boxed{5}",
        r"The answer is 4 or \boxed{5}",
        "Possible answers: 4, 5",
        "#### 4 or 5",
        "#### 4; 5",
        "#### 4\n#### 5",
        "#### 4 #### 5",
        "Answer: either 4 or 5",
        "Answer: 4 (or 5)",
        "Answer: 4\nAnswer: 5",
        "Answer:\n- 4\n- 5",
        "The answer is 4 and 5.",
        "The answer is between 4 and 5.",
        "The answer is 4. Or maybe 5.",
        "The answer is 4, but it could also be 5.",
        "The answer is 4 or the answer is 5.",
        "<answer>4\n5</answer>",
        "<answer>4</answer> or <answer>5</answer>",
        "1. \\boxed{3}\n2. \\boxed{4}\n3. \\boxed{5}",
        "a) $\\boxed{4}$\nb) $\\boxed{5}$",
        "Option 1: \\boxed{4}\nOption 2: \\boxed{5}",
        "**Guess A:** \\boxed{4}\n**Guess B:** \\boxed{5}",
        r"\boxed{4} is possible, and so is \boxed{5}",
        r"\boxed{4}. Another possibility is \boxed{5}.",
        r"\boxed{4} or the answer is 5",
        "It is between 4 and 5.",
        "It costs between $4 and $5.",
        "It is 4-5.",
        "It takes 4\N{EN DASH}5 days.",
        "It takes 4 to 5 days.",
        r"\boxed{4 \text{ or more}}",
        r"\boxed{4 \text{ days or fewer}}",
        r"\boxed{\text{at least } 4}",
        r"\boxed{4=5}",
        "#### 4 = 5",
        r"\boxed{x = 4 = 5}",
        "Answer: 4\n5\n6",
        "Answer: 4. 5. 6.",
        "#### 4\n\n5",
        "3\n4\n5",
        "The answer is 4, though 5 is also possible.",
        "The answer is 4. However, 5 also works.",
        "\\boxed{4}\nBut 5 could be right too.",
    ],
)
def test_a_reply_that_lists_several_answers_earns_nothing(reply):
    assert scores(reply, 4) == scores(reply, 5) == scores(reply, 9) == scores(reply, 20) == {0}


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("#### Step 1\nAdd 3 and 4 to get 7.", 7, 1),
        ("#### 1. Add them\n3 + 4\n#### 2. Report it\nThat makes 7.", 7, 2),
        ("#### 3 ways to see it\nAll give 7.", 7, 3),
        ("\\boxed{7}\n\n#### Check 2\nIt holds.", 7, 2),
        ("It comes to 7.\n#### Step 2", 7, 2),
        ("#### 1.\nIt comes to 7.", 7, 1),
        ("##### 1\nIt comes to 7.", 7, 1),
        ("There are **3** boxes and 4 bags, 7 in all.", 7, 3),
        ("1. Add them to get 7.\n2. Report it.", 7, 2),
        ("Answer: First take 3 apples.\nAdd 4, to get 7.", 7, 3),
        ("Answer:\n1. Take 3.\n2. Add 4, to get 7.", 7, 1),
        ("\\boxed{7}\nLet us check the answer: 7 - 4 = 3", 7, 3),
        ("If the answer is 3, it fails. So we get 7.", 7, 3),
        ("\\boxed{7}\nThe answer is correct, as 7 - 4 = 3.", 7, 3),
        ("First \\boxed{3}, and then we add 4.\nAnswer: 7", 7, 3),
        ("The answer is 3. No, wait. It is \\boxed{7}", 7, 3),
        ("\\boxed{7}\n\nAlternatively, 3 can be added to 4.", 7, 3),
        ("I will put it in \\boxed{}. It is 7.", 7, 0),
        ("\\boxed{18}\n\nNote that if each egg were $3, the answer would be 27.", 18, 27),
        ("The answer is 18. If each egg were $3, the answer would be 27.", 18, 27),
        ("\\boxed{18}\n\nA common wrong answer is 20.", 18, 20),
        ("<answer>18</answer>\nWith tax, the answer is 20.", 18, 20),
        ("#### 18\n\nQuestion: What is 4 * 5?\nAnswer: 20", 18, 20),
        ("She has \\boxed{9}.\nFinal answer: 18", 18, 9),
        ("She has \\boxed{9}.\nSo the final answer is 18.", 18, 9),
        ("Each correct answer is worth 5 points. He got 9 right, so he gets 45 points.", 45, 5),
        ("Each correct answer: 5 points\nEach wrong answer: 1 point\nTotal = 9*5 - 1 = 44", 44, 1),
        ("Correct answers: 12\nWrong answers: 3\nSo his score is 45.", 45, 12),
        ("Answer: 3 boxes hold 6 each, so there are 18 in all.", 18, 3),
        ("Answer: 3 boxes of 6, giving 18.", 18, 3),
        ("Answer: 3 boxes hold 18 eggs.", 18, 3),
        ("The answer is 18, so 3 are left.", 18, 3),
        ("The answer is 18 and I used 3 steps.", 18, 3),
        ("The answer is 18 hours, 3 more than before.", 18, 3),
        ("The answer is 5. Wait, that's wrong. Recomputing, I get 7.", 7, 5),
        ("\\boxed{5}\nOops, I forgot 2. The answer is 7.", 7, 5),
        ("The answer is 7. Wait, let me check: 7 - 2 = 5.", 7, 5),
        ("#### 2023\nSales were 18.", 18, 2023),
        ("#### 1\nAdd.\n#### 2\nThe total is 18.", 18, 2),
        ("2000 + 23\n#### 2023\nThat took 1 step.", 2023, 1),
        ("#### 18\nShe sells 9 eggs at $2.", 18, 2),
    ],
)
def test_the_working_is_not_taken_for_the_answer(reply, right, wrong):
    assert (scores(reply, right), scores(reply, wrong)) == ({1}, {0})


@pytest.mark.parametrize(
    ("reply", "truth", "expected"),
    [
        (r"\boxed{\{2, 1\}}", r"\{1, 2\}", 1),
        (r"\boxed{2, 1}", r"\{1, 2\}", 1),
        (r"\boxed{1, 2, 3}", r"\{1, 2\}", 0),
        (r"\boxed{1}", r"\{1, 2\}", 0),
        (r"$\boxed{1}$ and $\boxed{-2}$", "1, -2", 1),
        (r"\boxed{x = 2 \text{ or } x = -2}", r"\pm 2", 1),
        ("The answer is x = 3 or x = 1.", "x = 1 or x = 3", 1),
        (r"\boxed{\left( 3, \frac{1}{2} \right)}", "(3, 0.5)", 1),
        (r"\boxed{(2, 1)}", "(1, 2)", 0),
        ("Answer: 1 or 2", "(1, 2)", 0),
        (r"\boxed{(-\infty, 1] \cup (2, \infty)}", r"(2,\infty) \cup (-\infty,1]", 1),
        (r"\boxed{[1, 2)}", "[1, 2]", 0),
        (r"\boxed{1 + 2x + x^2}", "(x+1)^2", 1),
        (r"Answer: $\frac{\sqrt{2}}{2}$", r"\frac{1}{\sqrt{2}}", 1),
        (r"So we get $2\sqrt{2}$.", r"\sqrt{8}", 1),
        (r"\boxed{y = 3 + 2x}", "y = 2x + 3", 1),
        (r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", 1),
        (r"\boxed{\begin{pmatrix} 2 \\ 0.5 \end{pmatrix}}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", 0),
        (r"\boxed{\text{June 4}}", r"\text{July 4}", 0),
        ("The answer is east.", r"\text{East}", 1),
        ("Answer: [3, 2, 1]", "[1, 2, 3]", 0),
        (r"\boxed{5.0}", r"5 \text{ cm}", 1),
    ],
)
def test_a_truth_may_be_a_formula_or_have_several_values(reply, truth, expected):
    assert scores(reply, truth, ["default", "math"]) == {expected}


@pytest.mark.parametrize(
    ("reply", "truth", "expected"),
    [
        ("Bob", ["Bob", "Robert"], 1),
        ("The answer is Robert.", ["Bob", "Robert"], 1),
        ("Bob or Bill", ["Bob", "Robert"], 0),
        ("Rob", ["Bob", "Robert"], 0),
        ("#### 4.0", ["four", 4], 1),
        ("NYC", {"target": ["New York", "NYC"]}, 1),
        ("[3, 1]", [3, 1], 1),
        ("#### Step 1\nThink.\n\n**Final answer:** Paris", "Paris", 1),
        ("#### Paris\nIt is not the capital, Rome is.", "Paris", 0),
        ("I think so.\n#### Paris", "Paris", 1),
        (r"\boxed{\text{Paris}}. I hope the answer is useful.", "Paris", 1),
        ('The answer is "St. Louis".', "St. Louis", 1),
        ("Answer: Paris, because it is the capital.", "Paris", 1),
        ("<answer>**Paris**</answer>", "Paris", 1),
        ("Answer: Paris or London", "Paris", 0),
        ("Answer: Paris. Or maybe London.", "Paris", 0),
        (r"\boxed{London} or \boxed{Paris}", "Paris", 0),
        ("The answer is (B).", "B", 1),
        ("Answer: 2020-05-01", "2020-01-05", 0),
        ("Answer: 1:10", "3:30", 0),
        ("Answer: silent", "listen", 0),
        ("Answer: June 4", "July 4", 0),
        ("Answer: 5 km", "5 cm", 0),
        ("Answer: 3, 2, 1", "1, 2, 3", 0),
        ("Answer: 1,2,3", "1, 2, 3", 1),
        ("Answer: Paris. London. Rome.", "Paris", 0),
        ("Answer: Paris\nNew York", "Paris", 0),
        ("Answer: Paris, though Rome is also possible.", "Paris", 0),
        ("Answer: Paris. It is the capital.", "Paris", 1),
        ("Answer: Paris\nThanks.", "Paris", 1),
        ("Answer: Paris\n\n**Background**\nIt is the capital.", "Paris", 1),
        ("Answer: St. Louis. It has the arch.", "St. Louis", 1),
        ("\\boxed{Paris}\nA student's answer: Rome", "Paris", 1),
        ("Answer: C#", "C", 0),
        ("Answer: C++", "C", 0),
        ("Answer: B♭", "B", 0),
    ],
)
def test_any_other_truth_is_compared_as_text(reply, truth, expected):
    assert scores(reply, truth, ["default"]) == {expected}


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        ("2,3", ["2.3", "2,3", "2,30", "23/10"], ["23", "2", "3", "2 or 3"]),
        ("3,5", ["3.5", "3,5", "7/2"], ["35", "5"]),
        ("-0,125", ["-0.125", "-0,125", "-1/8"], ["-125", "0.125"]),
        ("1.234,5", ["1234.5", "1,234.5", "1.234,5", "1234,5"], ["1.2345", "12345", "5"]),
        ("1.234.567", ["1234567", "1,234,567"], ["1.234", "567"]),
        ("1 234,5", ["1234.5"], ["234.5"]),
        ("1,234", ["1234", "1,234", "1,234.0"], ["1.234", "234", "1", "1, 234"]),
        ("1.234", ["1.234"], ["1234", "1,234"]),
    ],
)
@pytest.mark.parametrize("form", ["{}", "It is {}.", "#### {}", r"\boxed{{{}}}"])
def test_a_truth_is_read_with_the_decimal_mark_that_it_was_written_with(truth, right, wrong, form):
    for answer in right + wrong:
        sources = ["default", "gsm8k"] if " " in answer else [*BY_VALUE, "sums"]
        if truth in ("2,3", "3,5") and "math" in sources:  # to `math` these are lists
            sources.remove("math")
            assert scores(form.format(answer), truth, ["math"]) == {answer == truth}, answer
        assert scores(form.format(answer), truth, sources) == {answer in right}, answer


@pytest.mark.parametrize(
    ("reply", "truth", "expected"),
    [
        ("Yes", True, 1),
        ("Answer: Yes, it is.", "yes", 1),
        ("No. There is no such thing.", False, 1),
        ("No, it is not.", True, 0),
        ("Yes, or no.", True, 0),
        ("Yes. No.", "yes", 0),
        ("No idea.", False, 0),
        ("<answer>4</answer><answer>5</answer>", 5, 0),
        ("<answer>Rome</answer> <answer>Paris</answer>", "Paris", 0),
        ("#### 2 apples each\nSo 3 * 2 = 6.", 6, 1),
        ("#### 6 apples\nI hope that helps.", 6, 1),
    ],
)
def test_yes_and_no_adjacent_tags_and_headings_with_a_number(reply, truth, expected):
    assert score(data_source="default", solution_str=reply, ground_truth=truth) == expected


@pytest.mark.parametrize(
    ("answer", "truth", "expected"),
    [
        ("1.2", "1,2", 0),
        ("-2.1", "-2,1", 0),
        ("1, -2", "-2,1", 1),
        ("2,1", "1,2", 1),
        ("2,7", "(2,7)", 1),
        ("1,000", "1, 0", 0),
        ("1.2", "1{,}2", 1),
        ("100, 200", "100,200", 1),
        ("100200", "100,200", 1),
        ("100,200", "100, 200", 1),
        (r"4:30 \text{ a.m.}", r"4:30 \text{ p.m.}", 0),
        (r"4:30 \text{ PM}", r"4:30 \text{ p.m.}", 1),
        (r"5 \text{ km}", r"5 \text{ cm}", 0),
        ("2g + 2m", "2m + 2g", 1),
        ("2:15", "4:30", 0),
        ("04:30", "4:30", 1),
        ("52_9", "52_8", 0),
        ("52_{8}", "52_8", 1),
    ],
)
def test_math_tells_lists_times_units_and_bases_apart(answer, truth, expected):
    assert scores(rf"\boxed{{{answer}}}", truth, ["math"]) == {expected}


@pytest.mark.parametrize(
    "truth",
    [
        "2+2=4\n#### 4\nThe answer is: 4",
        "It is 2 + 2.\nThe answer is: 4",
        "<think>Is it \\boxed{2}?</think>\n4",
        "<think>2 + 2</think> <answer>4</answer>",
        '["4", "4.0"]',
    ],
)
def test_a_truth_may_be_a_worked_solution(truth):
    assert (scores("#### 4", truth), scores("#### 2", truth)) == ({1}, {0})


@pytest.mark.parametrize(
    "truth",
    [
        '["Bob", "Ann"]',
        "['Bob', 'Ann']",
        "['Bob' 'Ann']",
        """["O'Neil", 'Ann']""",
        {"text": ["Ann"], "answer_start": [0]},
        '{"text": ["Ann"], "answer_start": [0]}',
        "<think>Not Eve.</think>Ann",
    ],
)
def test_accepted_answers_are_read_from_the_text_of_a_list_or_a_squad_record(truth):
    sources = ["default", "exact_match"]
    assert (scores("Ann", truth, sources), scores("Eve", truth, sources)) == ({1}, {0})


def test_the_text_of_a_list_may_itself_be_the_answer():
    assert scores("Answer: 1", "[1, 2]", ["default", "math"]) == {0}
    assert scores('["a", "b"]', '["a", "b"]', ["default"]) == scores('["a"]', '["a"]', ["default"]) == {1}

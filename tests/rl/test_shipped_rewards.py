import re
from decimal import Decimal

import numpy as np
import pytest

from twinpass.rl.rewards import exact_match, number_match, regex_match


def chat(text):
    return [{"role": "assistant", "content": text}]


RIGHT_NUMBERS = [
    ("It costs 1,000.", "1000"),
    ("1000", "1,000"),
    ("The total is 72 clips, altogether.", 72),
    ("So it falls to -3", "-3"),
    ("It is \N{MINUS SIGN}3 degrees", -3),
    ("He loses -$1,234.50", -1234.5),
    ("$29.00", 29),
    ("007", "7"),
    ("+4", 4),
    (".5", "1/2"),
    ("Let me see...5", 5),
    ("1e3", 1000),
    ("50%", "50"),
    ("答案是42。", 42),
    ("3 bottles of H2O", 3),
    ("1,2,3", 3),
    ("2+40=42\n#### 42", "Ann has 40, and gets 2.\n40+2=<<40+2=42>>42\n#### 42"),
    ("#### 42\nThat is 1 more than before.", 42),
    ("#### Step 1\nWe get 42", 42),
    ("#### Step 1: we get 42", 42),
    (r"\boxed{41}? No: \boxed{42}, in 2 steps", 42),
    (r"$\boxed{-\frac{1}{2}}$", -0.5),
    (r"\boxed{\dfrac12}", r"\frac{2}{4}"),
    (r"\boxed{1{,}000}", 1000),
    (r"\boxed{10,\!000}", 10000),
    (r"\boxed{x = 5}", 5),
    (r"\boxed{12 \text{ cm}^2}", 12),
    (r"\boxed{\$18}", r"So she makes $\boxed{18}$ in 1 day."),
    ("<reasoning>1+1</reasoning><answer>\n2\n</answer> in 1 step", 2),
    (r"<answer>1+1 is \boxed{2}</answer>", 2),
    ("<think>Is it \\boxed{3}?</think>It is 4.", 4),
    ("The answer is 72, after 3 days.", 72),
    ("The answer is 5 + 3 = 8.", 8),
    ("The answer is 8 because 8 - 3 = 5.", 8),
    ("The answer is 8. x = 5 gave it.", 8),
    ("<answer>It is -3</answer>", -3),
    ("**Final Answer:** 17 apples in 2 bags", 17),
    ("**Answer**:\n17 apples in 2 bags", 17),
    ("Answer: add 3 and 4 to get\nthe sum.\nThe answer is 7", 7),
    ("1/3", 1 / 3),
    ("0.1", np.float64(0.1)),
    ("2.50", Decimal("2.5")),
    ("4", ["3", "4"]),
    ("4", chat("2 + 2 makes 4. The answer is 4.")),
    ("0", 0),
    ("To find what the answer is, add 9 and 9.\nShe has 18.", 18),
    ("The answer is found by adding 9 and 9.\nShe has 18.", 18),
    ("If the answer is 9, she is short.\nShe has 18.", 18),
    ("The answer is 18.\nTo check that the answer is right, halve it: 9.", 18),
    ("The answer is equal to .5, after 3 steps", 0.5),
    (r"\boxed{- 5}", -5),
    (r"\boxed{x = - \frac{1}{2}}", -0.5),
    ("The answer is minus 5.", -5),
    ("It has:\n- 5 apples", 5),
    ("1 1/2", "3/2"),
    (r"\boxed{-1\frac{1}{2}}", -1.5),
    ("about $1.5 million", 1_500_000),
    (r"\boxed{f(1, 2) = 3 + 4 = 7}", 7),
    (r"\boxed{x \approx 3.14}", 3.14),
    (r"\boxed{90^\circ}", 90),
    (r"\boxed{50\%}", 50),
    (r"\boxed{9.8\,\mathrm{m/s^2}}", "9.8 m/s²"),
    (r"\boxed{\textbf{(B)}\ 5}", "5cm"),
    ("<answer>She earns **$5** a day.</answer>", 5),
    ("The answer is 3!", 3),
    ("so x -> <b>5</b>", 5),
    ("40+2=<<40+2=42>>42", 42),
    ("Since y = 2, x = 5", 5),
    ("0.1", np.float32(0.1)),
]
WRONG_NUMBERS = [
    ("3", -3),
    ("-3", 3),
    ("42 or 43", 42),
    ("142", 42),
    ("4.2", 42),
    ("1,000", 0),
    ("1,5", 15),
    ("100000000000000000001", 10**20),
    (r"\boxed{41}, though it might be 42", 42),
    (r"\boxed{41, 42}", 42),
    (r"\boxed{2\sqrt{x}}", 2),
    (r"\boxed{2\pi}", 2),
    (r"\boxed{2^3}", 2),
    (r"\boxed{2x}", 2),
    (r"\boxed{n + 2}", 2),
    (r"\boxed{1\frac{1}{2}}", 5.5),
    (r"\boxed{- 5}", 5),
    (r"\boxed{3!}", 3),
    (r"\boxed{5 i}", 5),
    (r"\boxed{2 a}", 2),
    (r"\boxed{2\theta}", 2),
    (r"\boxed{2θ}", 2),
    (r"\boxed{|5|x}", 5),
    (r"\boxed{0.\overline{3}}", 3),
    (r"\boxed{[5, \infty)}", 5),
    (r"\boxed{-(5)}", 5),
    (r"\boxed{x=1, y=7}", 7),
    (r"\boxed{41 \text{ or } x = 42}", 42),
    ("The answer is x = 1, y = 7", 1),
    ("Answer: not 3 but 4", 3),
    ("5 - 3", -3),
    (r"\boxed{42", 42),
    ("<think>It is 42", 42),
    ("1/0", 1),
    ("no idea", 0),
    ("", 0),
    pytest.param("9" * 50_000, 9, id="endless digits"),
    pytest.param("The answer is " + "1 + " * 20_000, 2, id="endless sum"),
    ("1e999999999", 1),
]


@pytest.mark.parametrize(("text", "answer"), RIGHT_NUMBERS)
def test_number_match_finds_the_final_number(text, answer):
    assert number_match([text, chat(text)], answer=[answer, answer]) == [1, 1]


@pytest.mark.parametrize(("text", "answer"), WRONG_NUMBERS)
def test_number_match_pays_for_no_other_number(text, answer):
    assert number_match([text], answer=[answer]) == [0]


@pytest.mark.parametrize("frame", [r"\boxed{%s}", "<answer>%s</answer>", "#### %s", "The answer is %s.", "So it is %s"])
def test_a_number_within_a_formula_a_bound_or_a_choice_is_not_the_answer(frame):
    expressions = [
        *("x > 5", "x>=5", "x != 5", r"x \le 5", "x ≥ 5", "5 < x", "at least 5", "more than 5", "5 or more", "not 5"),
        *("5i", "5xy", r"5\pi", "5^{n}", "e^5", "5²", "5**2", "2**5", "5 squared", r"\sqrt{5}", "sqrt(5)", "x_5"),
        *("n - 5", "8 - 5", "3-5", "5 + 3", r"5 \times 3", "5/x", r"\frac{x}{5}", r"\frac{5}{x}", r"\pm 5"),
        *("- 5", "negative 5", "5 million", "5 1/2", "4 or 5", "5 or 6", "x = 4 or x = 5"),
    ]
    assert number_match([frame % "5"], answer=[5]) == [1]
    assert [text for text in expressions if number_match([frame % text], answer=[5]) != [0]] == []


@pytest.mark.parametrize("answer", ["x=1, y=7", "x > 7", "7i", "7!", "7^n", r"\boxed{x=1, y=7}", "Answer: x=7, y=1"])
def test_a_records_answer_is_read_as_strictly(answer):
    assert number_match([r"\boxed{7}"], answer=[answer]) == [None]


def test_number_match_has_a_tolerance_if_asked():
    assert number_match(["3.14", "3.1"], answer=[3.14159] * 2, rel_tol=1e-3) == [1, 0]


def test_an_answer_that_is_not_one_number_gives_none_and_a_warning(caplog):
    assert number_match(["5"] * 4, answer=["1,5", r"5\pi", None, float("nan")]) == [None] * 4
    assert "'1,5', which is not one number" in caplog.text


@pytest.mark.parametrize(
    ("text", "answer", "reward"),
    [
        (" Paris\n", "Paris", 1),
        ("**Paris**.", "Paris", 1),
        ("New  York", "New York", 1),
        ("cafe\N{COMBINING ACUTE ACCENT}", "café", 1),
        ("<think>Lyon?</think>\n\nParis", "Paris", 1),
        ("It lies on the Seine, so the answer is Paris.", "Paris", 1),
        ("The answer is **B**.", "B", 1),
        ("Answer: **B**", "B", 1),
        (r"So $\boxed{\text{B}}$", "B", 1),
        (r"So \boxed{\frac{1}{2}}", r"It is $\boxed{\frac{1}{2}}$.", 1),
        ("It is big.\n#### Paris", "Paris", 1),
        ("<answer>Paris</answer>", ["Lutetia", "Paris"], 1),
        ("42", 42, 1),
        ("42", 42.0, 1),
        ("42.0", 42.0, 1),
        ("-42", "-42.0", 1),
        ("10000000000000000", 1e16, 1),
        ("0.00001", 1e-5, 1),
        ("0.1", np.float32(0.1), 1),
        ("true", True, 1),
        ("Paris", "It lies on the Seine. The answer is Paris.", 1),
        ("42", 42.5, 0),
        ("3.1", "3.10", 0),
        (".", ".", 1),
        ("7", "007", 0),
        ("paris", "Paris", 0),
        ("Paris or Lyon", "Paris", 0),
        ("<think>Paris", "Paris", 0),
        ("", "Paris", 0),
        (" ", "<think>cut off", 0),
        ("Paris", "", None),
        ("Paris", None, None),
    ],
)
def test_exact_match(text, answer, reward):
    assert exact_match([text, chat(text)], answer=[answer, answer]) == [reward, reward]


def test_exact_match_can_ignore_case():
    assert exact_match(["STRASSE"], answer=["Straße"], ignore_case=True) == [1]


def test_a_tools_result_is_not_the_models_answer():
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    result = {"role": "tool", "content": "42"}
    assert number_match([[call, result], [call, result, *chat("42")]], answer=[42, 42]) == [0, 1]


def test_regex_match_checks_a_format_or_an_answer():
    texts = ["<a>\n1\n</a>", "<a>2</a> <a>1</a>", "<a>2</a>", "1"]
    assert regex_match("^<a>.*</a>$")(texts) == [1, 1, 1, 0]
    assert regex_match(re.compile("^<a>.*</a>$"))(texts) == [0, 1, 1, 0]
    assert regex_match("<a>(?P<answer>.*?)</a>")(texts, answer=[1] * 4) == [1, 1, 0, 0]


@pytest.mark.parametrize(("pattern", "message"), [("(", "not a regular"), ("", "not empty"), ("\boxed", "backspace")])
def test_a_bad_pattern_is_refused(pattern, message):
    with pytest.raises(ValueError, match=message):
        regex_match(pattern)

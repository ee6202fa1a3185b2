"""Reads the number in an answer.

RL learns to write whatever a reward lets through. So a number counts only if nothing beside it changes its meaning:
the 5 in "x > 5", "5i" or "not 5" is not the answer 5.
"""

import re
from decimal import Decimal
from fractions import Fraction

LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{\s*(-?[\d.,]+)\s*\}|(\d))\s*(?:\{\s*([\d.,]+)\s*\}|(\d))")
# Applied in this order, these spell the numbers of LaTeX, of typography and of words as on a keyboard.
_RESPELLINGS = (
    (r"[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    (LATEX_TEXT, r" \1"),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f])(?=\d{3})", ","),  # between groups of digits
    (r"\\[ ,;:!]|\\(?:left|right|displaystyle)\b", " "),
    (r"[^\S\n]+", " "),
    (r"(?<=[A-Za-z]m|ft|in| m|/s)(?:\^\d|\^\{\d\}|[²³])", ""),  # the power of a unit, as in "cm^2"
    (r"\^ ?(?:\\circ|\{\\circ\})|\\degree\b", "°"),
    (r"\\approx\b|≈", "="),
    (r"(?<=\d)(?=\\[dt]?frac)", " "),  # the digits of a mixed number must not run together
    (_LATEX_FRACTION, lambda match: f"{match[1] or match[2]}/{match[3] or match[4]}"),
    (r"(?i)(?<!\d )\b(?:minus|negative) (?=\.?\d)", "-"),
    (r"(\A ?|[=$({] ?)- ", r"\1-"),  # elsewhere, a hyphen with a space after it may be a dash or a bullet
)

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+"
NUMBER = re.compile(
    rf"""(?P<minus>(?<![A-Za-z\d)\]-])-(?:\\?\$|[£€])?)?  # a hyphen after a word or a number is no sign
    (?<![A-Za-z\d])                                       # the 2 in "H2O" is no number
    (?:(?P<whole>\d+)[ ](?=\d+/\d))?                      # of a mixed number, as in "1 1/2"
    (?P<numerator>(?:{_UNSIGNED})(?:[eE][-+]?(?P<exponent>\d+))?)
    (?:[ ]?/[ ]?(?P<denominator>{_UNSIGNED}))?
    (?:[ ](?P<scale>(?ai:{"|".join(_SCALES)}))\b)?""",
    re.VERBOSE,
)

_VARIABLE = r"(?<![\w'\u2019<\\.])(?<!</)[b-fijkn-rt-z](?!\w|\.\w)"  # a letter that is neither a unit nor the word "a"
_UNIT = r"(?:[kcm]?[mglL]|m?s|h|hrs?|min|sec|ft|in|mi|mph|lbs?|oz|[ap]m|st|nd|rd|th|[ACFJKNVW])"
_OPERATOR = r"(?:[-+*/\N{MULTIPLICATION SIGN}÷·]|\\(?:times|cdot|div))"
_SYMBOL = r"(?:[√π∞±≤≥≠]|\\(?:sqrt|pi|infty|pm|log|ln|exp|sin|cos|tan|[dt]?frac|binom|[lgn]eq?|[lg]t)(?![a-z]))"
_CHANGES_WHAT_FOLLOWS = re.compile(
    rf"""(?: (?:\^|\w_|{_SYMBOL}|\b(?:sqrt|log|ln|exp|sin|cos|tan))[ ]?[({{]?  # "2^3", "\sqrt{{2}}"
    | (?:[\d)}}]|\b[a-z])[ ]?{_OPERATOR} | \d\*\* | \}}\{{                   # "5 - 3", "n + 2", "\frac{{x}}{{2}}"
    | [A-Za-z][ ]-                                                           # "is - 5", which has a dash or a sign
    | (?:\A|[ ]|(?<![\w</])[a-z\d])(?:[<>]=?|!=)                             # "x > 5", but not "<b>5" or "-> 5"
    | (?i:\b(?:not|than|at[ ]least|at[ ]most)|n't) | \d[ ]or(?:[ ][a-z][ ]?=)?
    )[ $]*\Z""",
    re.VERBOSE,
)
_CHANGES_WHAT_PRECEDES = re.compile(
    rf"""(?!{_UNIT}\b)[A-Za-z] | [²³¼-¾] | \*\*\d           # "5i", but not "5cm"
    | [ ]?(?:\^|{_SYMBOL}|[<>]=?[ ]?(?:\d|{_VARIABLE}))     # "2^n", "2\pi", "5 < x"
    | [ ]?{_OPERATOR}[ ]?(?:\d|{_VARIABLE}|{_SYMBOL})       # "5 + 3", "1/x"
    | ,?[ ]or[ ](?:-?\d|more|less|fewer)                    # "3 or 4"
    | [ ]?(?:,|and|or)[ ]?[a-z][ ]?=                        # "x = 1, y = 7"
    | [ ](?:squared|cubed|factorial|and[ ]a[ ]half)\b""",
    re.VERBOSE,
)
_CONTEXT_CHARACTERS = 32  # before a number, in which what changes it must begin

# A short answer may have only these around its number: words, units, currency signs, punctuation and Markdown.
_WORDS_AND_UNITS = re.compile(
    r"""(?: [^\W\d_\u03b1-\u03c9]  # any letter but a Greek one, which is a variable
    | [\s$£€¥₹¢%°*`'"().,:/。\u2019\uff0c\uff1a] | \\[$%()\[\]] | (?<=[A-Za-z])-(?=[a-z])
    )*+""",
    re.VERBOSE,
)
_HAS_VARIABLE = re.compile(rf"{_VARIABLE}|\ba\W*\Z")
# What stands before a short answer's last "=" must name one value, unlike "x = 1, y" and "x >".
_NAMES_NO_SINGLE_VALUE = re.compile(r"[<>]|!\Z|\d ?(?:,(?!\d{3})|[;\n]|\\\\|\\q?quad|or\b|and\b)|\d [a-z] ?\Z")
_ARGUMENTS = re.compile(r"\([^()]*\)")  # of a function, whose commas part no answers
_CALCULATION = re.compile(r"(?:[^A-Za-z,.=<>]|[,.]\d|\\[a-z]+|\b[A-Za-z]\b)*+(?<!!)=")  # up to an "=", without words
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,}")
_MAX_WORDS_BEFORE_ANSWER = 2  # "the answer is equal to 18" gives it, and "the answer is found by adding 9" does not

# Arithmetic on larger numbers than these is slow.
_MAX_NUMBER_CHARACTERS = 10_000
_MAX_EXPONENT_DIGITS = 3


def only_number(answer: str) -> Fraction | None:
    """Return the number in a short answer, such as "x = 5 cm". A choice of several, or a formula, is no number."""
    name, _, value = _respell(answer.strip()).rpartition("=")
    numbers = list(NUMBER.finditer(value))
    if len(numbers) != 1 or _NAMES_NO_SINGLE_VALUE.search(_ARGUMENTS.sub("", name)):
        return None
    (number,) = numbers
    for words in (value[: number.start()], value[number.end() :]):
        if not _WORDS_AND_UNITS.fullmatch(words) or _HAS_VARIABLE.search(words):
            return None
    return _value(number)


def prose_number(text: str, announced: str) -> Fraction | None:
    """Return the number with which an announced answer begins, after any calculation, or else the text's last."""
    announced = _respell(announced)
    while calculation := _CALCULATION.match(announced):  # as in "The answer is 5 + 3 = 8"
        announced = announced[calculation.end() :]
    number = NUMBER.search(announced)
    if number and len(_WORD.findall(announced, 0, number.start())) <= _MAX_WORDS_BEFORE_ANSWER:
        return _value(number)
    numbers = list(NUMBER.finditer(_respell(text)))
    return _value(numbers[-1]) if numbers else None


def _respell(text: str) -> str:
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text


def _stands_alone(number: re.Match[str]) -> bool:
    """Return whether a number is no part of a formula, a bound, a denial or a choice."""
    text = number.string
    context_start = max(number.start() - _CONTEXT_CHARACTERS, 0)
    is_changed_from_before = _CHANGES_WHAT_FOLLOWS.search(text, context_start, number.start())
    return not is_changed_from_before and not _CHANGES_WHAT_PRECEDES.match(text, number.end())


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _MAX_NUMBER_CHARACTERS or len(number["exponent"] or "") > _MAX_EXPONENT_DIGITS:
        return None
    denominator = _parse(number["denominator"] or "1")
    if denominator == 0 or not _stands_alone(number):
        return None
    value = _parse(number["whole"] or "0") + _parse(number["numerator"]) / denominator
    if number["scale"]:
        value *= _SCALES[number["scale"].lower()]
    return -value if number["minus"] else value


def _parse(digits: str) -> Fraction:
    return Fraction(Decimal(digits.replace(",", "")))

"""Needle-in-a-haystack prompts: one fact in the middle of a long text, and a question about it at the end."""

import random
from typing import Any

_OPENING = "A secret number is hidden in these notes."
_NEEDLE = " The secret number is 72941."
_QUESTION = "\nWhat is the secret number? The secret number is"
# A filler sentence takes one phrase from each of these.
_PHRASES = (
    ("The ferry", "A baker", "The night train", "Our neighbour", "An old radio", "The harbour crane", "A grey cat"),
    ("waited", "turned", "hummed", "stopped", "rested", "appeared"),
    ("by the bridge", "before dawn", "in the rain", "behind the mill", "for an hour", "near the gate", "all winter"),
)


def needle_prompt(tokenizer: Any, length: int) -> list[int]:
    """Return a prompt of exactly `length` token ids.

    The filler around the needle varies, so that attention which reads the wrong position gives another result.
    """
    opening = tokenizer.encode(_OPENING)
    needle = tokenizer.encode(_NEEDLE, add_special_tokens=False)
    question = tokenizer.encode(_QUESTION, add_special_tokens=False)
    min_length = len(opening) + len(needle) + len(question)
    if length < min_length:
        raise ValueError(f"a needle prompt takes at least {min_length} tokens with this tokenizer, not {length}")

    filler_length = length - min_length
    rng = random.Random(0)
    filler: list[int] = []
    while len(filler) < filler_length:
        text = "".join(_filler_sentence(rng) for _ in range(8))
        filler += tokenizer.encode(text, add_special_tokens=False, verbose=False)
    middle = filler_length // 2
    return [*opening, *filler[:middle], *needle, *filler[middle:filler_length], *question]


def _filler_sentence(rng: random.Random) -> str:
    phrases = [rng.choice(options) for options in _PHRASES]
    return f" {' '.join(phrases)}."

"""Needle-in-a-haystack prompts: one fact in the middle of a long text, and a question about it at the end."""

import random
from typing import Any

_OPENING = "A secret number is hidden in these notes."
_NEEDLE = " The secret number is 72941."
_QUESTION = "\nWhat is the secret number? The secret number is"
_WORDS = (
    ("The ferry", "A baker", "The night train", "Our neighbour", "An old radio", "The harbour crane", "A grey cat"),
    ("waited", "turned", "hummed", "stopped", "rested", "appeared"),
    ("by the bridge", "before dawn", "in the rain", "behind the mill", "for an hour", "near the gate", "all winter"),
)


def needle_prompt(tokenizer: Any, length: int) -> list[int]:
    """Exactly `length` token ids. The filler varies, so that a read of the wrong position changes the result."""
    opening = tokenizer.encode(_OPENING)
    needle, question = (tokenizer.encode(text, add_special_tokens=False) for text in (_NEEDLE, _QUESTION))
    room = length - len(opening + needle + question)
    if room < 0:
        raise ValueError(f"a needle prompt takes at least {length - room} tokens with this tokenizer, not {length}")
    rng, filler = random.Random(0), list[int]()
    while len(filler) < room:
        text = "".join(f" {' '.join(map(rng.choice, _WORDS))}." for _ in range(8))
        filler += tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return [*opening, *filler[: room // 2], *needle, *filler[room // 2 : room], *question]

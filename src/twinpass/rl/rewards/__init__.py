"""Reward functions in TRL's convention.

`loading` finds what the user has named, `function` calls one function and checks what it returns, and `scoring` runs
them all on a batch. `shipped` has the rewards that come with twinpass, which find the final answer with
`answers`, and read its number with `numerals`.
"""

from .function import RewardError
from .scoring import BatchRewards, RewardFunctions
from .shipped import exact_match, number_match, regex_match

__all__ = ["BatchRewards", "RewardError", "RewardFunctions", "exact_match", "number_match", "regex_match"]

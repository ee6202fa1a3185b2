"""Reward functions in TRL's convention.

`loading` finds what the user has named, `function` calls one function and checks what it returns, and `scoring` runs
them all on a batch. `shipped` has the rewards that come with twinpass, which read a completion with `answers`.
"""

from .function import RewardError
from .scoring import RewardFunctions, Scores
from .shipped import exact_match, number_match, regex_match

__all__ = ["RewardError", "RewardFunctions", "Scores", "exact_match", "number_match", "regex_match"]

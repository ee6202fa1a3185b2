"""Reinforcement learning with GRPO and its relatives, on one copy of the weights.

`loop.grpo` is the place to start reading. A step takes a batch from `prompts`, has the `policy` sample the `rollouts`,
scores them with the `rewards`, turns the scores into `advantages`, and makes an `update` with one of the `losses`.
`episodes` has what passes between these, and `records` what is logged. The run's folder is that of `twinpass.train`.
"""

from .loop import grpo
from .records import GRPORecord
from .rewards import RewardError, exact_match, number_match, regex_match
from .settings import GRPOSettings

__all__ = ["GRPORecord", "GRPOSettings", "RewardError", "exact_match", "grpo", "number_match", "regex_match"]

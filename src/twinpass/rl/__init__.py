"""Reinforcement learning with GRPO and its relatives, on one copy of the weights.

`loop.grpo` is the place to start reading. A step takes a batch of prompts from `data`, gets their episodes from
`sampling`, scores those with the `rewards`, and moves the weights in `learning`. `episodes` has what passes between
these, and `records` what is logged. The run's folder is that of `twinpass.train`.

The terms:

- An *episode* is all that follows a prompt in one attempt: the model's turns, and what its tools returned.
- A *completion* is the same thing under TRL's name. Settings, metrics, errors and reward functions say so.
- A *rollout* is an episode while it is still being sampled.
- A *group* is a prompt with its `num_generations` episodes.
- A *continuation* is any tokens after a prompt, to `models.scoring`, which also scores the sides of DPO's pairs.
- To *sample* is to draw tokens, which the *sampler* does. The *trainer* computes their logprobs again, with gradients.
"""

from .loop import grpo
from .records import GRPORecord
from .rewards import RewardError, exact_match, number_match, regex_match
from .settings import GRPOSettings

__all__ = ["GRPORecord", "GRPOSettings", "RewardError", "exact_match", "grpo", "number_match", "regex_match"]

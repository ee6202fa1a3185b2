"""From the rewards of each prompt's episodes to their advantages, by TRL's rules.

The rewards are `[prompts, generations, functions]`, with NaN where a function returned None. The results are float64
on the CPU.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ... import checks

RewardScaling = Literal["group", "batch", "none"]
Aggregation = Literal["sum_then_normalize", "normalize_then_sum"]

STD_OFFSET = 1e-4  # is added to a standard deviation before dividing by it


def total_rewards(rewards: Tensor | ArrayLike, weights: Sequence[float] | None = None) -> Tensor:
    """Return each episode's weighted sum `[prompts, generations]` of the rewards that it has, or NaN if it has none."""
    by_function = _read_rewards(rewards)
    num_functions = by_function.shape[2]
    if weights is not None and len(weights) != num_functions:
        raise ValueError(f"there are {len(weights)} reward weights for {num_functions} reward functions")
    weighted = by_function if weights is None else by_function * torch.as_tensor(weights, dtype=torch.float64)
    return weighted.nansum(2).masked_fill(by_function.isnan().all(2), torch.nan)


def group_advantages(
    rewards: Tensor | ArrayLike,
    weights: Sequence[float] | None = None,
    *,
    scale_rewards: RewardScaling | bool = "group",
    multi_objective_aggregation: Aggregation = "sum_then_normalize",
) -> Tensor:
    """Return by how much each episode did better than its group's mean, as `[prompts, generations]`.

    scale_rewards: whose standard deviation divides the differences: the group's, the whole batch's, or none.
    multi_objective_aggregation: with "normalize_then_sum", each function's rewards are standardised within the group
        before they are summed, and the sums over the batch. `scale_rewards` then has no effect.

    An episode with no reward at all is left out of the statistics, and its advantage is 0. The advantages of a group
    whose rewards are equal are exactly 0. With several ranks, give it the rewards of all.
    """
    scale_rewards = read_scaling(scale_rewards)
    checks.choice("multi_objective_aggregation", multi_objective_aggregation, Aggregation)
    by_function = _read_rewards(rewards)
    if multi_objective_aggregation == "normalize_then_sum":
        standardised = _centred(by_function) / (_std(by_function) + STD_OFFSET)
        totals = total_rewards(standardised.nan_to_num().masked_fill(by_function.isnan(), torch.nan), weights)
        # Every group's totals have a mean of 0 already. Subtracting its rounding error would give all a signal.
        advantages = totals / (_batch_std(totals) + STD_OFFSET)
    else:
        totals = total_rewards(by_function, weights)
        advantages = _centred(totals)
        if scale_rewards != "none":
            advantages /= (_std(totals) if scale_rewards == "group" else _batch_std(totals)) + STD_OFFSET
    return advantages.masked_fill(advantages.isnan(), 0.0)


def read_scaling(scale_rewards: RewardScaling | bool) -> RewardScaling:
    """Check a value of `scale_rewards`, and return its name. As in TRL, True is "group" and False is "none"."""
    if isinstance(scale_rewards, bool):
        return "group" if scale_rewards else "none"
    checks.choice("scale_rewards", scale_rewards, RewardScaling)
    return scale_rewards


def _read_rewards(rewards: Tensor | ArrayLike) -> Tensor:
    by_function = torch.as_tensor(rewards, dtype=torch.float64, device="cpu")
    if by_function.ndim != 3 or 0 in by_function.shape[1:]:
        raise ValueError(f"the rewards must be [prompts, generations, functions], not {list(by_function.shape)}")
    if by_function.isinf().any():
        prompt, generation, function = by_function.isinf().nonzero()[0].tolist()
        raise ValueError(f"reward function {function} is infinite for completion {generation} of prompt {prompt}")
    return by_function


def _centred(values: Tensor) -> Tensor:
    """Subtract from `values[groups, members, ...]` the mean of each group's numbers. NaNs stay as they are.

    The mean of equal numbers may be rounded to another number, so each group's largest is subtracted first.
    """
    largest = values.masked_fill(values.isnan(), -torch.inf).amax(1, keepdim=True)
    differences = values - largest
    return differences - differences.nanmean(1, keepdim=True)


def _std(values: Tensor) -> Tensor:
    """Return the sample standard deviation `[groups, 1, ...]` of each group's numbers, or NaN if it has one alone."""
    counts = (~values.isnan()).sum(1, keepdim=True)
    return (_centred(values).square().nansum(1, keepdim=True) / (counts - 1)).sqrt()


def _batch_std(totals: Tensor) -> Tensor:
    return _std(totals.reshape(1, -1))

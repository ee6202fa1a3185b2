"""The router with sigmoid scores: its choice of groups and of experts, and its weights.

The E experts form GROUPS runs of equal length. A name that ends in `_PAD` is a size rounded up to a power of two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch
from . import reference, sizes
from .kernels_route import rank_best, spread_over_experts, topk_grid_and_options

_SCORE_SUM_EPS = tl.constexpr(reference.SCORE_SUM_EPS)


@triton.jit
def _sum_of_best_two(scores: tl.tensor) -> tl.tensor:
    """Return `[tokens, groups]`: the sum of the two largest of `scores[tokens, groups, members]`."""
    member = tl.arange(0, scores.shape[2])[None, None, :]
    best = tl.max(scores, 2)
    best_member = tl.min(tl.where(scores == best[:, :, None], member, scores.shape[2]), 2, keep_dims=True)
    return best + tl.max(tl.where(member == best_member, -float("inf"), scores), 2)


@triton.jit(do_not_specialize=["tokens"])
def _moe_sigmoid_topk(
    Logits: tl.tensor, SelectionBias: tl.tensor,  # inputs: [T, E], and [E] or None
    ImposedGroups: tl.tensor, ImposedIds: tl.tensor,  # inputs: [T, TOP_GROUPS] and [T, TOPK], or None
    TopkWeights: tl.tensor, TopkIds: tl.tensor, GroupIds: tl.tensor,  # outputs: [T, TOPK] twice, and [T, TOP_GROUPS]
    tokens: tl.tensor, scale: tl.tensor,
    E: tl.constexpr, TOPK: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    GROUPS_PAD: tl.constexpr, MEMBERS_PAD: tl.constexpr, BLOCK_T: tl.constexpr, NORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Choose the groups and then the experts of BLOCK_T tokens in each program, best first, and compute the weights.

    A token's row has MEMBERS_PAD places for each group. Of equal scores the first wins, and NaN wins over all.
    """
    members: tl.constexpr = E // GROUPS
    places: tl.constexpr = GROUPS_PAD * MEMBERS_PAD
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    token_mask = token < tokens
    place = tl.arange(0, places)[None, :]
    is_expert = (place // MEMBERS_PAD < GROUPS) & (place % MEMBERS_PAD < members)
    expert = tl.where(is_expert, place // MEMBERS_PAD * members + place % MEMBERS_PAD, E)
    join(PDL)
    sigmoids = tl.sigmoid(tl.load(Logits + token * E + expert, token_mask & is_expert, other=0.0).to(tl.float32))
    scores = sigmoids
    if SelectionBias is not None:
        scores += tl.load(SelectionBias + expert, is_expert, other=0.0).to(tl.float32)
    scores = tl.where(scores == scores, scores, float("inf"))

    if GROUPS == 1:
        is_allowed = is_expert
        tl.store(GroupIds + token, tl.zeros_like(token), token_mask)
    else:
        by_group = tl.reshape(tl.where(is_expert, scores, -float("inf")), [BLOCK_T, GROUPS_PAD, MEMBERS_PAD])
        group_scores = _sum_of_best_two(by_group)
        group_scores = tl.where(group_scores == group_scores, group_scores, float("inf"))
        group = tl.arange(0, GROUPS_PAD)[None, :]
        group_ranks = rank_best(group_scores, group, group < GROUPS, ImposedGroups, token, token_mask, TOP_GROUPS)
        is_top_group = group_ranks < TOP_GROUPS
        tl.store(GroupIds + token * TOP_GROUPS + group_ranks, group, is_top_group & token_mask)
        in_top_group = tl.broadcast_to(is_top_group[:, :, None], [BLOCK_T, GROUPS_PAD, MEMBERS_PAD])
        is_allowed = is_expert & tl.reshape(in_top_group, [BLOCK_T, places])

    ranks = rank_best(scores, expert, is_allowed, ImposedIds, token, token_mask, TOPK)
    is_chosen = ranks < TOPK
    weights = tl.where(is_chosen, sigmoids, 0.0)
    if NORMALIZE:
        weights /= tl.sum(weights, 1, keep_dims=True) + _SCORE_SUM_EPS
    tl.store(TopkWeights + token * TOPK + ranks, weights * scale, is_chosen & token_mask)
    tl.store(TopkIds + token * TOPK + ranks, expert, is_chosen & token_mask)


@triton.jit(do_not_specialize=["tokens"])
def _moe_sigmoid_topk_backward(
    Logits: tl.tensor, TopkIds: tl.tensor, GradWeights: tl.tensor,  # inputs: [T, E], [T, TOPK] and [T, TOPK]
    GradLogits: tl.tensor,  # output: [T, E]
    tokens: tl.tensor, scale: tl.tensor,
    E: tl.constexpr, E_PAD: tl.constexpr, TOPK: tl.constexpr, BLOCK_T: tl.constexpr, NORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Take the weights' gradient back through the scale, the sum and the sigmoids, BLOCK_T tokens a program."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    expert = tl.arange(0, E_PAD)[None, :]
    offsets = token[:, None] * E + expert
    mask = (token[:, None] < tokens) & (expert < E)
    join(PDL)
    grad_scores, is_chosen = spread_over_experts(GradWeights, TopkIds, token, tokens, expert, TOPK)
    logits = tl.load(Logits + offsets, mask, other=0.0).to(tl.float32)
    sigmoids = tl.where(is_chosen, tl.sigmoid(logits), 0.0)
    if NORMALIZE:
        total = tl.sum(sigmoids, 1, keep_dims=True) + _SCORE_SUM_EPS
        grad_scores = (grad_scores - tl.sum(sigmoids / total * grad_scores, 1, keep_dims=True)) / total
    tl.store(GradLogits + offsets, scale * grad_scores * sigmoids * (1 - sigmoids), mask)


@compilable
def moe_sigmoid_topk(
    logits: Tensor,
    selection_bias: Tensor | None,
    imposed_groups: Tensor | None,
    imposed_ids: Tensor | None,
    k: int,
    normalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fp32 weights `[T, k]`, the experts' ids `[T, k]` and the groups' ids `[T, top_groups]`."""
    tokens = logits.shape[0]
    experts = int(logits.shape[1])
    weights = logits.new_empty(tokens, k, dtype=torch.float32)
    ids = logits.new_empty(tokens, k, dtype=torch.int64)
    group_ids = logits.new_empty(tokens, top_groups, dtype=torch.int64)
    padded_groups = next_pow2(groups)
    padded_members = next_pow2(experts // groups)
    block_tokens, warps = sizes.topk(padded_groups * padded_members)
    launch(
        _moe_sigmoid_topk, (ceil_div(tokens, block_tokens),),
        logits, selection_bias, imposed_groups, imposed_ids, weights, ids, group_ids, tokens, scale,
        E=experts, TOPK=k, GROUPS=groups, TOP_GROUPS=top_groups, GROUPS_PAD=padded_groups, MEMBERS_PAD=padded_members,
        BLOCK_T=block_tokens, NORMALIZE=normalize, num_warps=warps,
    )  # fmt: skip
    return weights, ids, group_ids


@compilable
def moe_sigmoid_topk_backward(
    logits: Tensor, ids: Tensor, grad_weights: Tensor, normalize: bool, scale: float
) -> Tensor:
    """Return the gradient of `logits[T, E]`, given that of the weights `[T, k]` of the experts `ids[T, k]`."""
    grad_logits = logits.new_empty(logits.shape)
    grid, options = topk_grid_and_options(logits, k=int(ids.shape[1]))
    launch(
        _moe_sigmoid_topk_backward, grid,
        logits, ids, grad_weights, grad_logits, logits.shape[0], scale,
        NORMALIZE=normalize, **options,
    )  # fmt: skip
    return grad_logits

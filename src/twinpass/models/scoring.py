"""The log-probabilities of continuations given their prompts, as RL and DPO need them.

Logits are formed only for the tokens that are scored. Where it pays, a prompt is computed once for all of its
continuations. In exact mode the results have the bits of `CausalLM.token_logprobs` either way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import ops
from ..layers.linear import is_plain_linear
from ..layers.sequences import Packed, Sequences, SharedPrompts
from ..layers.state import KVState, declared_states
from ..layers.state.shared_rows import PromptLengths, RowSelection
from ..ops.logprobs.pieces import in_pieces, rows_at_once
from ..ops.runtime.backend import needs_grad, wide_dtype
from ..ops.runtime.packing import Ints
from .batches import check_temperatures
from .causal_lm import CausalLM
from .config import check_lengths
from .tokenizer.token_ids import check_token_ids

TokenIds = Sequence[int]
PromptWithContinuations = tuple[TokenIds, Sequence[TokenIds]]

# Sharing copies rows around each op that crosses tokens, so it must spare at least a share of a batch's tokens.
MIN_SPARED_SHARE = 1 / 32  # if only attention's keys and values are copied
MIN_SPARED_SHARE_OF_OTHER_STATES = 1 / 4  # whose inputs and outputs are all copied


@dataclass(frozen=True)
class ContinuationLogprobs:
    """The logprobs of S continuations, as tensors `[S, longest continuation]` that are zero where `mask` is false."""

    logprobs: Tensor  # differentiable, in at least fp32
    mask: Tensor  # bool: whether the continuation has a token here, and it was scored
    entropies: Tensor | None = None  # of the distribution that each token was predicted from, with no gradient


class _Continuation(NamedTuple):
    """A continuation as far as its last scored token."""

    inputs: Ints  # the tokens that the model reads, which are all but the last
    scored_places: Ints  # the indices of the tokens that are scored
    targets: Ints  # those tokens


class _Group(NamedTuple):
    """A prompt with those of its continuations in which something is scored."""

    prompt: Ints
    continuations: list[_Continuation]


def score_continuations(
    model: CausalLM,
    prompts: Sequence[PromptWithContinuations],
    temperature: float = 1.0,
    *,
    masks: Sequence[Sequence[bool]] | None = None,
    entropies: bool = False,
    share_prompts: bool | None = None,
) -> ContinuationLogprobs:
    """Return the log-probability of each token of each continuation, given its prompt and the tokens before it.

    prompts: pairs of a prompt's token ids and a list of its continuations' ids. The continuations of all prompts, in
        order, are the rows of the result.
    masks: for each continuation in that order, which of its tokens to score. By default all are.
    entropies: whether to find the entropies too.
    share_prompts: whether a prompt is computed once for all its continuations. By default it is where that pays.

    It does not wait for the device, and its gradients have the same bits in every run.
    """
    (temperature,) = check_temperatures(temperature, 1)
    mask = _padded_mask([len(ids) for _, continuations in prompts for ids in continuations], masks)
    groups = _read_groups(model, prompts, mask)
    values = torch.zeros(mask.size, 1 + entropies, dtype=wide_dtype(model.dtype), device=model.device)
    if groups:
        if not _should_share(model, groups, share_prompts):
            groups = [_Group(group.prompt, [continuation]) for group in groups for continuation in group.continuations]
        tokens, predicting_rows = _lay_out(groups)
        hidden = model.model(_to_device(tokens, model), _sequences_of(groups, model))
        hidden = RowSelection.of(predicting_rows, len(tokens), model.device)(hidden)
        targets = np.concatenate([continuation.targets for group in groups for continuation in group.continuations])
        scored = _score_rows(model, hidden, _to_device(targets, model), temperature, entropies)
        values = values.index_copy(0, _to_device(np.flatnonzero(mask), model), scored)
    return ContinuationLogprobs(
        logprobs=values[:, 0].view(mask.shape),
        mask=_to_device(mask, model),
        entropies=values[:, 1].detach().view(mask.shape) if entropies else None,
    )


def can_share_prompts(model: CausalLM) -> bool:
    """Return whether every state of the model can run on shared prompts, as those of all our families can."""
    return all(state.can_share_prompts for state in declared_states(model))


def has_only_kv_states(model: CausalLM) -> bool:
    """Return whether nothing but attention crosses tokens, so that a shared prompt repeats only keys and values."""
    return all(isinstance(state, KVState) for state in declared_states(model))


def _padded_mask(lengths: list[int], masks: Sequence[Sequence[bool]] | None) -> NDArray[np.bool_]:
    """Return which tokens are scored, as `[continuations, longest]`."""
    padded = np.arange(max(lengths, default=0)) < np.array(lengths, dtype=int)[:, None]
    if masks is None:
        return padded
    if [len(mask) for mask in masks] != lengths:
        raise ValueError("masks must have one list for each continuation, with one entry for each of its tokens")
    for row, mask in zip(padded, masks, strict=True):
        row[: len(mask)] = mask
    return padded


def _read_groups(model: CausalLM, prompts: Sequence[PromptWithContinuations], mask: NDArray[np.bool_]) -> list[_Group]:
    """Check the token ids, and leave out all that no scored token depends on."""
    vocab_size = model.config.vocab_size
    groups = []
    first_number = 0
    for prompt_number, (prompt_ids, continuations) in enumerate(prompts):
        group = _Group(np.array(check_token_ids(prompt_ids, vocab_size, f"prompt {prompt_number}")), [])
        for number, continuation_ids in enumerate(continuations, first_number):
            scored_places = np.flatnonzero(mask[number])
            if len(scored_places):
                ids = np.array(check_token_ids(continuation_ids, vocab_size, f"continuation {number}"))
                group.continuations.append(_Continuation(ids[: scored_places[-1]], scored_places, ids[scored_places]))
        first_number += len(continuations)
        if group.continuations:
            lengths = (len(group.prompt) + len(continuation.inputs) + 1 for continuation in group.continuations)
            check_lengths(model.config, lengths)
            groups.append(group)
    return groups


def _should_share(model: CausalLM, groups: list[_Group], share_prompts: bool | None) -> bool:
    """Return whether to compute each prompt once. Raise if the caller asks for that, and the model cannot."""
    if share_prompts is not None:
        if share_prompts and not can_share_prompts(model):
            raise ValueError("share_prompts=True needs a run_shared in every state of the model; leave it out")
        return share_prompts
    spared_tokens = sum(len(group.prompt) * (len(group.continuations) - 1) for group in groups)
    unshared_tokens = sum(
        len(group.prompt) + len(continuation.inputs) for group in groups for continuation in group.continuations
    )
    min_share = MIN_SPARED_SHARE if has_only_kv_states(model) else MIN_SPARED_SHARE_OF_OTHER_STATES
    return spared_tokens >= min_share * unshared_tokens and can_share_prompts(model)


def _lay_out(groups: list[_Group]) -> tuple[Ints, Ints]:
    """Return the tokens, each prompt followed by its continuations, and the row that predicts each scored token."""
    pieces = []
    predicting_rows = []
    num_tokens = 0
    for group in groups:
        pieces.append(group.prompt)
        num_tokens += len(group.prompt)
        last_prompt_row = num_tokens - 1
        for continuation in group.continuations:
            places = continuation.scored_places
            predicting_rows.append(np.where(places == 0, last_prompt_row, num_tokens + places - 1))
            pieces.append(continuation.inputs)
            num_tokens += len(continuation.inputs)
    return np.concatenate(pieces), np.concatenate(predicting_rows)


def _sequences_of(groups: list[_Group], model: CausalLM) -> Sequences:
    """Describe the tokens of `_lay_out` to the model."""
    prompts = []
    for group in groups:
        # A continuation of one token has no inputs, since the prompt alone predicts it.
        lengths = [len(continuation.inputs) for continuation in group.continuations if len(continuation.inputs)]
        prompts.append(PromptLengths(len(group.prompt), lengths or [0]))
    if any(len(lengths.continuations) > 1 for lengths in prompts):
        return SharedPrompts(prompts, model.device, model.op_backend)
    whole_lengths = [lengths.prompt + lengths.continuations[0] for lengths in prompts]
    return Packed(whole_lengths, model.device, model.op_backend, repeatable=True)


def _score_rows(model: CausalLM, hidden: Tensor, targets: Tensor, temperature: float, entropies: bool) -> Tensor:
    """Map `hidden [N, hidden]` to `[N, 1]` log-probabilities of the targets, or `[N, 2]` with the entropies."""

    def score(piece_hidden: Tensor, piece_targets: Tensor) -> Tensor:
        logits = model.logits(piece_hidden)
        temperatures = logits.new_full((len(logits),), temperature, dtype=wide_dtype(model.dtype))
        if entropies:
            return torch.stack(ops.logprobs_and_entropy(logits, piece_targets, temperatures, backend=model.backend), 1)
        return ops.logprobs(logits, piece_targets, temperatures, backend=model.backend)[:, None]

    piece_rows = rows_at_once(model.config.vocab_size, kernels=model.backend == "triton")
    is_head_frozen = is_plain_linear(model.lm_head) and not needs_grad(model.lm_head.weight)
    if not (is_head_frozen and needs_grad(hidden)):
        return in_pieces(score, piece_rows, hidden, targets)
    pieces = zip(hidden.split(piece_rows), targets.split(piece_rows), strict=True)
    return torch.cat([_FrozenHeadFunction.apply(score, *piece) for piece in pieces])


class _FrozenHeadFunction(torch.autograd.Function):
    """Computes `score(hidden, targets)`, whose first column is differentiable, for a head that gets no gradient.

    A row's log-probability depends on that row of `hidden` alone. So its gradient is found while the logits are at
    hand, and the backward pass only scales it. The logits are neither kept nor formed a second time.
    """

    @staticmethod
    def forward(ctx: Any, score: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            scores = score(hidden, targets)
            ctx.save_for_backward(*torch.autograd.grad(scores[:, 0].sum(), hidden))
        return scores.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_scores: Tensor) -> tuple[None, Tensor, None]:
        (slopes,) = ctx.saved_tensors
        return None, torch.mul(slopes, grad_scores[:, :1], out=torch.empty_like(slopes)), None


def _to_device(array: NDArray[Any], model: CausalLM) -> Tensor:
    return torch.from_numpy(array).to(model.device, non_blocking=True)

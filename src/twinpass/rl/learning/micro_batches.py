"""Dividing a step's episodes into micro-batches, each of which is one forward and backward pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn

from ...layers.moe import MoE
from ...models import CausalLM
from ...models.scoring import ContinuationLogprobs, can_share_prompts, has_only_kv_states, score_continuations
from ...ops.quantized.weight import all_weights
from ...ops.runtime.backend import wide_dtype
from ..episodes import Episode, Prompt

CPU_TOKEN_BUDGET = 2048
MIN_TOKEN_BUDGET = 1024
MAX_TOKEN_BUDGET = 16_384  # more would be no faster
ACTIVATIONS_SHARE_OF_MEMORY = 0.6  # of what the weights and the optimiser leave
# Beside a trained weight there are its gradient and a reference's copy, and in fp32 a master, a sum and two moments.
TRAINED_WEIGHT_BYTES = 20


@dataclass(frozen=True, kw_only=True)
class TrainingEpisode(Episode):
    """An episode with all else that its loss needs."""

    prompt: Prompt
    advantage: float
    group_number: int  # in this rank's batch
    number: int  # in its group

    @property
    def name(self) -> str:
        """What an error calls it."""
        return f"completion {self.number} of the prompt at {self.prompt.location}"


@dataclass
class MicroBatch:
    """Episodes that are scored together. Those of one group are neighbours."""

    episodes: list[TrainingEpisode] = field(default_factory=list)
    num_tokens: float = 0  # as they count towards the budget

    def score(self, model: CausalLM, temperature: float, *, entropies: bool = False) -> ContinuationLogprobs:
        """Return the model's scores of the tokens that were sampled, with a row for each episode."""
        prompts = [
            (group[0].prompt.token_ids, [episode.token_ids for episode in group]) for group in _by_group(self.episodes)
        ]
        masks = [episode.is_sampled for episode in self.episodes]
        return score_continuations(model, prompts, temperature, masks=masks, entropies=entropies)

    def sampler_logprobs(self, model: CausalLM) -> Tensor:
        """Return the sampler's log-probabilities, with the shape, dtype and device of the model's scores."""
        padded = np.zeros((len(self.episodes), max(len(episode.logprobs) for episode in self.episodes)))
        for row, episode in zip(padded, self.episodes, strict=True):
            row[: len(episode.logprobs)] = np.where(episode.is_sampled, episode.logprobs, 0)
        return _to_device(torch.from_numpy(padded), model)

    def advantages(self, model: CausalLM) -> Tensor:
        """Return each episode's advantage, with the dtype and device of the model's scores."""
        return _to_device(torch.tensor([episode.advantage for episode in self.episodes], dtype=torch.float64), model)


def split_into_micro_batches(
    episodes: Sequence[TrainingEpisode], token_budget: int, repeat_share: float
) -> list[MicroBatch]:
    """Put each group into the first micro-batch that has room for it.

    A group that exceeds the budget is split first. An episode that exceeds it alone gets a micro-batch of its own. A
    prompt counts in full once, and by `repeat_share` for each further episode.
    """
    micro_batches: list[MicroBatch] = []
    for group in _by_group(episodes):
        for part in _split_group(group, token_budget, repeat_share):
            with_room = (batch for batch in micro_batches if batch.num_tokens + part.num_tokens <= token_budget)
            micro_batch = next(with_room, None)
            if micro_batch is None:
                micro_batches.append(part)
            else:
                micro_batch.episodes += part.episodes
                micro_batch.num_tokens += part.num_tokens
    return micro_batches


def repeated_prompt_share(model: CausalLM) -> float:
    """Estimate the share of a prompt's activations that each further episode of its group needs again."""
    if not can_share_prompts(model):
        return 1
    return 0.1 if has_only_kv_states(model) else 0.5


def default_token_budget(model: CausalLM) -> int:
    """Return how many tokens' activations fit beside the model and its optimiser, with room to spare.

    It goes by the GPU's whole memory, and not by what is free now. The micro-batches decide how the gradients are
    rounded, so a run that is resumed must get the same ones.
    """
    if model.device.type != "cuda":
        return CPU_TOKEN_BUDGET
    weights = list(all_weights(model))
    num_trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    fixed_bytes = sum(weight.nbytes for weight in weights) + TRAINED_WEIGHT_BYTES * num_trained
    spare_bytes = torch.cuda.get_device_properties(model.device).total_memory - fixed_bytes
    num_tokens = int(ACTIVATIONS_SHARE_OF_MEMORY * spare_bytes / activation_bytes_per_token(model))
    return min(max(num_tokens // MIN_TOKEN_BUDGET * MIN_TOKEN_BUDGET, MIN_TOKEN_BUDGET), MAX_TOKEN_BUDGET)


def activation_bytes_per_token(model: CausalLM) -> int:
    """Estimate what the backward pass keeps of a token: about the input and the output of each of its projections.

    Dense transformers keep about this much, MoEs half of it, and RWKV half as much again.
    """
    decoder = model.model
    hidden_size = model.config.hidden_size
    stream_width = hidden_size * (decoder.streams or 1)
    layer_widths = [_projected_width(layer) + 4 * (stream_width - hidden_size) for layer in decoder.layers]
    if decoder.recompute:  # Each layer keeps its input and attention's output, and one layer at a time has the rest.
        return model.dtype.itemsize * (len(layer_widths) * (stream_width + 2 * hidden_size) + 2 * max(layer_widths))
    return model.dtype.itemsize * sum(layer_widths)


def _projected_width(layer: nn.Module) -> int:
    """Return how many numbers go into and out of a layer's projections for one token."""
    width = 0
    for module in layer.modules():
        if isinstance(module, nn.Linear):
            width += module.in_features + module.out_features
        elif isinstance(module, MoE):
            _, hidden_size, intermediate_size = module.experts.sizes
            width += getattr(module, module.router_name).k * (2 * hidden_size + 3 * intermediate_size)
    return width


def _split_group(group: list[TrainingEpisode], token_budget: int, repeat_share: float) -> list[MicroBatch]:
    """Divide a group's episodes, in order, into parts that fit the budget. Each part has the prompt once in full."""
    prompt_length = len(group[0].prompt.token_ids)
    parts: list[MicroBatch] = []
    for episode in group:
        episode_length = len(episode.token_ids)
        added_tokens = repeat_share * prompt_length + episode_length
        if parts and parts[-1].num_tokens + added_tokens <= token_budget:
            parts[-1].episodes.append(episode)
            parts[-1].num_tokens += added_tokens
        else:
            parts.append(MicroBatch([episode], prompt_length + episode_length))
    return parts


def _by_group(episodes: Iterable[TrainingEpisode]) -> list[list[TrainingEpisode]]:
    return [list(group) for _, group in groupby(episodes, key=lambda episode: episode.group_number)]


def _to_device(values: Tensor, model: CausalLM) -> Tensor:
    return values.to(wide_dtype(model.dtype)).to(model.device, non_blocking=True)

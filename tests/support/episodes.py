"""A fixed batch of episodes with their rewards, and an optimiser that shows the gradients of an update."""

import math
import random

import torch

from tests.support.checkpoints import EOS
from twinpass.rl.episodes import Episode, Prompt, PromptGroup
from twinpass.rl.learning.losses import LossSettings
from twinpass.rl.learning.update import PolicyUpdate
from twinpass.train.optimiser import Optimiser
from twinpass.train.ranks import Ranks

TEMPERATURE = 0.8
MAX_TOKENS = 12
REWARD_WEIGHTS = [1.0, 0.5]
NONE = math.nan
# For each prompt and each of its episodes, what two reward functions give.
REWARDS = [
    [[1, 0.3], [0, 0.1], [0, NONE], [2, 0.9]],
    [[0.1, 0.7], [0.1, 0.7], [0.1, 0.7], [0.1, 0.7]],  # no signal
    [[NONE, NONE], [1, 0], [0, 1], [-1, 0.5]],
    [[NONE, NONE], [NONE, NONE], [3, NONE], [NONE, NONE]],  # nothing to compare the one reward with
    [[0, 0], [1, 0], [1, 0], [2, 0]],  # two episodes at the mean
]
PROMPT_LENGTHS = [7, 3, 11, 1, 5]
EPISODE_LENGTHS = [[5, 12, 1, 8], [4, 4, 12, 2], [3, 9, 12, 6], [2, 3, 4, 5], [10, 2, 7, 3]]


@torch.no_grad()
def fixed_groups(model, sampler_noise=0.0):
    """Return ragged episodes for `REWARDS`, with the model's own logprobs and this much noise on them.

    Those of `MAX_TOKENS` tokens are truncated, and those of more than 6 have a tool's text in the middle.
    """
    generator = random.Random(0)
    noise = random.Random(1)
    groups = []
    for number, (prompt_length, lengths) in enumerate(zip(PROMPT_LENGTHS, EPISODE_LENGTHS, strict=True)):
        prompt_ids = generator.choices(range(EOS), k=prompt_length)
        episodes = []
        for length in lengths:
            is_truncated = length == MAX_TOKENS
            token_ids = [*generator.choices(range(EOS), k=length - 1), 7 if is_truncated else EOS]
            is_sampled = [length <= 6 or not 2 <= place < 5 for place in range(length)]
            true_logprobs = model.token_logprobs([prompt_ids + token_ids], TEMPERATURE)[0][-length:].tolist()
            logprobs = [
                logprob + noise.gauss(0, sampler_noise) if sampled else 0.0
                for logprob, sampled in zip(true_logprobs, is_sampled, strict=True)
            ]
            episodes.append(Episode("", token_ids, is_sampled, logprobs, is_truncated))
        groups.append(PromptGroup(Prompt(str(number), prompt_ids, {}, f"line {number + 1}"), episodes))
    return groups


class RecordingSGD(Optimiser):
    """Plain gradient descent, which keeps each step's gradients by name. Adam would hide their scale."""

    def __init__(self, model, ranks):
        super().__init__(model, clip=0, ranks=ranks)
        self.gradients = []

    def step(self, lr, loss=None):
        norm = super().step(0.0, loss)
        self.gradients.append({name: master.grad.clone() for name, master in self.masters.items()})
        for master in self.masters.values():
            master -= lr * master.grad
        self._copy_masters_to_weights()
        return norm


def recording_update(model, micro_batch_tokens=None, ranks=None, **settings):
    """Return a `PolicyUpdate` with these `LossSettings`, and the list that gets the gradients of its steps."""
    ranks = ranks or Ranks(model.device)
    optimiser = RecordingSGD(model, ranks)
    update = PolicyUpdate(
        model,
        optimiser,
        ranks,
        LossSettings(**settings),
        temperature=TEMPERATURE,
        max_tokens=MAX_TOKENS,
        micro_batch_tokens=micro_batch_tokens,
    )
    return update, optimiser.gradients


def flat(gradients):
    """Return gradients by name as one vector, in the order of the names."""
    return torch.cat([gradients[name].flatten() for name in sorted(gradients)])

"""What a module becomes when its weight is divided in a way that needs the other ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
from ...layers import Linear
from ...layers.lora import add_lora
from ...layers.moe import Experts
from .group import Group


class SummedLinear(Linear):
    """Has some of the inputs."""

    group: Group

    def forward(self, input: Tensor) -> Tensor:
        y = ops.linear(input, self.weight, None if self.group.rank else self.bias, backend=self.backend)
        return self.group.sum(y if self.served_lora is None else add_lora(y, input, self.served_lora, self.backend))


class SummedExperts(Experts):
    """Has some of every expert's inner channels."""

    group: Group

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.group.sum(super().forward(hidden_states, top_k_index, top_k_weights))


class SummedEmbedding(nn.Embedding):
    """Has the ids `shares[rank]`."""

    group: Group
    shares: list[range]

    def forward(self, input: Tensor) -> Tensor:
        ids = input - self.shares[self.group.rank].start
        own = ids.clamp(0, len(self.weight) - 1)
        return self.group.sum(F.embedding(own, self.weight).masked_fill_((own != ids)[:, None], 0))


class GatheredHead(Linear):
    """Has the ids `shares[rank]`. Rank 0 alone knows which rows need logits."""

    group: Group
    shares: list[range]

    def forward(self, input: Tensor) -> Tensor:
        if self.group.together:
            self.group.announce("head", len(input))
        logits = super().forward(self.group.spread(input.contiguous()))
        parts = self.group.gather(F.pad(logits, (0, len(self.shares[0]) - logits.shape[1])))
        return torch.cat([part[:, : len(own)] for part, own in zip(parts, self.shares, strict=True)], 1)

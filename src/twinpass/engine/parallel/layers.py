"""What a module becomes when its weight is divided in a way that needs the other ranks.

A projection whose outputs are divided needs nothing from them, and stays a plain `Linear`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
from ...layers import Linear
from ...layers.embedding import ScaledEmbedding
from ...layers.moe import Experts
from .communicator import Communicator


class RowParallelLinear(Linear):
    """Holds the weights of some input channels, and sums the ranks' results. Rank 0 alone adds the bias."""

    communicator: Communicator

    def forward(self, input: Tensor) -> Tensor:
        bias = self.bias if self.communicator.rank == 0 else None
        partial_sum = ops.linear(input, self.weight, bias, lora=self.served_lora, backend=self.backend)
        return self.communicator.all_reduce(partial_sum)


class ParallelExperts(Experts):
    """Holds some of every expert's inner channels, and sums the ranks' results. Rank 0 alone adds the down bias."""

    communicator: Communicator

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.communicator.all_reduce(super().forward(hidden_states, top_k_index, top_k_weights))


class VocabParallelEmbedding(nn.Embedding):
    """Holds the ids `vocab_ranges[rank]`. It gives zeros for the others, and sums the ranks' results."""

    communicator: Communicator
    vocab_ranges: list[range]

    def forward(self, input: Tensor) -> Tensor:
        local_ids = input - self.vocab_ranges[self.communicator.rank].start
        clamped_ids = local_ids.clamp(0, len(self.weight) - 1)
        is_elsewhere = clamped_ids != local_ids
        embeddings = F.embedding(clamped_ids, self.weight).masked_fill_(is_elsewhere[:, None], 0)
        return self.communicator.all_reduce(embeddings)


class VocabParallelScaledEmbedding(ScaledEmbedding, VocabParallelEmbedding):
    """Scales the sum of the ranks' results."""


class ParallelLMHead(Linear):
    """Holds the ids `vocab_ranges[rank]`, and gathers the ranks' logits.

    Rank 0 alone knows which rows need logits, so it calls on the workers and sends them those rows.
    """

    communicator: Communicator
    vocab_ranges: list[range]

    def forward(self, input: Tensor) -> Tensor:
        if self.communicator.is_connected:
            self.communicator.call_workers("run_head", len(input))
        local_logits = super().forward(self.communicator.broadcast(input.contiguous()))
        widest = len(self.vocab_ranges[0])
        gathered = self.communicator.all_gather(F.pad(local_logits, (0, widest - local_logits.shape[1])))
        return torch.cat([logits[:, : len(ids)] for logits, ids in zip(gathered, self.vocab_ranges, strict=True)], 1)

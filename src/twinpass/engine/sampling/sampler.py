"""Drawing a step's tokens on the device."""

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ..execution.staging import Arrays, Staging
from ..scheduling.request import TokenSequence
from ..scheduling.scheduler import Step

_STRIDE = 0x9E3779B97F4A7C15  # odd, so the keys of a sample's positions never repeat


class Sampler:
    def __init__(self, seats: int, vocab: int, device: torch.device, backend: str) -> None:
        self.backend = backend
        self.seen = torch.empty(seats, vocab, dtype=torch.int32, device=device)  # as `ops.penalize` describes

    def plain_inputs(self, step: Step, rows: int) -> Arrays:
        """What every draw needs, padded to `rows`. Its noise depends on the sample's key and the position alone."""
        padding = [0] * (rows - len(step.draws))
        keys = [(chunk.sample.key + (chunk.start + chunk.size) * _STRIDE) % 2**64 for chunk in step.draws]
        return {
            "temperature": np.array([chunk.sample.request.temperature for chunk in step.draws] + padding, np.float32),
            "keys": np.array(keys + padding, np.uint64).view(np.int32).reshape(-1, 2),
        }

    def further_inputs(self, step: Step) -> Arrays:
        """Empty unless some draw has a filter or a penalty."""
        requests = [chunk.sample.request for chunk in step.draws]
        arrays: Arrays = {}
        if any(request.filtered for request in requests):
            arrays["top_k"] = np.array([min(request.params.top_k, self.seen.shape[1]) for request in requests])
            arrays["top_p"] = np.array([request.params.top_p for request in requests])
            arrays["min_p"] = np.array([request.params.min_p for request in requests])
        if any(request.penalized for request in requests):
            arrays["seats"] = np.array([c.sample.seat if c.sample.request.penalized else -1 for c in step.draws])
            arrays["penalties"] = np.array([request.params.penalties for request in requests])
        return arrays

    def draw(self, seated: list[TokenSequence], logits: Tensor, staged: Staging) -> Tensor:
        """int32 tokens, with -1 where the logits are not finite."""
        temperature, keys, lowest = staged["temperature"][: len(logits)], staged["keys"][: len(logits)], None
        if "seats" in staged:
            for sample in seated:
                if sample.request.penalized:
                    self._count(sample)
            logits = ops.penalize(logits, self.seen, staged["seats"], staged["penalties"], backend=self.backend)
        if "top_k" in staged:
            lowest = ops.cutoff(
                logits, temperature, staged["top_k"], staged["top_p"], staged["min_p"], backend=self.backend
            )
        tokens = ops.sample(logits, temperature, keys, lowest, backend=self.backend)
        if "seats" in staged:
            seats, vocab = staged["seats"], self.seen.shape[1]
            places = seats.clamp(min=0).long() * vocab + tokens.clamp(0, vocab - 1)
            self.seen.view(-1).index_add_(0, places, (seats >= 0).int(), alpha=2)
        return tokens

    def _count(self, sample: TokenSequence) -> None:
        history = torch.zeros(self.seen.shape[1], dtype=torch.int32, pin_memory=self.seen.is_cuda)
        history.numpy()[sample.request.prompt] = 1
        np.add.at(history.numpy(), np.array(sample.generated, np.int64), 2)
        self.seen[sample.seat].copy_(history, non_blocking=True)

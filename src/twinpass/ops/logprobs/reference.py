from torch import Tensor

from ..backend import wide


def logprobs(logits: Tensor, ids: Tensor) -> Tensor:
    return wide(logits).log_softmax(1).gather(1, ids.long()[:, None])[:, 0]

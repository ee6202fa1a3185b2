"""The optimiser's averaging of gradients over ranks that each hold the whole model."""

import torch

from twinpass import load_model
from twinpass.train import Optimiser, optimiser


class TwoRanks:
    """This process beside one whose gradients are three times its own. It records the size of each collective."""

    size = 2

    def __init__(self):
        self.summed_bytes = []

    def sum(self, tensor):
        self.summed_bytes.append(tensor.nbytes)
        return tensor.mul_(4)


def test_gradients_are_averaged_in_buckets_of_bounded_size(tiny, monkeypatch):
    monkeypatch.setattr(optimiser, "BUCKET_BYTES", 30_000)
    model = load_model(tiny(), device="cpu")
    model.token_logprobs([[1, 2, 3, 4]])[0].sum().backward()
    means = {name: 2 * weight.grad for name, weight in model.named_parameters()}
    ranks = TwoRanks()
    adam = Optimiser(model, clip=0, ranks=ranks)
    adam.step(lr=0.0)

    torch.testing.assert_close({name: master.grad for name, master in adam.masters.items()}, means, rtol=0, atol=0)
    sizes = [mean.nbytes for mean in means.values()]
    assert max(sizes) > 30_000  # such a one is summed where it lies
    assert all(num_bytes <= 30_000 or num_bytes in sizes for num_bytes in ranks.summed_bytes)
    assert len(ranks.summed_bytes) < len(sizes)

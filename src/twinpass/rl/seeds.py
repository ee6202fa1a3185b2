"""The random numbers of a step. All follow from the run's seed and the step, so a checkpoint needs no random state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def sampling_seeds(run_seed: int, step: int, num_prompts: int) -> list[int]:
    """Return a seed for each prompt of a step's batch, which is the same however many ranks share the batch."""
    words = np.random.SeedSequence([run_seed, step]).generate_state(num_prompts, np.uint64)
    return [int(word) >> 2 for word in words]  # with room for the sampler to add a completion's number


def seed_user_generators(run_seed: int, step: int, rank: int) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU, from which a reward or a tool may draw."""
    python_seed, numpy_seed, torch_seed = np.random.SeedSequence([run_seed, step], spawn_key=[rank]).generate_state(3)
    random.seed(int(python_seed))
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(int(torch_seed))


@contextmanager
def restoring_user_generators() -> Iterator[None]:
    """Give the caller back the states of Python's and NumPy's generators. Every kind of run restores torch's."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

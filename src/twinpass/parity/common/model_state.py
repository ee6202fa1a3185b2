"""Running a user's model without a trace: its state and the random generators are put back afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...layers.quantized import quantized_weights
from ...ops.runtime.private import buffer_table, parameter_table


def attribute_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Return the dicts that hold a module's direct parameters, buffers and other attributes."""
    return [parameter_table(module), buffer_table(module), vars(module)]


@contextmanager
def restoring_state(model: nn.Module) -> Iterator[None]:
    """Clear the model's gradients, and on exit put back its attributes, parameters, buffers and gradients.

    The values of buffers are restored too, since a forward pass may write to them, as batch norm's does. Nothing
    writes to a quantised weight, so those are not copied.
    """
    saved_tables = [(table, dict(table)) for module in model.modules() for table in attribute_tables(module)]
    frozen_ids = {id(buffer) for weight in quantized_weights(model).values() for buffer in weight.buffers()}
    saved_buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers() if id(buffer) not in frozen_ids]
    saved_gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    try:
        for parameter, _ in saved_gradients:
            parameter.grad = None
        yield
    finally:
        for table, entries in saved_tables:
            table.clear()
            table.update(entries)
        for buffer, values in saved_buffers:
            if not torch.equal(buffer, values):
                buffer.data = buffer.data.resize_as_(values).copy_(values)
        for parameter, gradient in saved_gradients:
            parameter.grad = gradient


@contextmanager
def seeded(seed: int) -> Iterator[Callable[[], bool]]:
    """Seed torch's default generators, and put their states back on exit.

    The context yields a function that tells whether any random number has been drawn inside it so far.
    """
    generators = [torch.default_generator, *torch.cuda.default_generators]
    saved_states = [generator.get_state() for generator in generators]
    try:
        seeded_states = [generator.manual_seed(seed).get_state() for generator in generators]

        def drew_random_numbers() -> bool:
            current_states = (generator.get_state() for generator in generators)
            return not all(map(torch.equal, current_states, seeded_states))

        yield drew_random_numbers
    finally:
        for generator, state in zip(generators, saved_states, strict=True):
            generator.set_state(state)

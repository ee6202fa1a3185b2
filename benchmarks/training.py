"""A step of our trainer, and a peer's, on the same ids."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from twinpass.models import CausalLM
from twinpass.train.packing import Row
from twinpass.train.stepper import Stepper

from .timing import Step


def trainers_step(model: CausalLM, ids: Tensor, lr: float) -> Step:
    """As `twinpass train` makes it: from the host's rows to the loss on the host, with fp32 state and clipping."""
    stepper, rows = Stepper(model), [Row(own, own, np.arange(len(own))) for own in ids.cpu().numpy()]

    def step() -> float:
        loss = stepper.launch(rows, lr).tolist()[0]
        stepper.optimiser.zero_grad()
        return loss

    return step


def peers_step(model: nn.Module, ids: Tensor, lr: float, **options: Any) -> Step:
    optimiser = torch.optim.AdamW([own for own in model.train().parameters() if own.requires_grad], lr, fused=True)

    def step() -> Tensor:
        loss = model(input_ids=ids, labels=ids, **options).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step

"""A step of our trainer and a step of a transformers model, on the same token ids. Each step returns its loss."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from twinpass.models import CausalLM
from twinpass.train.data.packing import PackedRow
from twinpass.train.trainer import Trainer

from .timing import TimedStep


def make_trainer_step(model: CausalLM, ids: Tensor, lr: float) -> TimedStep:
    """Make a step of `twinpass train` on `ids[B, T]`, with its fp32 optimiser state and gradient clipping.

    The step runs from packed rows on the host to the loss on the host.
    """
    trainer = Trainer(model, batch_shape=(ids.shape[0], ids.shape[1]))
    rows = [PackedRow(row_ids, row_ids, np.arange(len(row_ids))) for row_ids in ids.cpu().numpy()]

    def step() -> float:
        loss = trainer.train_step(rows, lr).tolist()[0]
        trainer.optimiser.zero_grad()
        return loss

    return step


def make_peer_step(model: nn.Module, ids: Tensor, lr: float, **forward_options: Any) -> TimedStep:
    """Make a step of a transformers model on `ids[B, T]`, with torch's fused AdamW and no gradient clipping."""
    model.train()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trainable, lr, fused=True)

    def step() -> Tensor:
        loss = model(input_ids=ids, labels=ids, **forward_options).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step

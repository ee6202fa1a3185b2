"""AdamW on fp32 master copies of the weights, with gradient clipping."""

from typing import Any

import torch
from torch import Tensor

from ..layers.lora import LoRAWeights
from ..layers.quantized import quantized_weights
from ..models import CausalLM
from ..models.checkpoint.files import EMBEDDING
from ..models.families import FAMILIES
from ..models.families.common import OptimiserRecipe
from ..ops.runtime.backend import wide_dtype
from ..ops.runtime.private import copy_each, norm_of_each
from .ranks import Ranks, is_sharded, local

_MOMENTS = ("exp_avg", "exp_avg_sq")
BUCKET_BYTES = 256 * 2**20  # the most memory that averaging gradients over the ranks takes beside them


class Optimiser:
    """AdamW for the weights that need gradients, by the recipe of the model's family. Only large matrices decay.

    A weight in 16 bits has a master copy in fp32, which takes the updates and is then rounded into the weight. A wider
    weight is its own master. Under FSDP a master is this rank's shard.
    """

    def __init__(
        self, model: CausalLM, weight_decay: float = 0.0, clip: float = 1.0, ranks: Ranks | None = None
    ) -> None:
        _check_trainable(model)
        self.clip = clip
        self.ranks = ranks or Ranks(model.device)
        master_dtype = wide_dtype(model.dtype)
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.masters = {name: local(weight).to(master_dtype) for name, weight in self.weights.items()}
        self._copied_names = [name for name, weight in self.weights.items() if weight.dtype != master_dtype]

        family = FAMILIES.get(model.config.model_type)  # a model of transformers' may be of none of ours
        recipe = OptimiserRecipe() if family is None else family.optimiser
        groups = _parameter_groups(self.masters, weight_decay, recipe)
        self._adam: Any = torch.optim.AdamW(groups, betas=recipe.betas, eps=recipe.eps, fused=True)
        # AdamW would make its state in the first step, but a checkpoint is read into it before that.
        for master in self.masters.values():
            self._adam.state[master] = {moment: torch.zeros_like(master) for moment in _MOMENTS}
            self._adam.state[master]["step"] = master.new_zeros((), dtype=torch.float32)

    def accumulate(self) -> None:
        """Move the weights' gradients into the masters' sums in fp32."""
        new_sums: list[Tensor] = []
        gradients_to_widen: list[Tensor] = []
        for weight, master in zip(self.weights.values(), self.masters.values(), strict=True):
            if weight.grad is None:
                continue
            gradient = local(weight.grad)
            weight.grad = None
            if master.grad is not None:
                master.grad += gradient
            elif gradient.dtype == master.dtype:
                master.grad = gradient.contiguous()
            else:
                master.grad = torch.empty_like(master)
                new_sums.append(master.grad)
                gradients_to_widen.append(gradient)
        if new_sums:
            copy_each(new_sums, gradients_to_widen)

    def step(self, lr: float | Tensor, loss: Tensor | None = None) -> Tensor:
        """Update the weights, and return the gradients' norm without waiting for it.

        If the norm or the loss is not finite, nothing changes. A CUDA graph can hold the step if `lr` is an fp32 scalar
        on the device.
        """
        self.accumulate()
        self._follow_moved_weights()
        norm = self._reduce_and_measure_gradients()
        is_captured = isinstance(lr, Tensor) and lr.is_cuda and torch.cuda.is_current_stream_capturing()
        for group in self._adam.param_groups:
            group["lr"] = lr * group["lr_factor"]
            group["capturable"] = is_captured  # The fused step is the same either way, but torch checks the flag.
        # The fused step reads these two, which a GradScaler would set. So skipping and clipping happen on the device.
        is_finite = (norm if loss is None else norm + loss).isfinite()
        self._adam.found_inf = (~is_finite).float()
        self._adam.grad_scale = (norm / self.clip).clamp(min=1).float() if self.clip else None
        self._adam.step()
        self._copy_masters_to_weights()
        return norm

    def zero_grad(self) -> None:
        """Drop the accumulated gradients."""
        self._adam.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """Return all that a checkpoint holds, sharded as the weights are. Call `restored` after writing to them."""
        self._follow_moved_weights()
        tensors = {}
        for name, master in self.masters.items():
            weight = self.weights[name]
            tensors[f"weight/{name}"] = _sharded_like(master, weight)
            for moment in _MOMENTS:
                tensors[f"{moment}/{name}"] = _sharded_like(self._adam.state[master][moment], weight)
        return tensors

    def restored(self, steps: int) -> None:
        """Go on from the values that a checkpoint has written into `tensors()`, which are those after `steps` steps."""
        for state in self._adam.state.values():
            state["step"].fill_(steps)
        self._copy_masters_to_weights()

    def _follow_moved_weights(self) -> None:
        """Keep each weight that is its own master so, although an engine has since stacked it with others."""
        for weight, master in zip(self.weights.values(), self.masters.values(), strict=True):
            if weight.dtype == master.dtype and not is_sharded(weight) and weight.data_ptr() != master.data_ptr():
                master.data = weight.detach()

    def _copy_masters_to_weights(self) -> None:
        if self._copied_names:
            weights = [local(self.weights[name]) for name in self._copied_names]
            copy_each(weights, [self.masters[name] for name in self._copied_names])

    def _reduce_and_measure_gradients(self) -> Tensor:
        """Average the gradients over the ranks, and return the 2-norm of them all.

        FSDP has averaged the sharded gradients already, so only the replicated ones are averaged here.
        """
        sharded: list[Tensor] = []
        replicated: list[Tensor] = []
        for name, master in self.masters.items():
            if master.grad is None:
                master.grad = torch.zeros_like(master)
            if is_sharded(self.weights[name]):
                sharded.append(master.grad)
            else:
                replicated.append(master.grad)
        if self.ranks.size > 1 and replicated:
            self._average_over_ranks(replicated)

        squared_norms = []
        if sharded:
            squared_norms.append(_squared_norm(sharded))
            self.ranks.sum(squared_norms[0])  # in place
        if replicated:
            squared_norms.append(_squared_norm(replicated))
        return torch.stack(squared_norms).sum().sqrt()

    def _average_over_ranks(self, gradients: list[Tensor]) -> None:
        """Replace each gradient by its mean over the ranks. Small ones share a collective, in a buffer of its own."""
        for bucket in _in_buckets(gradients):
            if len(bucket) == 1 and bucket[0].is_contiguous():
                self.ranks.sum(bucket[0]).div_(self.ranks.size)
                continue
            flat_mean = self.ranks.sum(torch.cat([gradient.flatten() for gradient in bucket])).div_(self.ranks.size)
            means = flat_mean.split([gradient.numel() for gradient in bucket])
            copy_each(bucket, [mean.view(gradient.shape) for gradient, mean in zip(bucket, means, strict=True)])


def _check_trainable(model: CausalLM) -> None:
    """Raise if the model is quantised and no adapter trains, since the norms and the head would be all that does."""
    adapters = (module for module in model.modules() if isinstance(module, LoRAWeights))
    trains_adapter = any(factor.requires_grad for adapter in adapters for factor in adapter.parameters())
    if not trains_adapter and (quantized := quantized_weights(model)):
        raise ValueError(
            f"{len(quantized)} of the model's weights are quantised, and those cannot be trained; call lora.add(model) "
            "to train an adapter on them, or model.dequantize() to tune all weights as floats"
        )


def _parameter_groups(masters: dict[str, Tensor], weight_decay: float, recipe: OptimiserRecipe) -> list[dict[str, Any]]:
    """Group the masters by their weight decay and the factor on their learning rate."""
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, master in masters.items():
        decays = master.ndim > 1 and name != EMBEDDING and not name.endswith(recipe.no_decay)
        decay = weight_decay if decays else 0.0
        lr_factor = next((factor for ending, factor in recipe.lr_factors if name.endswith(ending)), 1.0)
        groups.setdefault((decay, lr_factor), []).append(master)
    return [
        {"params": members, "weight_decay": decay, "lr_factor": lr_factor}
        for (decay, lr_factor), members in groups.items()
    ]


def _in_buckets(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Divide tensors, in order, into lists of at most `BUCKET_BYTES`. A larger tensor has a list to itself."""
    buckets: list[list[Tensor]] = []
    bucket_bytes = 0
    for tensor in tensors:
        if not buckets or bucket_bytes + tensor.nbytes > BUCKET_BYTES:
            buckets.append([])
            bucket_bytes = 0
        buckets[-1].append(tensor)
        bucket_bytes += tensor.nbytes
    return buckets


def _squared_norm(tensors: list[Tensor]) -> Tensor:
    return torch.stack(list(norm_of_each(tensors))).square().sum()


def _sharded_like(shard: Tensor, weight: Any) -> Tensor:
    """Wrap this rank's tensor as a DTensor with the weight's placement, if the weight is one."""
    if not is_sharded(weight):
        return shard
    return type(weight).from_local(
        shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )

"""The weights of a model that can take an adapter."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..layers import Linear
from ..layers.lora import LoRAWeights
from ..layers.moe import Experts, Router
from ..ops import ExpertLora, Factors
from ..ops.quantized import Weight

GATE_AND_UP = ("gate_proj", "up_proj")  # the halves of the experts' `gate_up_proj`, which can be adapted alone
_LM_HEAD = "lm_head"
_SHARED_EXPERT_GATE = "shared_expert_gate"


class LoRATarget(NamedTuple):
    """One weight that can take an adapter: that of a dense projection or a router, or one projection of the experts."""

    name: str  # the module's, with the part after it if there is one: `model.layers.0.mlp.experts.down_proj`
    module: Linear | Experts
    part: str = ""  # for experts, one of `Experts.ADAPTABLE`

    @property
    def weight(self) -> Weight:
        """A view of the weight without gradients, `[out, in]` or for experts `[E, out, in]`. It may be quantised."""
        if isinstance(self.module, Experts):
            return self.module.projection_weight(self.part)
        weight: Weight = self.module.weight
        return weight.detach() if isinstance(weight, Tensor) else weight

    @property
    def shape(self) -> torch.Size:
        """The shape of the `weight`."""
        return self.weight.shape

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weight's floats."""
        return self.weight.dtype

    @property
    def device(self) -> torch.device:
        """The device of the weight."""
        return self.weight.device

    @property
    def is_router(self) -> bool:
        """Whether the weight is that of an MoE layer's router."""
        return isinstance(self.module, Router)

    @property
    def weighs_experts(self) -> bool:
        """Whether the weight is a router's, or the one row that gates a shared expert."""
        return self.is_router or self.name.rpartition(".")[2] == _SHARED_EXPERT_GATE

    @property
    def aliases(self) -> tuple[str, ...]:
        """The names by which a user may mean this weight. PEFT names a router as a parameter, so that name counts."""
        return (self.name, f"{self.name}.weight") if self.is_router else (self.name,)

    @property
    def experts_name(self) -> str:
        """For a projection of the experts, the name of their module."""
        return self.name.rpartition(".")[0]

    @property
    def adapter(self) -> LoRAWeights | None:
        """The trainable adapter that this weight has, if any."""
        adapter = getattr(self.module.lora, self.part, None) if self.part else self.module.lora
        return adapter if isinstance(adapter, LoRAWeights) else None

    def attach(self, adapter: LoRAWeights) -> None:
        """Make the adapter a submodule of the weight's module, in the same mode of training or evaluation."""
        adapter.train(self.module.training)
        if isinstance(self.module, Linear):
            self.module.lora = adapter
            return
        if not self.module.lora:
            self.module.lora = nn.ModuleDict()
        self.module.lora[self.part] = adapter


def find_targets(model: nn.Module) -> dict[str, LoRATarget]:
    """Return, by name, every weight of the model that can take an adapter. The LM head cannot."""
    targets = []
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    for name, module in modules:
        if isinstance(module, Experts):
            targets += [LoRATarget(f"{name}.{part}".lstrip("."), module, part) for part in module.ADAPTABLE]
        elif isinstance(module, Linear) and name != _LM_HEAD:
            targets.append(LoRATarget(name, module))
    if not targets:
        raise ValueError(
            f"a {type(model).__name__} has none of twinpass's layers; give a model from load_model, or for a "
            "transformers model use PEFT and twinpass.hf.fuse"
        )
    return {target.name: target for target in targets}


def join_gate_and_up(targets: Mapping[str, LoRATarget], factors: Mapping[str, Factors]) -> dict[str, Factors]:
    """Return the factors with each layer's adapters of the experts' gate and up joined into one of `gate_up_proj`.

    Every entry then adapts a whole parameter, as PEFT's files and the engine need. The ranks of joined adapters add up.
    """
    joined = {}
    for name, target_factors in factors.items():
        _, module, part = targets[name]
        if part in ("", "down_proj"):
            joined[name] = target_factors
            continue
        prefix = name.removesuffix(part)
        gate_up_name = f"{prefix}gate_up_proj"
        if gate_up_name not in joined:
            gate_up = ExpertLora(
                gate=factors.get(f"{prefix}gate_proj"),
                up=factors.get(f"{prefix}up_proj"),
                gate_up=factors.get(gate_up_name),
            ).stacked(interleaved=isinstance(module, Experts) and module.interleaved)
            assert gate_up is not None
            joined[gate_up_name] = gate_up
    return joined

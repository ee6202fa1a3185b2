"""The weights of a model that can take an adapter."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from ..layers import Linear
from ..layers.lora import LoRAWeights
from ..layers.moe import Experts, Router
from ..ops import ExpertLora, Factors

HEAD = "lm_head"


class LoRATarget(NamedTuple):
    """A dense projection or a router, named as its module, or a projection of experts, as `experts.down_proj`."""

    name: str
    module: Linear | Experts
    part: str = ""  # one of `Experts.ADAPTABLE`

    @property
    def weight(self) -> Tensor:
        """A view `[out, in]` or `[E, out, in]`, without gradients."""
        if isinstance(self.module, Linear):
            return self.module.weight.detach()
        weight = (self.module.down_proj if self.part == "down_proj" else self.module.gate_up_proj).detach()
        return weight.chunk(2, 1)[self.part == "up_proj"] if self.part in ("gate_proj", "up_proj") else weight

    @property
    def is_router(self) -> bool:
        return isinstance(self.module, Router)

    @property
    def adapter(self) -> LoRAWeights | None:
        found = getattr(self.module.lora, self.part, None) if self.part else self.module.lora
        return found if isinstance(found, LoRAWeights) else None

    def attach(self, adapter: LoRAWeights) -> None:
        adapter.train(self.module.training)
        if isinstance(self.module, Linear):
            self.module.lora = adapter
        else:
            self.module.lora = self.module.lora or nn.ModuleDict()
            self.module.lora[self.part] = adapter


def find_targets(model: nn.Module) -> dict[str, LoRATarget]:
    sites = []
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, Experts):
            sites += [LoRATarget(f"{name}.{part}".lstrip("."), module, part) for part in module.ADAPTABLE]
        elif isinstance(module, Linear) and name != HEAD:
            sites.append(LoRATarget(name, module))
    if not sites:
        raise ValueError(
            f"a {type(model).__name__} has none of twinpass's layers; give a model from load_model, or for a "
            "transformers model use PEFT and twinpass.hf.fuse"
        )
    return {site.name: site for site in sites}


def whole_weights(sites: Mapping[str, LoRATarget], factors: Mapping[str, Factors]) -> dict[str, Factors]:
    """With the adapters of the experts' gate and up joined into one of `gate_up_proj`."""
    found = {}
    for name, own in factors.items():
        experts = name.removesuffix(sites[name].part)
        if sites[name].part in ("", "down_proj"):
            found[name] = own
        elif f"{experts}gate_up_proj" not in found:
            joined = ExpertLora(*(factors.get(experts + part) for part in Experts.ADAPTABLE)).stacked()
            assert joined is not None
            found[f"{experts}gate_up_proj"] = joined
    return found

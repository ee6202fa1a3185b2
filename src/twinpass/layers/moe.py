"""The mixture-of-experts (MoE) feed-forward sublayer: a router, stacked SwiGLU experts, and the load-balancing loss.

In shapes, E is the number of experts, and k the number that each token takes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..ops.moe import moe_add_shared, moe_wide_logits
from ..ops.moe.arguments import ClampedSwiglu, ExpertSizes, SharedExpert, SigmoidScoring, check_sigmoid_scoring
from ..ops.quantized import Weight
from ..ops.quantized.weight import all_weights
from ..ops.runtime.backend import wide
from .hooks import has_hooks, is_unmodified
from .linear import Linear, is_plain_linear
from .lora import LoRAWeights, as_dense_lora
from .mlp import MLP, GatedMLP
from .residual import run_sublayer


class Routing(NamedTuple):
    """What a router has decided for T tokens."""

    logits: Tensor  # [T, E]
    weights: Tensor  # [T, k], with which the chosen experts' outputs are summed
    ids: Tensor  # [T, k], of the chosen experts


class Router(Linear):
    """Scores the experts with a projection, and picks the top k. With `normalize`, a token's k weights sum to 1.

    With `sigmoid` the scores are sigmoids of logits in fp32, and the buffer `e_score_correction_bias[E]` is added to
    them for the choice alone. It stays in fp32, and training does not change it.
    """

    e_score_correction_bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        experts: int,
        k: int,
        normalize: bool,
        *,
        bias: bool = False,
        sigmoid: SigmoidScoring | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(hidden, experts, bias=bias, backend=backend)
        if sigmoid is not None:
            check_sigmoid_scoring(sigmoid, experts, k)
        self.k = k
        self.normalize = normalize
        self.sigmoid = sigmoid
        selection_bias = None if sigmoid is None else torch.zeros(experts, dtype=torch.float32)
        self.register_buffer("e_score_correction_bias", selection_bias)

    def forward(self, input: Tensor) -> Routing:  # type: ignore[override]
        """Route the hidden states `input[T, hidden]`."""
        logits = super().forward(input) if self.sigmoid is None else self._wide_logits(input)
        return self.choose_experts(logits)

    def choose_experts(self, logits: Tensor) -> Routing:
        """Return the routing that follows from `logits[T, E]`."""
        weights, ids = ops.moe_route(
            logits,
            self.k,
            normalize=self.normalize,
            sigmoid=self.sigmoid,
            selection_bias=self.e_score_correction_bias,
            backend=self.backend,
        )
        return Routing(logits, weights, ids)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        """Let `to`, `half` and their like move the selection bias, but not round it.

        A trained bias is a large offset with small differences between the experts, and 16 bits would erase those.
        """
        bias = self.e_score_correction_bias
        super()._apply(fn, recurse)
        converted = self.e_score_correction_bias
        if bias is not None and converted is not None and converted.itemsize < 4:
            self.e_score_correction_bias = bias.to(converted.device)
        return self

    def _wide_logits(self, x: Tensor) -> Tensor:
        """Return the logits `[T, E]` in at least fp32. An adapter's term is computed in the dtype of x."""
        logits = moe_wide_logits(x, self.weight, backend=self.backend)
        if self.bias is not None:
            logits = logits + self.bias
        if self.served_lora is not None:
            logits = logits + ops.add_lora(x.new_zeros(logits.shape), x, self.served_lora, backend=self.backend)
        if self.lora is not None:
            keep = self.lora.dropout_mask(len(x))
            lora = as_dense_lora(self.lora.factors(keep), x.dtype)
            adapter_input = x if keep is None else x * keep
            logits = logits + ops.add_lora(x.new_zeros(logits.shape), adapter_input, lora, backend=self.backend)
        return logits


class Experts(nn.Module):
    """The SwiGLU experts of one layer, with their weights stacked as in transformers.

    The weights are `gate_up_proj[E, 2 * intermediate, hidden]`, gate first, and `down_proj[E, hidden, intermediate]`.
    If `transposed`, each has its last two dimensions swapped, and the outputs of gate and up alternate. With `bias`
    there are also `gate_up_proj_bias[E, 2 * intermediate]` and `down_proj_bias[E, hidden]`. `clamp` replaces SwiGLU.
    Either weight may be a `QuantizedWeight`, whose dimensions are never swapped.

    `lora` holds adapters that belong to the model and can train, under the names in `ADAPTABLE`. `served_lora` holds
    the adapters that requests have asked for, and the engine sets it for one step at a time.
    """

    ADAPTABLE = ("gate_proj", "up_proj", "down_proj", "gate_up_proj")

    gate_up_proj: Weight
    down_proj: Weight

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        *,
        bias: bool = False,
        clamp: ClampedSwiglu | None = None,
        transposed: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.transposed = transposed
        self.gate_up_proj = self._new_weight(experts, outputs=2 * intermediate, inputs=hidden)
        self.gate_up_proj_bias = nn.Parameter(torch.zeros(experts, 2 * intermediate)) if bias else None
        self.down_proj = self._new_weight(experts, outputs=hidden, inputs=intermediate)
        self.down_proj_bias = nn.Parameter(torch.zeros(experts, hidden)) if bias else None
        self.adds_down_bias = True  # Of the ranks that divide the experts, only one does.
        self.clamp = clamp
        self.backend = backend
        self.lora: nn.ModuleDict | None = None
        self.served_lora: ops.ExpertLora | None = None

    def _new_weight(self, experts: int, outputs: int, inputs: int) -> nn.Parameter:
        """Return a stacked weight in this module's layout, drawn as for an `nn.Linear` with that many inputs."""
        weight = torch.empty((experts, inputs, outputs) if self.transposed else (experts, outputs, inputs))
        if not weight.is_meta:
            nn.init.uniform_(weight, -(inputs**-0.5), inputs**-0.5)
        return nn.Parameter(weight)

    @property
    def sizes(self) -> ExpertSizes:
        """The number of experts, and their hidden and intermediate size."""
        return ExpertSizes.of(self.down_proj, self.transposed)

    @property
    def interleaved(self) -> bool:
        """Whether the outputs of gate and up alternate, which they do in the transposed layout alone."""
        return self.transposed

    def projection_weight(self, name: str) -> Weight:
        """Return a view `[E, out, in]` of the weight of one of `ADAPTABLE`, whichever way it is stored.

        A quantised weight stays quantised, so its shape, dtype and device can be read at no cost.
        """
        weight = self.down_proj if name == "down_proj" else self.gate_up_proj
        if isinstance(weight, Tensor):
            weight = weight.detach().mT if self.transposed else weight.detach()
        if name not in ("gate_proj", "up_proj"):
            return weight
        half = 0 if name == "gate_proj" else 1

        def rows_of_half(tensor: Tensor) -> Tensor:
            return tensor[:, half::2] if self.interleaved else tensor.chunk(2, 1)[half]

        return rows_of_half(weight) if isinstance(weight, Tensor) else weight.map_rows(rows_of_half)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Return `[T, hidden]`: for each token, the outputs of its experts `[T, k]`, summed with weights `[T, k]`."""
        return self.forward_with_shared(hidden_states, top_k_index, top_k_weights, shared=None)

    def forward_with_shared(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, shared: SharedExpert | None
    ) -> Tensor:
        """Compute `forward`, and add the output of a shared expert with these weights."""
        lora = self._trained_lora(self.lora, hidden_states.shape[0]) if self.lora else self.served_lora
        return ops.moe_experts(
            hidden_states,
            self.gate_up_proj,
            self.down_proj,
            top_k_index,
            top_k_weights,
            lora=lora,
            gate_up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias if self.adds_down_bias else None,
            clamp=self.clamp,
            transposed=self.transposed,
            shared=shared,
            backend=self.backend,
        )

    def _trained_lora(self, adapters: nn.ModuleDict, tokens: int) -> ops.ExpertLora:
        """Return the adapters as `ops.moe_experts` takes them. Those that read one input share one dropout mask."""
        factors = {}
        mask_by_input: dict[str, Tensor | None] = {}
        for name, adapter in adapters.items():
            assert isinstance(adapter, LoRAWeights)
            input_name = "intermediate" if name == "down_proj" else "hidden"
            if input_name not in mask_by_input:
                mask_by_input[input_name] = adapter.dropout_mask(tokens)
            factors[name] = adapter.factors(mask_by_input[input_name])
        return ops.ExpertLora(
            gate=factors.get("gate_proj"),
            up=factors.get("up_proj"),
            down=factors.get("down_proj"),
            gate_up=factors.get("gate_up_proj"),
        )

    def extra_repr(self) -> str:
        experts, hidden, intermediate = self.sizes
        return f"experts={experts}, hidden={hidden}, intermediate={intermediate}"


class MoE(nn.Module):
    """The sparse feed-forward sublayer. Each token takes k of the experts, and with `normalize` their weights sum to 1.

    `sigmoid` goes to the `Router`, `clamp` and `transposed` go to the `Experts`, and `bias` goes to both. With
    `shared_intermediate`, every token also takes an `MLP` of that size. With `shared_gate`, that MLP's output is
    multiplied by the sigmoid of the projection `shared_expert_gate`. In training, `jitter` multiplies each element of
    the input by a number drawn from `[1 - jitter, 1 + jitter]`.

    The router is stored under `router_name` and the shared MLP under `shared_name`, so that their weights get the names
    that the family's checkpoints use.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        k: int,
        *,
        normalize: bool = True,
        router_name: str = "gate",
        sigmoid: SigmoidScoring | None = None,
        bias: bool = False,
        clamp: ClampedSwiglu | None = None,
        transposed: bool = False,
        shared_intermediate: int = 0,
        shared_name: str = "shared_expert",
        shared_gate: bool = False,
        jitter: float = 0.0,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if shared_gate and not shared_intermediate:
            raise ValueError("shared_gate needs a shared expert; give shared_intermediate")
        self.router_name = router_name
        self.shared_name = shared_name if shared_intermediate else None
        self.jitter = jitter
        self.backend = backend
        self.experts = Experts(
            hidden, intermediate, experts, bias=bias, clamp=clamp, transposed=transposed, backend=backend
        )
        router = Router(hidden, experts, k=k, normalize=normalize, bias=bias, sigmoid=sigmoid, backend=backend)
        self.add_module(router_name, router)
        if shared_intermediate:
            self.add_module(shared_name, MLP(hidden, shared_intermediate, backend=backend))
        self.shared_expert_gate = Linear(hidden, 1, backend=backend) if shared_gate else None

    def forward(self, h: Tensor) -> Tensor:
        """Return the sublayer's output `[..., hidden]` for the normalised hidden states `h[..., hidden]`."""
        shared_mlp = None if self.shared_name is None else getattr(self, self.shared_name)
        return self.forward_with_shared(h, shared_mlp)

    def forward_with_shared(self, h: Tensor, shared_mlp: nn.Module | None) -> Tensor:
        """Compute `forward` with this shared expert, which need not be a submodule."""
        rows = h if h.ndim == 2 else h.reshape(-1, h.shape[-1])
        if self.jitter and self.training:
            rows = rows * torch.empty_like(rows).uniform_(1 - self.jitter, 1 + self.jitter)
        router = getattr(self, self.router_name)
        _, weights, ids = router(rows)
        if shared_mlp is None:
            output = self.experts(rows, ids, weights)
        else:
            output = self._run_with_shared(rows, ids, weights, shared_mlp)
        return output if h.ndim == 2 else output.view(h.shape)

    def _run_with_shared(self, rows: Tensor, ids: Tensor, weights: Tensor, shared_mlp: nn.Module) -> Tensor:
        """Return the routed experts' output `[T, hidden]` plus the shared one's, from one op if nothing is hooked."""
        gate = self.shared_expert_gate
        if is_unmodified(self.experts, Experts) and (shared := _shared_weights(shared_mlp, gate)) is not None:
            return self.experts.forward_with_shared(rows, ids, weights, shared)
        routed = self.experts(rows, ids, weights)
        shared_output = run_sublayer(shared_mlp, rows)
        gate_logits = None if gate is None else gate(rows)
        return moe_add_shared(routed, shared_output, gate_logits, backend=self.backend)


def moe_beside_mlp(moe: nn.Module, mlp: nn.Module, h: Tensor) -> Tensor:
    """Return `moe(h) + mlp(h)` for `h[T, hidden]`, for a block whose shared expert is no submodule of its `MoE`."""
    if isinstance(moe, MoE) and is_unmodified(moe, MoE) and moe.shared_name is None and not moe.jitter:
        return moe.forward_with_shared(h, mlp)
    return moe(h) + mlp(h)


def _shared_weights(mlp: nn.Module, gate: Linear | None) -> SharedExpert | None:
    """Return the weights of a shared expert and of its gate, for `ops.moe_experts` to run in place of the modules.

    It is None until the engine has stacked them, and with a bias, an adapter, a hook or any activation but SiLU.
    """
    if not (isinstance(mlp, GatedMLP) and mlp.activation == "silu" and not has_hooks(mlp) and mlp.can_fuse()):
        return None
    stacked = mlp.stacked[0]
    if len(mlp.stacked) > 1 or stacked.bias is not None or stacked.served_lora is not None:
        return None
    linears = [mlp.down] if gate is None else [mlp.down, gate]
    if not all(is_plain_linear(linear) and linear.bias is None for linear in linears):
        return None
    return SharedExpert(stacked.weight, mlp.down.weight, None if gate is None else gate.weight)


@contextmanager
def recording_routings(routers: Iterable[nn.Module]) -> Iterator[list[Routing]]:
    """Yield a list that gets the output of each call of these routers."""
    routings: list[Routing] = []

    def record(router: nn.Module, inputs: Any, routing: Any) -> None:
        routings.append(Routing(*routing))

    with ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.register_forward_hook(record))
        yield routings


def load_balancing_loss(routings: Sequence[Routing], is_real: Tensor | None = None, *, sigmoid: bool = False) -> Tensor:
    """Return the auxiliary loss of transformers' MoE models, given the routing of each layer.

    It is E times the sum, over the experts, of the share of tokens that chose an expert times its mean probability.
    Both are taken over all layers together. Even routing gives k. Where `is_real[T]` is false, a token is padding and
    does not count. With `sigmoid`, the probabilities are the sigmoid scores over their sum, as in DeepSeek-V3.
    """
    num_experts = routings[0].logits.shape[1]
    log_scores = (F.logsigmoid(wide(routing.logits)) if sigmoid else wide(routing.logits) for routing in routings)
    probabilities = (layer_log_scores.softmax(1) for layer_log_scores in log_scores)
    ids = torch.cat([routing.ids.flatten() for routing in routings])
    if is_real is None:
        num_tokens: int | Tensor = sum(len(routing.ids) for routing in routings)
        votes = torch.ones_like(ids)
    else:
        num_tokens = is_real.sum() * len(routings)
        probabilities = (layer_probabilities * is_real[:, None] for layer_probabilities in probabilities)
        votes = torch.cat([is_real[:, None].expand_as(routing.ids).flatten() for routing in routings]).to(ids.dtype)
    probability_sums = [layer_probabilities.sum(0) for layer_probabilities in probabilities]
    mean_probability = torch.stack(probability_sums).sum(0) / num_tokens
    tokens_per_expert = ids.new_zeros(num_experts).index_add_(0, ids, votes)
    return num_experts * (tokens_per_expert * mean_probability).sum() / num_tokens


def count_active_weights(module: nn.Module, *, trainable_only: bool = False) -> float:
    """Return by how many of a module's weights one token is multiplied. It meets only k of an MoE's experts."""
    shares = {
        weight: getattr(moe, moe.router_name).k / len(moe.experts.down_proj)
        for moe in module.modules()
        if isinstance(moe, MoE)
        for weight in all_weights(moe.experts)
    }
    weights = [weight for weight in all_weights(module) if weight.requires_grad or not trainable_only]
    return sum(weight.numel() * shares.get(weight, 1.0) for weight in weights)

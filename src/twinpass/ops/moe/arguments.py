"""The arguments of the MoE ops: the types of their options and adapters, and the checks of all."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantized import Weight
from ..runtime.backend import contiguous_or_none, expect, expect_floats, wide


class SigmoidScoring(NamedTuple):
    """A router that scores each expert with the sigmoid of its logit, as in DeepSeek-V3 and GLM-4.

    The experts are divided into `groups` equal runs. A group scores the sum of its two best experts, and a token
    chooses only among the experts of its `top_groups` best groups.
    """

    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0  # the factor on the routing weights


class ClampedSwiglu(NamedTuple):
    """The activation `gate * sigmoid(alpha * gate) * (up + 1)` of gpt-oss.

    Before that, gate is clamped to at most `limit`, and up to `[-limit, limit]`.
    """

    alpha: float = 1.702
    limit: float = 7.0


class SharedExpert(NamedTuple):
    """The weights of a SwiGLU expert of intermediate size S that every token takes."""

    gate_up: Weight  # [2 * S, H], gate first
    down: Weight  # [H, S]
    gate: Weight | None = None  # [1, H]; the expert's output is multiplied by `sigmoid(x @ gate.T)`


class Factors(NamedTuple):
    """One adapter of rank r, which adds `(((x * keep) @ a.T) * scale) @ b.T` to each expert's projection of x.

    a and b are rounded to x's dtype as they are applied.
    """

    a: Tensor  # [E, r, in]
    b: Tensor  # [E, out, r]
    scale: float | Tensor = 1.0  # or [T, r], with which tokens choose among adapters that are laid side by side
    keep: Tensor | None = None  # the dropout mask: bool [T, in], the same for all experts of a token


class ExpertLora(NamedTuple):
    """The adapters of the experts' projections, of which any may be absent.

    `gate_up` adapts both halves of the stacked weight through one `a`, as PEFT does.
    """

    gate: Factors | None = None
    up: Factors | None = None
    down: Factors | None = None
    gate_up: Factors | None = None

    def stacked(self, *, interleaved: bool = False) -> Factors | None:
        """Return `gate_up`, `gate` and `up` as one adapter of the stacked weight, or None if all are absent.

        That weight's outputs are all of gate's and then all of up's, or if `interleaved`, one of each in turn.
        """
        parts = [] if self.gate_up is None else [self.gate_up]
        if self.gate is not None:
            parts.append(self.gate._replace(b=_pad_half(self.gate.b, before=0, after=1, interleaved=interleaved)))
        if self.up is not None:
            parts.append(self.up._replace(b=_pad_half(self.up.b, before=1, after=0, interleaved=interleaved)))
        return side_by_side(parts)


def _pad_half(b: Tensor, before: int, after: int, interleaved: bool) -> Tensor:
    """Return the factor `b[E, I, r]` of gate or up as `[E, 2 * I, r]`, with rows of zeros for the other of the two."""
    if interleaved:
        return F.pad(b.unsqueeze(-2), (0, 0, before, after)).flatten(-3, -2)
    half = b.shape[-2]
    return F.pad(b, (0, 0, before * half, after * half))


def side_by_side(parts: Sequence[Factors]) -> Factors | None:
    """Return the sum of several adapters of one weight as one adapter of their summed rank, or None for no parts."""
    if len(parts) < 2:
        return parts[0] if parts else None
    scale = parts[0].scale
    keep = parts[0].keep
    if any(part.keep is not keep or isinstance(part.scale, Tensor) for part in parts):
        raise ValueError("adapters of one weight must share their `keep` and have a number as their scale")
    if any(part.scale != scale for part in parts):
        parts = [part._replace(b=wide(part.b) * part.scale) for part in parts]
        scale = 1.0
    a = torch.cat([part.a for part in parts], -2)
    b = torch.cat([part.b for part in parts], -1)
    return Factors(a, b, scale, keep)


class FlatLora(NamedTuple):
    """An adapter as five arguments of a launcher, each of one type. Its a and b are None if there is no adapter."""

    a: Tensor | None = None
    b: Tensor | None = None
    keep: Tensor | None = None
    token_scales: Tensor | None = None  # `Factors.scale`, if that is a tensor
    scale: float = 1.0  # `Factors.scale`, if that is a number


_NO_LORA = FlatLora()


def flatten_lora(factors: Factors | None) -> FlatLora:
    """Return an adapter, or the absence of one, as the launchers take it. Its tensors are contiguous."""
    if factors is None:
        return _NO_LORA
    a = factors.a.contiguous()
    b = factors.b.contiguous()
    keep = contiguous_or_none(factors.keep)
    if isinstance(factors.scale, Tensor):
        return FlatLora(a, b, keep, token_scales=factors.scale.contiguous())
    return FlatLora(a, b, keep, scale=float(factors.scale))


class FlatKind(NamedTuple):
    """How the experts' weights lie and which activation they have, as three arguments of a launcher."""

    transposed: bool = False
    alpha: float | None = None  # `ClampedSwiglu.alpha`, or None for SwiGLU
    limit: float | None = None  # `ClampedSwiglu.limit`, or None for SwiGLU


def flatten_kind(transposed: bool, clamp: ClampedSwiglu | None) -> FlatKind:
    """Return the experts' layout and activation as the launchers take them."""
    if clamp is None:
        return FlatKind(bool(transposed))
    return FlatKind(bool(transposed), float(clamp.alpha), float(clamp.limit))


class ExpertInputs(NamedTuple):
    """All that the kernels' passes take. The tensors are contiguous, and have the shapes that `moe_experts` gives."""

    x: Tensor
    gate_up: Weight
    down: Weight
    topk_ids: Tensor
    topk_weights: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    # the fields of a `FlatLora` for each projection
    gate_up_a: Tensor | None
    gate_up_b: Tensor | None
    gate_up_keep: Tensor | None
    gate_up_token_scales: Tensor | None
    gate_up_scale: float
    down_a: Tensor | None
    down_b: Tensor | None
    down_keep: Tensor | None
    down_token_scales: Tensor | None
    down_scale: float
    # the fields of a `FlatKind`
    transposed: bool
    alpha: float | None
    limit: float | None

    @property
    def k(self) -> int:
        """The experts of each token."""
        return int(self.topk_ids.shape[1])

    @property
    def is_quantized(self) -> bool:
        """Whether either base weight is quantised."""
        return not (isinstance(self.gate_up, Tensor) and isinstance(self.down, Tensor))


MAX_EXPERTS = 4096  # a kernel holds one number for each expert in registers


def check_route(logits: Tensor, k: int) -> None:
    """Check that the logits are floats `[T, E]`, and that k is from 1 to E."""
    if logits.ndim != 2 or not logits.is_floating_point() or not 1 <= logits.shape[1] <= MAX_EXPERTS:
        actual = f"{logits.dtype} {list(logits.shape)}"
        raise ValueError(f"logits must be floats [tokens, experts] with 1 to {MAX_EXPERTS} experts, not {actual}")
    if type(k) is not int or not 1 <= k <= logits.shape[1]:
        raise ValueError(f"k must be an integer from 1 to the {logits.shape[1]} experts, not {k!r}")


def check_sigmoid_scoring(scoring: SigmoidScoring, experts: int, k: int) -> None:
    """Check that the groups divide the experts, and that the chosen groups hold at least k of them."""
    if not isinstance(scoring, SigmoidScoring):
        raise ValueError(f"sigmoid must be an ops.SigmoidScoring, not {type(scoring).__name__}")
    groups, top_groups, scale = scoring
    if type(groups) is not int or groups < 1 or experts % groups or experts // groups < 2:
        raise ValueError(f"groups must divide the {experts} experts into groups of at least 2, and {groups!r} does not")
    if type(top_groups) is not int or not 1 <= top_groups <= groups:
        raise ValueError(f"top_groups must be an integer from 1 to the {groups} groups, not {top_groups!r}")
    if k > top_groups * (experts // groups):
        raise ValueError(f"k is {k}, but {top_groups} groups hold only {top_groups * (experts // groups)} experts")
    if not 0 < scale < math.inf:
        raise ValueError(f"the routing weights' scale must be a positive number, not {scale!r}")


class ExpertSizes(NamedTuple):
    """The sizes E, H and I of a layer's experts."""

    experts: int
    hidden: int
    intermediate: int

    @classmethod
    def of(cls, down: Weight, transposed: bool) -> "ExpertSizes":
        """Read the sizes from `down[E, H, I]`, or if it is `transposed` and not quantised, from `down[E, I, H]`."""
        experts, rows, columns = map(int, down.shape)
        return cls(experts, columns, rows) if transposed and isinstance(down, Tensor) else cls(experts, rows, columns)


def check_experts(
    x: Tensor, gate_up: Weight, down: Weight, topk_ids: Tensor, topk_weights: Tensor, transposed: bool
) -> ExpertSizes:
    """Check that the tensors of `moe_experts` agree in their shapes, dtypes and device, and return their sizes."""
    if x.ndim != 2 or not x.is_floating_point():
        raise ValueError(f"x must be floats [tokens, hidden], not {x.dtype} {list(x.shape)}")
    if down.ndim != 3 or 0 in down.shape or down.shape[0] > MAX_EXPERTS:
        shape = "[E, intermediate, hidden]" if transposed and isinstance(down, Tensor) else "[E, hidden, intermediate]"
        raise ValueError(f"down must be {shape} with E up to {MAX_EXPERTS}, not {list(down.shape)}")
    tokens, hidden_size = x.shape
    sizes = ExpertSizes.of(down, transposed)
    experts, _, intermediate_size = sizes
    _check_weight("down", down, (experts, hidden_size, intermediate_size), x, transposed)
    _check_weight("gate_up", gate_up, (experts, 2 * intermediate_size, hidden_size), x, transposed)
    if topk_ids.ndim != 2 or topk_ids.shape[1] < 1 or topk_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"topk_ids must be int32 or int64 [tokens, k], not {topk_ids.dtype} {list(topk_ids.shape)}")
    expect("topk_ids", topk_ids, (tokens, topk_ids.shape[1]), x, None)
    expect_floats("topk_weights", topk_weights, topk_ids.shape, x)
    return sizes


def _check_weight(name: str, weight: Weight | None, shape: tuple[int, ...], x: Tensor, transposed: bool) -> None:
    """Check a weight `[..., out, in]` for the input x. A quantised one is never transposed, and suits any dtype."""
    if not isinstance(weight, Tensor):
        expect(name, weight, shape, x, None)
    elif transposed:
        expect(name, weight, (*shape[:-2], shape[-1], shape[-2]), x, x.dtype)
    else:
        expect(name, weight, shape, x, x.dtype)


def check_clamp(clamp: ClampedSwiglu) -> None:
    """Check that the activation's two numbers are positive and finite."""
    if not isinstance(clamp, ClampedSwiglu):
        raise ValueError(f"clamp must be an ops.ClampedSwiglu, not {type(clamp).__name__}")
    if not (0 < clamp.alpha < math.inf and 0 < clamp.limit < math.inf):
        raise ValueError(f"clamp.alpha and clamp.limit must be positive numbers, not {clamp.alpha} and {clamp.limit}")


def check_shared_expert(shared: SharedExpert, x: Tensor) -> None:
    """Check that the shared expert's weights fit each other and the tokens `x[T, H]`."""
    if not isinstance(shared, SharedExpert) or shared.down.ndim != 2 or 0 in shared.down.shape:
        raise ValueError("shared must be an ops.SharedExpert whose down is [hidden, intermediate]")
    hidden_size = x.shape[1]
    intermediate_size = shared.down.shape[1]
    _check_weight("shared.down", shared.down, (hidden_size, intermediate_size), x, transposed=False)
    _check_weight("shared.gate_up", shared.gate_up, (2 * intermediate_size, hidden_size), x, transposed=False)
    _check_weight("shared.gate", shared.gate, (1, hidden_size), x, transposed=False)


def check_shared_output(routed: Tensor, shared: Tensor, gate_logits: Tensor | None) -> None:
    """Check that the tensors of `moe_add_shared` agree in their shapes and device."""
    if routed.ndim != 2 or not routed.is_floating_point():
        raise ValueError(f"routed must be floats [tokens, hidden], not {routed.dtype} {list(routed.shape)}")
    parts = shared.shape[:1] if shared.ndim == 3 else ()
    expect_floats("shared", shared, (*parts, *routed.shape), routed)
    if gate_logits is not None:
        expect_floats("gate_logits", gate_logits, (routed.shape[0], 1), routed)


def check_lora(lora: ExpertLora, x: Tensor, sizes: ExpertSizes) -> None:
    """Check that each adapter fits the tokens `x[T, H]` and experts of these sizes."""
    if not isinstance(lora, ExpertLora):
        raise ValueError(f"lora must be an ops.ExpertLora, not {type(lora).__name__}")
    experts, hidden_size, intermediate_size = sizes
    _check_factors("gate", lora.gate, x, experts, inputs=hidden_size, outputs=intermediate_size)
    _check_factors("up", lora.up, x, experts, inputs=hidden_size, outputs=intermediate_size)
    _check_factors("down", lora.down, x, experts, inputs=intermediate_size, outputs=hidden_size)
    _check_factors("gate_up", lora.gate_up, x, experts, inputs=hidden_size, outputs=2 * intermediate_size)


def _check_factors(name: str, factors: Factors | None, x: Tensor, experts: int, inputs: int, outputs: int) -> None:
    """Check the adapter `lora.<name>`, if there is one, of a weight `[experts, outputs, inputs]`."""
    if factors is None:
        return
    if not isinstance(factors, Factors) or factors.a.ndim != 3 or factors.a.shape[1] < 1:
        raise ValueError(f"lora.{name} must be an ops.Factors whose a is [{experts}, rank, {inputs}]")
    tokens = x.shape[0]
    rank = factors.a.shape[1]
    expect_floats(f"lora.{name}.a", factors.a, (experts, rank, inputs), x)
    expect_floats(f"lora.{name}.b", factors.b, (experts, outputs, rank), x)
    expect(f"lora.{name}.keep", factors.keep, (tokens, inputs), x, torch.bool)
    if isinstance(factors.scale, Tensor):
        expect_floats(f"lora.{name}.scale", factors.scale, (tokens, rank), x)
        if factors.scale.requires_grad:
            raise ValueError(f"lora.{name}.scale gets no gradient; detach it")
    elif not -math.inf < factors.scale < math.inf:
        raise ValueError(f"lora.{name}.scale must be finite, not {factors.scale}")

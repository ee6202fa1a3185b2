"""New values for the quantised weights of a model that is being served. They are written in place, so graphs stay."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..layers.quantized import is_transposed, quantized_weights
from ..models import CausalLM
from ..models.checkpoint.names import QUANTIZATION_CONFIG
from ..models.quantization.rounding import dtype_to_round_from, round_weight, scheme_layout
from ..ops.quantized import QuantizedWeight, Weight
from ..ops.quantized.weight import FORMAT_KEY


class QuantizedUpdates:
    """Checks and converts what `update_weights` is given for a model's quantised weights.

    Floats, under the weight's name, are taken if the model was quantised as it was loaded. The tensors
    that a quantised model's `state_dict` has for a weight are taken if they have the layout of the served ones.
    """

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        is_from_checkpoint = bool(getattr(model.config, QUANTIZATION_CONFIG, None))
        self._scheme = None if is_from_checkpoint else model.quantization
        self._weights = quantized_weights(model)

    def is_stored_tensor(self, name: str) -> bool:
        """Return whether this names a tensor within a quantised weight, such as its codes, that can be replaced."""
        weight_name = name.rpartition(".")[0]
        if weight_name in self._weights and self._model.weight_slices:
            raise ValueError(f"with tensor_parallel_size above 1 the codes of {weight_name} cannot be replaced")
        return weight_name in self._weights

    def check(self, values: Mapping[str, Tensor]) -> None:
        """Raise unless all the values for quantised weights can be written. Their shapes are right."""
        for name, weight in self._weights.items():
            stored = {key: values.get(f"{name}.{key}") for key in weight.state_dict()}
            has_stored = any(value is not None for value in stored.values())
            if has_stored and name in values:
                raise ValueError(f"{name} is given twice, as floats and as codes with scales; leave one out")
            if has_stored:
                self._check_stored(name, weight, stored)
            elif name in values:
                self._check_floats(name, weight, values[name])

    def convert(self, name: str, value: Tensor) -> Weight:
        """Return a checked value as the whole model holds it. It is quantised on a GPU if either side is on one."""
        weight = self._weights.get(name)
        if weight is None:
            return value
        assert self._scheme is not None
        floats = value.detach().to(value.device if value.is_cuda else weight.device, _rounding_dtype(weight, value))
        transposed = is_transposed(self._model, name)
        layout = scheme_layout(self._scheme, in_features=floats.shape[-2 if transposed else -1])
        return round_weight(name, floats, layout, transposed=transposed)

    def _check_floats(self, name: str, weight: QuantizedWeight, value: Tensor) -> None:
        if self._scheme is None:
            raise ValueError(
                f"{name} is {weight.format} in the checkpoint, and new floats cannot be rounded as its maker did; "
                "load a float checkpoint with quantization=, or train an adapter and call update_adapter"
            )
        if value.itemsize == 1:
            raise ValueError(f"{name} is {value.dtype}, which lacks its scales; give floats of 16 bits or more")
        dtype = _rounding_dtype(weight, value)
        if not torch.stack(value.detach().aminmax()).to(dtype).isfinite().all():
            raise ValueError(f"{name} is not finite in {dtype}, so it cannot be quantised")

    def _check_stored(self, name: str, weight: QuantizedWeight, stored: Mapping[str, Tensor | None]) -> None:
        for key, value in stored.items():
            if value is None:
                raise ValueError(f"{name} is quantised, so give its tensors together: {', '.join(stored)}")
            if key == FORMAT_KEY:
                weight.check_format(value, name)
                continue
            served = weight.get_buffer(key)
            if value.dtype != served.dtype:
                raise ValueError(f"{name}.{key} is {value.dtype}, and the model's is {served.dtype}; quantise alike")
            if key == "input_order" and not torch.equal(value.to(served.device), served):
                raise ValueError(f"{name} has another activation order than the model's; start a new LLM for it")


def _rounding_dtype(weight: QuantizedWeight, value: Tensor) -> torch.dtype:
    """Return the dtype from which new floats are rounded. Scales get that dtype, except for FP8's, which are fp32."""
    return dtype_to_round_from(value.dtype, weight.dtype) if weight.format == "fp8" else weight.scales.dtype

"""Two modules that are called with the same arguments."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...layers.quantized import all_weights
from ...ops.runtime.private import torch_function_disabled
from ..common.names import named_parameters
from ..common.nested import find_tensors, map_tensors
from ..common.precision import ERROR_FLOOR, main_dtype
from .hooks import MODEL_OUTPUT, TensorsByPath, Tracer
from .matching import Signatures, TensorSignature, pair_outputs
from .pair import AlignOptions, Gradients, ModelPair, ModelVariant, device_of


class ModulePair(ModelPair):
    """Calls each model as `model(*args, **kwargs)` and, with `backward`, backpropagates one random grad_output.

    The candidate must run first and the truth second, since those runs settle which outputs get a grad_output.
    """

    def __init__(
        self,
        candidate: nn.Module,
        reference: nn.Module,
        options: AlignOptions,
        *,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None = None,
        backward: bool = False,
    ) -> None:
        # All arguments by name, the positional ones first and named by their positions.
        self._arguments = {str(position): value for position, value in enumerate(args)} | dict(kwargs or {})
        self._num_positional = len(args)
        inputs = find_tensors(self._arguments)
        input_tensors = list(inputs.values())
        self._input_dtype = main_dtype(input_tensors[:1]) or main_dtype(input_tensors)
        # The narrower dtype counts: weights in float32 beside 16-bit inputs are master weights, or a norm's.
        dtypes = [dtype for dtype in (main_dtype(all_weights(candidate)), self._input_dtype) if dtype in ERROR_FLOOR]
        self._candidate_input_dtype = min(dtypes, key=lambda dtype: dtype.itemsize, default=None)
        default_dtype = self._candidate_input_dtype or torch.float32
        super().__init__(candidate, reference, options, default_dtype=default_dtype, backward=backward)

        self._input_row_names = _name_differentiated_inputs(inputs) if backward else {}
        self._candidate_outputs: Signatures = {}
        self._differentiated_outputs: dict[str, str] = {}  # the reference's path by the candidate's

    def call_model(self, variant: ModelVariant, tracer: Tracer) -> Gradients:
        """Call one model on copies of the arguments, and return the gradients of its inputs and parameters."""
        model = self.candidate if variant == "candidate" else self.reference
        differentiated = self._paired_parameters(variant) if self.backward else {}
        device = device_of(self.reference if variant == "truth" else self.candidate)

        def prepare_input(path: str, tensor: Tensor) -> Tensor:
            tensor = self._cast_input(variant, tensor.detach().to(device or tensor.device, copy=True))
            if path not in self._input_row_names:
                return tensor
            differentiated[self._input_row_names[path]] = tensor.requires_grad_()
            return tensor.clone()  # the model may write to its input, which autograd forbids for a leaf

        kwargs = dict(map_tensors(self._arguments, prepare_input))
        args = [kwargs.pop(str(position)) for position in range(self._num_positional)]
        output = model(*args, **kwargs)
        outputs = find_tensors(tracer.visit_output(MODEL_OUTPUT, output))
        tracer.remove_hooks()
        if variant == "candidate":
            self._candidate_outputs = _signatures(outputs)
        if not self.backward:
            return {}

        if variant == "truth":
            self._differentiated_outputs = {
                candidate_path: reference_path
                for candidate_path, reference_path in pair_outputs(
                    self._candidate_outputs, _signatures(outputs)
                ).items()
                if outputs[reference_path].requires_grad
            }
        self._backpropagate(variant, outputs)
        return {name: None if leaf.grad is None else leaf.grad.to_dense() for name, leaf in differentiated.items()}

    def _cast_input(self, variant: ModelVariant, tensor: Tensor) -> Tensor:
        """Return an input in the dtype in which this variant takes it."""
        dtype = {"candidate": self._candidate_input_dtype, "truth": self.truth_dtype, "plain": self.dtype}[variant]
        if tensor.dtype == self._input_dtype:
            # It is rounded to the candidate's dtype first, so that every variant starts from the same values.
            return tensor.to(self._candidate_input_dtype).to(dtype)
        if tensor.is_floating_point() and variant == "truth":
            return tensor.to(dtype)
        return tensor

    def _paired_parameters(self, variant: ModelVariant) -> dict[str, Tensor]:
        """Return the variant's parameters by the candidate's names, trainable wherever the candidate's are."""
        candidate_parameters = named_parameters(self.candidate)
        if variant == "candidate":
            return dict(candidate_parameters)
        reference_parameters = named_parameters(self.reference, duplicates=True)
        paired: dict[str, Tensor] = {}
        for name, parameter in candidate_parameters.items():
            counterpart = reference_parameters.get(self.names.reference_parameter_name(name) or "")
            if counterpart is not None:
                # This is the temporary parameter of a cast, so the flag on the user's own stays as it is.
                paired[name] = counterpart.requires_grad_(counterpart.requires_grad or parameter.requires_grad)
        return paired

    def _backpropagate(self, variant: ModelVariant, outputs: TensorsByPath) -> None:
        """Run the backward pass from the paired outputs, with grad_outputs that are the same for every variant."""
        roots = []
        grad_outputs = []
        for index, (candidate_path, reference_path) in enumerate(self._differentiated_outputs.items()):
            output = outputs.get(candidate_path if variant == "candidate" else reference_path)
            if output is None or not output.requires_grad:
                continue
            generator = torch.Generator().manual_seed(self.options.seed + index + 1)
            with torch_function_disabled():
                # bfloat16 has eight significant bits, which every dtype holds exactly.
                values = torch.randn(output.numel(), generator=generator, dtype=torch.float32).bfloat16()
                grad_outputs.append((values * self.gradient_scale).to(output).view(output.shape))
            roots.append(output)
        if roots:
            torch.autograd.backward(roots, grad_outputs)


def _name_differentiated_inputs(inputs: TensorsByPath) -> dict[str, str]:
    """Return the name in the report of each input whose gradient is compared, by the input's path.

    Those are the floating inputs that require a gradient or, if none does, all floating inputs.
    """
    floating_paths = [path for path, tensor in inputs.items() if tensor.is_floating_point()]
    paths = [path for path in floating_paths if inputs[path].requires_grad] or floating_paths
    return {path: "(input)" if len(paths) == 1 else f"(input {path})" for path in paths}


def _signatures(tensors: TensorsByPath) -> Signatures:
    return {path: TensorSignature.of(tensor) for path, tensor in tensors.items()}

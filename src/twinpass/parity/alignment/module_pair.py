"""Two modules that are called with the same arguments."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..common.model_state import device_of, main_dtype
from ..common.names import parameters
from ..common.nested import Form, Forms, find_tensors, map_tensors, pair_outputs
from .errors import FLOOR
from .hooks import RESULT, Tracer
from .pair import Gradients, Pair, Role, Settings


class ModulePair(Pair):
    def __init__(
        self, candidate: nn.Module, reference: nn.Module, settings: Settings,
        args: tuple[Any, ...], kwargs: Mapping[str, Any], backward: bool,
    ) -> None:  # fmt: skip
        self._arguments = {str(index): value for index, value in enumerate(args)} | dict(kwargs)
        self._positional = len(args)
        inputs = find_tensors(self._arguments)
        self._input_dtype = main_dtype(list(inputs.values())[:1]) or main_dtype(inputs.values())
        self._own_dtype = main_dtype(candidate.parameters())
        # Weights in fp32 beside 16-bit inputs are master weights, or a norm's.
        found = [own for own in (self._own_dtype, self._input_dtype) if own in FLOOR]
        super().__init__(candidate, reference, settings, min(found, key=lambda d: d.itemsize, default=torch.float32))
        self._given_dtype = min(found, key=lambda d: d.itemsize, default=None)
        self.backward = backward
        floating = [path for path, tensor in inputs.items() if tensor.is_floating_point()]
        wanted = [path for path in floating if inputs[path].requires_grad] or floating
        self._inputs = {path: "(input)" if len(wanted) == 1 else f"(input {path})" for path in wanted if backward}
        self._results: Forms = {}  # the candidate's
        self._driven: dict[str, str] | None = None  # the results that get a cotangent, as the truth's run finds them

    def call(self, role: Role, tracer: Tracer) -> Gradients:
        module = self.candidate if role == "candidate" else self.reference
        leaves = self._parameters(role) if self.backward else {}
        device = device_of(self.reference if role == "truth" else self.candidate)
        dtype = {"candidate": self._given_dtype, "truth": self.truth_dtype, "plain": self.dtype}[role]

        def prepare(path: str, tensor: Tensor) -> Tensor:
            own = tensor.detach().to(device or tensor.device, copy=True)
            if own.dtype == self._input_dtype:  # every role starts from the same values
                own = own.to(self._given_dtype).to(dtype)
            elif own.is_floating_point() and role == "truth":
                own = own.to(dtype)
            if path not in self._inputs:
                return own
            leaves[self._inputs[path]] = own.requires_grad_()
            return own.clone()  # which the module may write to

        arguments = list(map_tensors(self._arguments, prepare).items())
        output = module(*(value for _, value in arguments[: self._positional]), **dict(arguments[self._positional :]))
        results = find_tensors(tracer.show(RESULT, output))
        tracer.hooking.close()
        if role == "candidate":
            self._results = {path: Form.of(tensor) for path, tensor in results.items()}
        if not self.backward:
            return {}
        if role == "truth":
            pairs = pair_outputs(self._results, {path: Form.of(tensor) for path, tensor in results.items()})
            self._driven = {path: own for path, own in pairs.items() if results[own].requires_grad}
        self._backpropagate(role, results)
        return {name: None if leaf.grad is None else leaf.grad.to_dense() for name, leaf in leaves.items()}

    def _parameters(self, role: Role) -> dict[str, Tensor]:
        mine = parameters(self.candidate)
        if role == "candidate":
            return dict(mine)
        theirs, paired = parameters(self.reference, duplicates=True), {}
        for name, parameter in mine.items():
            partner = theirs.get(self.names.translate_parameter(name) or "")
            if partner is not None:  # a stand-in, so the user's flag stays
                paired[name] = partner.requires_grad_(partner.requires_grad or parameter.requires_grad)
        return dict(paired)

    def _backpropagate(self, role: Role, results: dict[str, Tensor]) -> None:
        outputs, cotangents = [], []
        for number, (path, own) in enumerate((self._driven or {}).items()):
            output = results.get(path if role == "candidate" else own)
            if output is not None and output.requires_grad:
                generator = torch.Generator().manual_seed(self.settings.seed + number + 1)
                with torch._C.DisableTorchFunction():  # eight bits, which every dtype holds exactly
                    values = torch.randn(output.numel(), generator=generator, dtype=torch.float32).bfloat16()
                    cotangents.append((values * self.gradient_scale).to(output).view(output.shape))
                outputs.append(output)
        if outputs:
            torch.autograd.backward(outputs, cotangents)

"""Reading a quantised checkpoint into `QuantizedWeight`s, one at a time and without loss."""

import logging
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from ...ops.quantized import QuantizedWeight, Weight
from ..checkpoint import files
from ..checkpoint.files import Destination, StoredNames, StoredTensor, TensorHeader
from .file_format import FileFormat, StoredWeight
from .grouping import group_tensors, module_name
from .joining import join_experts, obstacle_to_joining

logger = logging.getLogger(__name__)

_NAN_EXPONENT = 255


class QuantizedHeader(NamedTuple):
    """Where the tensors of one quantised matrix, or of a stack of them, are stored."""

    module_names: Sequence[str]  # as in `StoredWeight`
    tensors: Mapping[str, StoredTensor]  # by their roles


Header = TensorHeader | QuantizedHeader
StoredPart = tuple[Header, Destination]  # a stored weight, and its place in a parameter


class QuantizedCheckpoint:
    """The files of a quantised model. Use it as a context, in which they stay open.

    `headers` describes each weight that the model runs, under the name that it would have in a float checkpoint.
    `transposed` names the parameters that are `[E, in, out]` as floats.
    """

    def __init__(self, folder: Path, names: StoredNames, file_format: FileFormat, transposed: Container[str]) -> None:
        self._folder = folder
        self._format = file_format
        self._transposed = transposed
        self._closing = ExitStack()
        self._shards: dict[Path, Any] = {}
        self._dequantized: dict[str, list[str]] = {}  # the names of parameters, by the reason
        self._num_zero_biases = 0

        grouped = group_tensors(files.find_used_tensors(folder, names), file_format, StoredTensor.is_float)
        self._activation_scales = grouped.activation_scales
        self.headers: dict[str, Header] = {name: tensor.header() for name, tensor in grouped.floats.items()}
        for name, tensors in grouped.quantized.items():
            stored_key = next(iter(tensors.values())).key
            self.headers[name] = QuantizedHeader(names.spellings(module_name(name), like=stored_key), tensors)
        if not grouped.quantized:
            raise ValueError(
                f"the config has a quantization_config, and the weights in {folder} are all floats, as after a merge; "
                "remove that entry, or override it with None (in a command, --set quantization_config=null)"
            )

    def __enter__(self) -> "QuantizedCheckpoint":
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    def check(self, destinations: Mapping[str, Destination], parameters: Mapping[str, Tensor]) -> None:
        """Refuse the checkpoint unless its names, shapes and dtypes are those that its config implies."""
        self._drop_zero_biases(destinations)
        wanted = {name: destination.stored_shape(parameters) for name, destination in destinations.items()}
        stored = {
            name: header.shape if isinstance(header, TensorHeader) else wanted.get(name, ())
            for name, header in self.headers.items()
        }
        files.expect_shapes(stored, wanted, self._folder)
        for name, header in self.headers.items():
            if isinstance(header, QuantizedHeader):
                with self._explaining(header):
                    tensors = {role: tensor.without_values() for role, tensor in header.tensors.items()}
                    shape = self._matrix_shape(destinations[name], parameters[destinations[name].parameter])
                    self._format.check(StoredWeight(header.module_names, tensors, shape))

    def read(
        self,
        name: str,
        parameter: Tensor,
        pieces: Sequence[StoredPart],
        device: torch.device,
        *,
        may_stay_quantized: bool,
    ) -> Weight:
        """Read a whole parameter, some of whose pieces are quantised. If it cannot be, the result is fp32."""
        matrices = {
            index: self._read_matrices(header, self._matrix_shape(destination, parameter), device)
            for index, (header, destination) in enumerate(pieces)
            if isinstance(header, QuantizedHeader)
        }
        if not may_stay_quantized:
            obstacle: str | None = "twinpass keeps such modules in floats"
        elif len(matrices) < len(pieces):
            obstacle = "some of their experts are stored as floats"
        elif parameter.ndim == 2:
            return matrices[0][0]
        else:
            experts = _by_expert(len(parameter), [destination for _, destination in pieces], list(matrices.values()))
            if (obstacle := obstacle_to_joining(experts)) is None:
                return join_experts(experts)
        self._dequantized.setdefault(str(obstacle), []).append(name)

        floats = torch.empty(parameter.shape, dtype=torch.float32, device=device)
        for index, (header, destination) in enumerate(pieces):
            target = floats[destination.part]
            if isinstance(header, TensorHeader):
                stored = self._read_tensor(header.file, header.key)
                target.copy_(stored.mT if destination.transposed else stored)
                continue
            target = target.mT if name in self._transposed else target
            for rows, matrix in zip([target] if target.ndim == 2 else target, matrices[index], strict=True):
                rows.copy_(matrix.dequantize(torch.float32))
        return floats

    def report(self) -> None:
        """Log, once for each kind, what was stored and is not held as it was."""
        for reason, names in self._dequantized.items():
            logger.warning("%s: dequantised %s, since %s", self._folder, files.abbreviate(names), reason)
        if self._activation_scales:
            logger.warning(
                "%s: the stored scales of activations (%s) are not used: an FP8 product finds its input's scales as it "
                "runs, and the KV cache is not quantised",
                self._folder,
                ", ".join(f"{len(tensors)} {ending}" for ending, tensors in self._activation_scales.items()),
            )
        if self._num_zero_biases:
            logger.info("%s: %d biases that are all zero are not kept", self._folder, self._num_zero_biases)
        for remark, level in self._format.remarks.items():
            logger.log(level, "%s: %s", self._folder, remark)

    def _drop_zero_biases(self, destinations: Container[str]) -> None:
        """Forget the biases of zeros that AutoGPTQ gives every quantised projection, whether it had one or not."""
        for name, header in list(self.headers.items()):
            if not name.endswith(".bias") or name in destinations or not isinstance(header, TensorHeader):
                continue
            if not isinstance(self.headers.get(name.removesuffix("bias") + "weight"), QuantizedHeader):
                continue
            if self._read_tensor(header.file, header.key).any():
                raise ValueError(f"{header.key} in {self._folder} is not zero, and the config gives it no bias")
            del self.headers[name]
            self._num_zero_biases += 1

    def _matrix_shape(self, destination: Destination, parameter: Tensor) -> tuple[int, ...]:
        """Return the shape `[..., out, in]` of the quantised weight that goes to this destination."""
        part = parameter.detach()[destination.part]
        return tuple((part.mT if destination.parameter in self._transposed else part).shape)

    def _read_matrices(
        self, header: QuantizedHeader, shape: tuple[int, ...], device: torch.device
    ) -> list[QuantizedWeight]:
        tensors = {role: self._read_tensor(tensor.file, tensor.key) for role, tensor in header.tensors.items()}
        with self._explaining(header):
            return convert(StoredWeight(header.module_names, tensors, shape), self._format, device)

    def _read_tensor(self, file: Path, key: str) -> Tensor:
        if file not in self._shards:  # Opening one parses its header, which may list tens of thousands of tensors.
            self._shards[file] = self._closing.enter_context(safe_open(file, "pt"))
        return self._shards[file].get_tensor(key)

    @contextmanager
    def _explaining(self, header: QuantizedHeader) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"cannot read the quantised {header.module_names[0]} in {self._folder}: {error}") from None


def convert(stored: StoredWeight, file_format: FileFormat, device: torch.device) -> list[QuantizedWeight]:
    """Convert a checked matrix, or each one of a stack. Raise if a scale is not finite."""
    matrices = list(file_format.matrices(stored, device))
    for matrix in matrices:
        scales = matrix.scales
        if not (scales != _NAN_EXPONENT if scales.dtype == torch.uint8 else scales.isfinite()).all():
            raise ValueError("its scales hold NaN or infinity")
    return matrices


def dequantize_tensors(tensors: Mapping[str, Tensor], file_format: FileFormat, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return tensors that no model of ours runs, such as a vision tower's, as a float checkpoint would hold them."""
    grouped = group_tensors(tensors, file_format, lambda tensor: tensor.is_floating_point() and tensor.itemsize > 1)
    floats = dict(grouped.floats)
    for name, roles in grouped.quantized.items():
        module_names = [module_name(name)]
        try:
            stored = StoredWeight(module_names, roles, file_format.shape_of(module_names, roles))
            file_format.check(stored)
            matrices = convert(stored, file_format, torch.device("cpu"))
        except KeyError as error:
            raise ValueError(f"cannot read the quantised {module_names[0]}: its {error.args[0]} is missing") from None
        except ValueError as error:
            raise ValueError(f"cannot read the quantised {module_names[0]}: {error}") from None
        floats[name] = torch.stack([matrix.dequantize(dtype) for matrix in matrices]).view(stored.shape)
    return floats


def _by_expert(
    num_experts: int, destinations: Sequence[Destination], matrices: Sequence[Sequence[QuantizedWeight]]
) -> list[list[QuantizedWeight]]:
    """Return each expert's matrices in the order of their rows, given those that go to each destination."""
    experts: list[dict[int, QuantizedWeight]] = [{} for _ in range(num_experts)]  # by their first rows
    for destination, stack in zip(destinations, matrices, strict=True):
        chosen, rows = (*destination.part, slice(None), slice(None))[:2]
        assert isinstance(rows, slice), "a stored matrix is a span of an expert's rows"
        for expert, matrix in zip(
            experts[chosen] if isinstance(chosen, slice) else [experts[chosen]], stack, strict=True
        ):
            expert[rows.start or 0] = matrix
    return [[expert[first_row] for first_row in sorted(expert)] for expert in experts]

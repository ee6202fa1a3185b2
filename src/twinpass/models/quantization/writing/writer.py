"""`QuantizedWriter`: the tensors and the `quantization_config` that a quantised model is saved as."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from torch import Tensor

from ....ops.quantized import QuantizedWeight, Weight
from ...checkpoint.expert_layouts import ExpertBlock
from ...checkpoint.files import EMBEDDING, HEAD
from ...checkpoint.names import QUANTIZATION_CONFIG
from ...families import Config, family_of
from ...remainder import Remainder
from ..file_format import read_block
from ..methods import file_format_of
from ..rounding import FP8_WEIGHT_ONLY
from .common import TRANSFORMERS, Contents, Encoding, cannot_write, is_expert
from .compressed_tensors import encode_compressed_tensors
from .fp8_blocks import block_shape, encode_fp8_blocks
from .gptq import encode_gptq
from .mxfp4 import encode_mxfp4
from .nf4 import encode_nf4
from .shards import write_shards

_GATE_UP = ".experts.gate_up_proj"
_STACKS = (_GATE_UP, ".experts.down_proj")


class QuantizedWriter:
    """A plan for saving weights of which some are quantised. Making it raises if no file format holds them all.

    `weights` are by the model's names, and a tied head is left out. `scheme` is the one to which they were rounded
    while loading, if they were.

    Attributes:
        config: The `quantization_config`.
        obstacles: By the name of each tool that cannot read the checkpoint, the reason.
    """

    def __init__(
        self, config: Config, weights: Mapping[str, Weight], remainder: Remainder | None, scheme: str | None = None
    ) -> None:
        self._model_config = config
        self._weights = weights
        self._remainder = remainder
        self._names = family_of(config).quantized_names
        self._source_config = getattr(config, QUANTIZATION_CONFIG, None) or {}
        source_format = file_format_of(self._source_config)
        self._is_weight_only = scheme == FP8_WEIGHT_ONLY or (source_format is not None and source_format.is_weight_only)
        self._floats: dict[str, Tensor] = {}  # by their stored names, as are the matrices
        self._matrices: dict[str, QuantizedWeight] = {}
        self._keeps_remainder_quantized = False

        quantized = {name: weight for name, weight in weights.items() if isinstance(weight, QuantizedWeight)}
        formats = {weight.format for weight in quantized.values()}
        splits_experts = "fp4" not in formats
        if splits_experts:
            check_can_be_written(config, quantized)
        self._sort_weights(splits_experts=splits_experts)
        self._encoding = self._choose_encoding(formats)
        self.config = self._encoding.config
        self.obstacles = dict(self._encoding.obstacles)
        if not self._names.transformers_reads_experts and any(map(is_expert, self._matrices)):
            self.obstacles[TRANSFORMERS] = (
                "it would draw random experts in place of this family's quantised ones, which `twinpass quantize "
                "--keep-float experts` avoids"
            )

    def write(self, folder: Path, max_shard_size: int | str) -> None:
        """Write the weights' files into a folder, converting one matrix at a time."""
        write_shards(folder, self._tensors(), max_shard_size)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._floats.items()
        for module, matrix in self._matrices.items():
            for suffix, tensor in self._encoding.encode(matrix).items():
                yield module + self._encoding.separator + suffix, tensor
        if self._remainder is not None:
            dtype = self._weights[EMBEDDING].dtype
            yield from self._remainder.unused_tensors(dtype, keep_quantized=self._keeps_remainder_quantized).items()

    def _sort_weights(self, *, splits_experts: bool) -> None:
        """Put each weight under its stored name among the floats or the matrices."""
        split_names = set()
        for name, weight in self._weights.items():
            if name.endswith(_GATE_UP) and splits_experts:
                block = ExpertBlock(name.removesuffix(_GATE_UP), len(weight), weight.shape[1] // 2)
                if any(isinstance(self._weights[stack], QuantizedWeight) for stack in (block.gate_up, block.down)):
                    self._split_experts(block)
                    split_names |= {block.gate_up, block.down}
        for name, weight in self._weights.items():
            if name not in split_names:
                self._add(self._names.on_hub(name), weight)

    def _split_experts(self, block: ExpertBlock) -> None:
        """Add the three matrices of each of a block's experts."""
        assert self._names.expert_layout is not None
        for name, (parameter, (expert, rows), _) in self._names.expert_layout(block).items():
            assert isinstance(expert, int)
            assert isinstance(rows, slice)
            stack = self._weights[parameter]
            if isinstance(stack, Tensor):
                self._add(name, stack[expert, rows])
            else:
                self._add(name, stack.expert(expert).rows(*rows.indices(stack.shape[1])[:2]))

    def _add(self, name: str, weight: Weight) -> None:
        name = self._stored_name(name)
        if isinstance(weight, Tensor):
            self._floats[name] = weight
        else:
            self._matrices[name.removesuffix(".weight")] = weight

    def _stored_name(self, name: str) -> str:
        return name if self._remainder is None else self._remainder.stored_name(name)

    def _choose_encoding(self, formats: set[str]) -> Encoding:
        """Pick the file format for the matrices, whose codes have these formats."""
        if "fp4" in formats:
            return encode_mxfp4(self._contents())
        is_stated = self._source_config.get("weight_block_size") is not None
        source_block = read_block(self._source_config, "weight_block_size") if is_stated else None
        has_blocks = source_block or any(matrix.group_size < matrix.columns for matrix in self._matrices.values())
        if formats == {"fp8"} and has_blocks and not self._is_weight_only:
            block = block_shape(self._matrices.values(), source_block)
            self._keeps_remainder_quantized = block == source_block
            return encode_fp8_blocks(self._contents(), block)
        has_order = any(matrix.input_order is not None for matrix in self._matrices.values())
        if ("nf4" in formats and len(formats) > 1) or (has_order and "fp8" in formats):
            kinds = " and ".join(sorted(formats)) + (" in activation order" if has_order else "")
            raise cannot_write(f"it has weights of {kinds}, which no file format holds together")
        encode = encode_nf4 if formats == {"nf4"} else encode_gptq if has_order else encode_compressed_tensors
        return encode(self._contents())

    def _contents(self) -> Contents:
        """List what is quantised and what is not, as the writers of the formats take it."""
        embedding = self._stored_name(EMBEDDING)
        float_matrices = [name for name, tensor in self._floats.items() if tensor.ndim == 2 and name != embedding]
        layers = [name.removesuffix(".weight") for name in (self._stored_name(HEAD), *float_matrices)]
        stacks = [self._stored_name(self._names.on_hub(name)) for name in self._weights if name.endswith(_STACKS)]
        # A float stack's module is named as the model has it, also where the stack itself has another name on the hub.
        modules = [name.rpartition(".")[0] for name in self._weights if name.endswith(_STACKS)]
        parts = dict.fromkeys(
            self._stored_name(self._names.on_hub(module))
            for module, stack in zip(modules, stacks, strict=True)
            if stack in self._floats
        )
        float_layers = [spelling for layer in layers for spelling in self._spellings(layer)]
        float_parts = [spelling for part in parts for spelling in self._spellings(part)]
        if self._remainder is not None:
            float_layers += self._remainder.float_layers(keep_quantized=self._keeps_remainder_quantized)
            float_parts += self._remainder.float_parts(
                self._model_config, keep_quantized=self._keeps_remainder_quantized
            )
        return Contents(
            matrices=self._matrices,
            float_layers=list(dict.fromkeys(float_layers)),
            float_parts=float_parts,
            spellings=self._spellings,
            dtype=self._weights[EMBEDDING].dtype,
            is_weight_only=self._is_weight_only,
        )

    def _spellings(self, module: str) -> list[str]:
        return [module] if self._remainder is None else self._remainder.spellings(module)


def check_can_be_written(config: Config, quantized_names: Collection[str]) -> None:
    """Raise unless the family has a file format for these weights, if they are quantised to any format but MXFP4."""
    names = family_of(config).quantized_names
    if not quantized_names:
        raise ValueError("no weight is left to quantise")
    if not names.has_file_format:
        raise ValueError(f"there is no quantised file format for {config.model_type}; quantise it as it loads")
    if names.expert_layout is None and any(map(is_expert, quantized_names)):
        raise ValueError(
            f"files hold the experts of {config.model_type} only in floats or in MXFP4; quantise the model as it "
            "loads, or keep its experts in floats"
        )

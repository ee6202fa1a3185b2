"""`QuantizedWriter`: the tensors and the `quantization_config` that a quantised model is saved as."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ....ops.quantized import QuantizedWeight, Weight
from ...checkpoint.expert_layouts import ExpertBlock
from ...checkpoint.files import EMBEDDING, HEAD
from ...checkpoint.names import QUANTIZATION_CONFIG
from ...families import Config, family_of
from ...remainder import Remainder
from ..file_format import read_block
from ..rounding import FP8_WEIGHT_ONLY
from .common import Contents, Encoding, cannot_write, is_expert
from .compressed_tensors import encode_compressed_tensors
from .fp8_blocks import block_shape, encode_fp8_blocks
from .gptq import encode_gptq
from .mxfp4 import MXFP4_CONFIG, check_mxfp4, mxfp4_tensors
from .nf4 import encode_nf4
from .shards import write_shards

_GATE_UP = ".experts.gate_up_proj"
_NO_EXPERTS_IN_TRANSFORMERS = "transformers cannot read this family's quantised experts, and would draw random ones."


class QuantizedWriter:
    """A plan for saving weights of which some are quantised. Making it raises if no file format holds them all.

    `weights` are by the model's names, and a tied head is left out. `scheme` is the one to which they were rounded
    while loading, if they were.

    Attributes:
        config: The `quantization_config`.
        caveats: For each tool that cannot read the checkpoint, a sentence that says so.
    """

    def __init__(
        self, config: Config, weights: Mapping[str, Weight], remainder: Remainder | None, scheme: str | None = None
    ) -> None:
        self._model_config = config
        self._weights = weights
        self._remainder = remainder
        self._names = family_of(config).quantized_names
        self._source_config = getattr(config, QUANTIZATION_CONFIG, None) or {}
        self._is_weight_only = scheme == FP8_WEIGHT_ONLY or _has_weight_only_fp8(self._source_config)
        self._floats: dict[str, Tensor] = {}  # by their stored names, as are the next two
        self._matrices: dict[str, QuantizedWeight] = {}
        self._stacks: dict[str, QuantizedWeight] = {}  # the experts of MXFP4, which alone stay stacked
        self._keeps_remainder_quantized = False

        quantized = {name: weight for name, weight in weights.items() if isinstance(weight, QuantizedWeight)}
        formats = {weight.format for weight in quantized.values()}
        has_mxfp4 = "fp4" in formats
        if has_mxfp4:
            check_mxfp4(weights)
        else:
            check_can_be_written(config, quantized)
        self._sort_weights(splits_experts=not has_mxfp4)
        self._encoding = None if has_mxfp4 else self._choose_encoding(formats)
        self.config: dict[str, Any] = MXFP4_CONFIG if self._encoding is None else self._encoding.config
        self.caveats = () if self._encoding is None else self._encoding.caveats
        if not self._names.transformers_reads_experts and any(map(is_expert, self._matrices)):
            others = (caveat for caveat in self.caveats if not caveat.startswith("transformers"))
            self.caveats = (*others, _NO_EXPERTS_IN_TRANSFORMERS)

    def write(self, folder: Path, max_shard_size: int | str) -> None:
        """Write the weights' files into a folder, converting one matrix at a time."""
        write_shards(folder, self._tensors(), max_shard_size)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._floats.items()
        for name, stack in self._stacks.items():
            yield from mxfp4_tensors(name, stack).items()
        for module, matrix in self._matrices.items():
            assert self._encoding is not None
            for suffix, tensor in self._encoding.encode(matrix).items():
                yield f"{module}.{suffix}", tensor
        if self._remainder is not None:
            dtype = self._weights[EMBEDDING].dtype
            yield from self._remainder.unused_tensors(dtype, keep_quantized=self._keeps_remainder_quantized).items()

    def _sort_weights(self, *, splits_experts: bool) -> None:
        """Put each weight under its stored name among the floats, the matrices or the stacks."""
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
        elif weight.ndim == 3:
            self._stacks[name] = weight
        else:
            self._matrices[name.removesuffix(".weight")] = weight

    def _stored_name(self, name: str) -> str:
        return name if self._remainder is None else self._remainder.stored_name(name)

    def _choose_encoding(self, formats: set[str]) -> Encoding:
        """Pick the file format for the matrices, whose codes have these formats."""
        is_stated = self._source_config.get("weight_block_size") is not None
        source_block = read_block(self._source_config, "weight_block_size") if is_stated else None
        has_blocks = source_block or any(matrix.group_size < matrix.columns for matrix in self._matrices.values())
        if formats == {"fp8"} and has_blocks and not self._is_weight_only:
            block = block_shape(self._matrices.values(), source_block)
            self._keeps_remainder_quantized = block == source_block
            return encode_fp8_blocks(self._contents(), block)
        is_gptq = any(matrix.input_order is not None for matrix in self._matrices.values())
        if len(formats) > 1 and ("nf4" in formats or is_gptq):
            kinds = " and ".join(sorted(formats)) + (" in activation order" if is_gptq else "")
            raise cannot_write(f"it has weights of {kinds}, which no file format holds together")
        encode = encode_nf4 if formats == {"nf4"} else encode_gptq if is_gptq else encode_compressed_tensors
        return encode(self._contents())

    def _contents(self) -> Contents:
        """List what is quantised and what is not, as the writers of the formats take it."""
        embedding = self._stored_name(EMBEDDING)
        float_matrices = [name for name, tensor in self._floats.items() if tensor.ndim == 2 and name != embedding]
        layers = [name.removesuffix(".weight") for name in (self._stored_name(HEAD), *float_matrices)]
        parts = [
            self._stored_name(self._names.on_hub(name.removesuffix("gate_up_proj"))).removesuffix(".")
            for name in self._weights
            if name.endswith(_GATE_UP) and self._stored_name(self._names.on_hub(name)) in self._floats
        ]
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


def _has_weight_only_fp8(source_config: Mapping[str, Any]) -> bool:
    """Return whether a `quantization_config` has FP8 weights, and they all take their inputs unrounded."""
    groups = [group for group in (source_config.get("config_groups") or {}).values() if isinstance(group, dict)]
    fp8_groups = [group for group in groups if (group.get("weights") or {}).get("type") == "float"]
    return bool(fp8_groups) and not any(group.get("input_activations") for group in fp8_groups)

"""`load_model`: from a name to a model on its device."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.hyper_residual import HyperConnection
from ..layers.quantized import set_weight
from ..ops.fp8 import has_fp8_tensor_cores
from ..ops.quantized import QuantizedWeight
from ..ops.runtime.backend import EXACT, resolve_backend
from ..ops.runtime.private import is_persistent_buffer
from .causal_lm import CausalLM
from .checkpoint.files import EMBEDDING, HEAD
from .checkpoint.names import QUANTIZATION_CONFIG
from .checkpoint.source import Source
from .config import read_config
from .families import Config, family_of
from .families.common import WeightPlan
from .quantization.file_format import FileFormat
from .quantization.grouping import stored_modules
from .quantization.layout import Layout
from .quantization.methods import check_argument, file_format_of
from .quantization.rounding import FP8_WEIGHT_ONLY, scheme_layout
from .quantization.selection import transposed_weights, weights_to_quantize, without_matches
from .remainder import Remainder

DTYPES = {
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "fp32": torch.float32,
    "float": torch.float32,
    "float64": torch.float64,
    "fp64": torch.float64,
    "double": torch.float64,
}


def load_model(
    path_or_hub_id: str | os.PathLike[str],
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    backend: str = "auto",
    exact: bool = False,
    load_format: str = "auto",
    *,
    revision: str | None = None,
    quantization: str | None = None,
    **config_overrides: Any,
) -> CausalLM:
    """Load a differentiable model, in eval mode. Further keywords replace entries of its config.

    `dtype="auto"` is the checkpoint's on a GPU and float32 elsewhere. `load_format="dummy"` draws seeded random
    weights from the config alone. `revision` is a branch, a tag or a commit of a hub id.

    `quantization` is "fp8", "int4" or "nf4", and rounds a float model's projections and experts as they are read. A
    quantised checkpoint needs no argument. "fp8_weight_only" keeps the products from rounding their input to FP8 too.
    """
    loader = ModelLoader.read(
        path_or_hub_id,
        dtype=dtype,
        device=device,
        backend=backend,
        exact=exact,
        load_format=load_format,
        overrides=config_overrides,
        revision=revision,
        quantization=quantization,
    )
    return loader.build()


@dataclass(frozen=True)
class ModelLoader:
    """All that is settled, and checked, before any weight is read. It can be pickled, for another rank to build."""

    source: Source
    config: Config
    dtype: torch.dtype
    device: torch.device
    backend: str
    dummy: bool  # the weights are random
    exact: bool
    seed: int = 0  # of random weights
    quantization: str | None = None  # the scheme to which float weights are rounded as they are read
    keep_float: tuple[str, ...] = ()  # regular expressions for the names of further weights that are not rounded

    @classmethod
    def read(
        cls,
        name: str | os.PathLike[str],
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        backend: str = "auto",
        exact: bool = False,
        load_format: str = "auto",
        overrides: dict[str, Any] | None = None,
        *,
        revision: str | None = None,
        quantization: str | None = None,
        keep_float: Sequence[str] = (),
    ) -> "ModelLoader":
        """Check the arguments of `load_model`, read the config, and settle all that was left as "auto"."""
        if exact not in (True, False) or backend == EXACT:
            raise ValueError("exact must be True or False, and backend 'auto', 'triton' or 'torch'")
        if load_format not in ("auto", "dummy"):
            raise ValueError(f"load_format must be 'auto' or 'dummy', not {load_format!r}")
        if dtype not in ("auto", *DTYPES, *DTYPES.values()):
            raise ValueError(f"dtype must be auto, bfloat16, float16, float32 or float64, not {dtype!r}")
        if keep_float and (quantization is None or isinstance(keep_float, str)):
            raise ValueError("keep_float must be a list of regular expressions, and needs a quantization")
        device = find_device(device)
        source = Source.find(name, revision)
        config = read_config(source.config_file, overrides or {})
        file_format = _file_format(config)
        check_argument(quantization, file_format)
        if keep_float and file_format is not None:
            raise ValueError("keep_float needs a float checkpoint, and this one is already quantised")
        if dtype == "auto":
            dtype = config.dtype if device.type == "cuda" and config.dtype in DTYPES.values() else torch.float32
        config.dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype
        backend = resolve_backend(backend, device, config.dtype)
        if exact and backend != "triton":
            raise ValueError(f"exact=True needs the Triton back end, which needs a GPU; here it is torch on {device}")
        return cls(
            source,
            config,
            config.dtype,
            device,
            backend,
            dummy=load_format == "dummy",
            exact=exact,
            quantization=quantization,
            keep_float=tuple(keep_float),
        )

    def skeleton(self) -> CausalLM:
        """Build the model on the meta device, where its weights have shapes and no values."""
        with torch.device("meta"):
            return CausalLM(self.config, self.backend, self.source, self.exact)

    @property
    def is_checkpoint_quantized(self) -> bool:
        """Whether the config says that the files hold quantised weights."""
        return bool(getattr(self.config, QUANTIZATION_CONFIG, None))

    def rounded_layouts(self, skeleton: CausalLM) -> dict[str, Layout]:
        """Return the layout of each weight that is read or drawn as floats and then quantised, by name.

        Random weights for a quantised checkpoint get the layouts that its config describes.
        """
        file_format = _file_format(self.config)
        rounds_floats = self.dummy if self.is_checkpoint_quantized else self.quantization is not None
        if not rounds_floats:
            return {}
        transposed = transposed_weights(skeleton)
        stored_names = family_of(self.config).stored_names(self.config)
        layouts = {}
        for name in without_matches(weights_to_quantize(skeleton), self.keep_float):
            in_features = skeleton.get_parameter(name).shape[-2 if name in transposed else -1]
            if file_format is None:
                layouts[name] = scheme_layout(str(self.quantization), in_features)
                continue
            module_names = [spelling for module in stored_modules(name) for spelling in stored_names.spellings(module)]
            if (layout := file_format.planned_layout(module_names, in_features)) is not None:
                layouts[name] = layout
        return layouts

    def build(self, divide: Callable[[CausalLM], None] = lambda _: None) -> CausalLM:
        """Build the model with its weights, in eval mode.

        `divide` may first make the skeleton into one rank's part of the model, and set its `weight_slices`.
        """
        model = self.skeleton()
        whole_parameters: dict[str, Tensor] = model.state_dict(keep_vars=True)
        rounded = self.rounded_layouts(model)
        divide(model)
        if self.dummy and self.config.tie_word_embeddings:
            del whole_parameters[HEAD]
        family = family_of(self.config)
        has_fp8_products = self.backend == "triton" and has_fp8_tensor_cores(self.device)
        plan = WeightPlan(
            config=self.config,
            parameters=whole_parameters,
            slices=model.weight_slices,
            initial_connections=_initial_connections(model),
            device=self.device,
            dtype=self.dtype,
            wide_weights=wide_weight_names(model),
            zero_centered={
                f"{name}.weight" for name, module in model.named_modules() if getattr(module, "zero_centered", False)
            },
            file_format=_file_format(self.config),
            quantizable=set(weights_to_quantize(model)),
            rounded=rounded,
            transposed=transposed_weights(model),
            has_fp8_products=has_fp8_products and self.quantization != FP8_WEIGHT_ONLY,
        )
        weights = family.initial_weights(plan, self.seed) if self.dummy else family.read_weights(plan, self.source)
        floats = {name: weight for name, weight in weights.items() if isinstance(weight, Tensor)}

        # A head that is stored beside a tied embedding and differs from it is kept, as in transformers.
        if self.config.tie_word_embeddings and HEAD in floats and torch.equal(floats[HEAD], floats[EMBEDDING]):
            del floats[HEAD]
        self.config.tie_word_embeddings = HEAD not in floats
        buffers = dict(model.named_buffers())
        state = {name: weight if name in buffers else nn.Parameter(weight) for name, weight in floats.items()}
        state.setdefault(HEAD, state[EMBEDDING])
        quantized = {name: weight for name, weight in weights.items() if isinstance(weight, QuantizedWeight)}
        for name, weight in quantized.items():
            set_weight(model, name, weight)
            state |= weight.state_dict(prefix=f"{name}.")
        model.load_state_dict(state, assign=True)
        if quantized and self.device.type == "cuda":
            torch.cuda.empty_cache()  # The temporaries are of no use to what comes next.
        model.quantization = self.quantization
        model.remainder = None if self.dummy else Remainder.find(self.source, self.config)
        return model.to(self.device).eval()


def find_device(name: str | torch.device) -> torch.device:
    """Return the CPU or the numbered GPU that a user names. "auto" is the current GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {name!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {name} does not exist: torch sees {torch.cuda.device_count()} GPUs; use device='cpu'")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return, by name, the buffers that a checkpoint holds beside the weights, such as a router's selection bias.

    One rank may ask alone, so this does not call `state_dict`, in which FSDP would reshard that rank's weights.
    """
    return {
        f"{module_name}.{name}": buffer
        for module_name, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_persistent_buffer(module, name)
    }


def wide_weight_names(model: CausalLM) -> set[str]:
    """Return the names of the weights and stored buffers that stay in fp32 in a model of 16 bits."""
    connections = {name for name, value in _initial_connections(model).items() if value.ndim == 1}
    endings = family_of(model.config).fp32_weights
    return connections | {name for name in model.state_dict() if name.endswith(endings)}


def _file_format(config: Config) -> FileFormat | None:
    """Return a new reader for the checkpoint's quantised weights, or None if it holds floats."""
    return file_format_of(getattr(config, QUANTIZATION_CONFIG, None))


def _initial_connections(model: CausalLM) -> dict[str, Tensor]:
    """Return the parameters, by name, with which the model's hyper-connections, if any, act as plain residuals."""
    values = {}
    for module_name, module in model.named_modules():
        if isinstance(module, HyperConnection):
            for name, value in module.initial_weights()._asdict().items():
                values[f"{module_name}.{name}"] = value
    return values

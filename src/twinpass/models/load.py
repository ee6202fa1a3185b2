"""`load_model`: from a name to a model on its device."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.hyper_residual import HyperConnection
from ..ops.runtime.backend import EXACT, resolve_backend, wide_dtype
from .causal_lm import CausalLM
from .checkpoint import files as checkpoints
from .checkpoint.expert_layouts import pieces
from .checkpoint.files import EMBEDDING, HEAD
from .checkpoint.slices import WeightSlice
from .checkpoint.source import Source, read_json
from .config import MHC_SUFFIX, read_config
from .families import Config, is_rwkv
from .rwkv_files import read_weights
from .rwkv_init import initial

DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("float64", "fp64", "double"), torch.float64),
}


def load_model(
    path_or_hub_id: str | os.PathLike[str], dtype: str | torch.dtype = "auto", device: str | torch.device = "auto",
    backend: str = "auto", exact: bool = False, load_format: str = "auto", **config_overrides: Any,
) -> CausalLM:  # fmt: skip
    """Load a differentiable model, in eval mode. Further keywords replace entries of its config.

    `dtype="auto"` is the checkpoint's on a GPU and float32 elsewhere. `load_format="dummy"` draws seeded random
    weights from the config alone.
    """
    return ModelLoader.read(path_or_hub_id, dtype, device, backend, exact, load_format, config_overrides).build()


@dataclass(frozen=True)
class ModelLoader:
    """All that is settled, and checked, before any weight is read."""

    source: Source
    config: Config
    dtype: torch.dtype
    device: torch.device
    backend: str
    dummy: bool
    exact: bool
    seed: int = 0  # of random weights

    @classmethod
    def read(
        cls, name: str | os.PathLike[str], dtype: str | torch.dtype = "auto", device: str | torch.device = "auto",
        backend: str = "auto", exact: bool = False, load_format: str = "auto", overrides: dict[str, Any] | None = None,
    ) -> "ModelLoader":  # fmt: skip
        if exact not in (True, False) or backend == EXACT:
            raise ValueError("exact must be True or False, and backend 'auto', 'triton' or 'torch'")
        if load_format not in ("auto", "dummy"):
            raise ValueError(f"load_format must be 'auto' or 'dummy', not {load_format!r}")
        if dtype not in ("auto", *DTYPES, *DTYPES.values()):
            raise ValueError(f"dtype must be auto, bfloat16, float16, float32 or float64, not {dtype!r}")
        place, source = find_device(device), Source.find(name)
        config = read_config(source.config_file, overrides or {})
        if dtype == "auto":
            dtype = config.dtype if place.type == "cuda" and config.dtype in DTYPES.values() else torch.float32
        config.dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype
        backend = resolve_backend(backend, place, config.dtype)
        if exact and backend != "triton":
            raise ValueError(f"exact=True needs the Triton back end, which needs a GPU; here it is torch on {place}")
        return cls(source, config, config.dtype, place, backend, load_format == "dummy", exact)

    def skeleton(self) -> CausalLM:
        with torch.device("meta"):
            return CausalLM(self.config, self.backend, self.source, self.exact)

    def build(self, divide: Callable[[CausalLM], None] = lambda _: None) -> CausalLM:
        """`divide` may make the skeleton into a part of the model, and set its `cuts`."""
        model = self.skeleton()
        wanted: dict[str, Tensor] = dict(model.named_parameters())
        divide(model)
        if self.dummy and self.config.tie_word_embeddings:
            del wanted[HEAD]
        if not is_rwkv(self.config):
            fresh = _fresh_connections(model)
            tensors = dict((self._random if self.dummy else self._stored)(wanted, fresh, model.weight_slices))
        elif self.dummy:
            tensors = dict(initial(self.config, wanted, self.device, self.dtype, self.seed))
        else:
            tensors = read_weights(self.source, self.config, wanted, self.device, self.dtype)
        # A head that is stored beside a tied embedding and differs from it is kept, as in transformers.
        if self.config.tie_word_embeddings and HEAD in tensors and torch.equal(tensors[HEAD], tensors[EMBEDDING]):
            del tensors[HEAD]
        parameters = {name: nn.Parameter(tensor) for name, tensor in tensors.items()}
        self.config.tie_word_embeddings = HEAD not in parameters
        model.load_state_dict({HEAD: parameters[EMBEDDING]} | parameters, assign=True)
        return model.to(self.device).eval()

    def _stored(
        self, wanted: dict[str, Tensor], fresh: dict[str, Tensor], cuts: dict[str, WeightSlice]
    ) -> Iterator[tuple[str, Tensor]]:
        folder = self.source.fetch_weights()
        stored = checkpoints.read_headers(folder)
        if self.config.tie_word_embeddings:
            if EMBEDDING not in stored and HEAD in stored:
                stored[EMBEDDING] = stored.pop(HEAD)
            wanted = {name: tensor for name, tensor in wanted.items() if name != HEAD or HEAD in stored}
        dtypes = {name: self._dtype(name, fresh) for name in wanted}
        if (
            fresh
            and not fresh.keys() & stored
            and not read_json(self.source.config_file)["model_type"].endswith(MHC_SUFFIX)
        ):
            yield from ((name, tensor.to(self.device, dtypes[name])) for name, tensor in fresh.items())
            wanted = {name: tensor for name, tensor in wanted.items() if name not in fresh}
        places = pieces(wanted, stored)
        checkpoints.check(stored, places, wanted, folder)
        shapes = {name: cuts[name].shape(t.shape) if name in cuts else t.shape for name, t in wanted.items()}
        tensors = {name: torch.empty(own, dtype=dtypes[name], device=self.device) for name, own in shapes.items()}
        sliced = {name: (cuts[name], t.shape) for name, t in wanted.items() if name in cuts}
        checkpoints.read_tensors(stored, places, tensors, sliced)
        yield from tensors.items()

    def _dtype(self, name: str, fresh: dict[str, Tensor]) -> torch.dtype:
        """A connection's bias and alphas stay wide: in 16 bits, small updates to them would be lost."""
        wide = name in fresh and fresh[name].ndim == 1
        return wide_dtype(self.dtype) if wide else self.dtype

    def _random(
        self, wanted: dict[str, Tensor], fresh: dict[str, Tensor], cuts: dict[str, WeightSlice]
    ) -> Iterator[tuple[str, Tensor]]:
        generator = torch.Generator(self.device).manual_seed(self.seed)
        for name, like in wanted.items():
            tensor = torch.empty(like.shape, dtype=self._dtype(name, fresh), device=self.device)
            if like.ndim > 1:
                tensor.normal_(0, self.config.initializer_range, generator=generator)
            elif name in fresh:
                tensor.copy_(fresh[name])
            else:
                tensor.fill_(0 if name.endswith("bias") else 1)
            yield name, cuts[name].of(tensor) if name in cuts else tensor


def _fresh_connections(model: CausalLM) -> dict[str, Tensor]:
    """The parameters with which the model's hyper-connections, if it has any, act as plain residuals."""
    connections = [(name, module) for name, module in model.named_modules() if isinstance(module, HyperConnection)]
    return {f"{name}.{key}": value for name, own in connections for key, value in own.initial()._asdict().items()}


def find_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {name!r}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {name} does not exist: torch sees {torch.cuda.device_count()} GPUs; use device='cpu'")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)

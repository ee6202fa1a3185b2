"""`export`: any checkpoint of a run, as a model or an adapter."""

import json
import logging
import tempfile
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import lora
from ..layers.lora import LoRAWeights
from ..lora.attach import save_as_trained_on
from ..lora.reader import find_folder, read_adapter
from ..lora.targets import find_targets
from ..models import CausalLM
from ..models.checkpoint.files import EMBEDDING, HEAD, describe_mismatches
from ..models.checkpoint.names import ADAPTER_CONFIG, MODEL_CONFIG
from ..models.checkpoint.source import Source
from ..models.config import config_differences
from ..models.load import ModelLoader, wide_weight_names
from ..models.tokenizer import eos_token_ids, load_tokenizer, named_tokenizer
from . import checkpoint
from .checkpoint import SETUP_FOLDER, STATE_FILE, AdapterSettings, CheckpointState
from .data.encoding import byte_tokenizer
from .folder import RunFolder, find_model_files
from .model_setup import CONFIGS
from .provenance import BaseModel, Provenance, vocabulary_digest
from .run_record import RUN_FILE
from .settings import PathOrName

logger = logging.getLogger(__name__)


class _Setup(NamedTuple):
    """All that an export needs besides the trained weights."""

    model: CausalLM  # on the meta device
    tokenizer: Any
    eos_token_ids: list[int]
    adapter: AdapterSettings | None


def export(
    checkpoint_or_run: PathOrName,
    out: PathOrName,
    *,
    model: PathOrName | None = None,
    revision: str | None = None,
    tokenizer: PathOrName | None = None,
    adapter: PathOrName | None = None,
    text_only: bool = False,
    merge: bool = False,
) -> Path:
    """Write a checkpoint into the folder `out` as a model, or if the run trains one as an adapter. Return that folder.

    A run's folder stands for its newest checkpoint, or with `keep_best` for its best. `model` and `revision` name the
    base model if it has moved. A checkpoint of format 1 did not record its `model`, `tokenizer` or starting `adapter`,
    so give those that its run was given. What the base model has beside the text model, such as a vision tower, is
    copied from there, unless `text_only` is set. With `merge`, an adapter is written as the float model that
    `lora.merge_and_save` makes of it.
    """
    if find_spec("xxhash") is None:
        raise ValueError("checking a checkpoint needs xxhash; run pip install xxhash")
    if revision is not None and model is None:
        raise ValueError("revision needs model, the hub id of which it is a revision")
    out = Path(out).expanduser()
    folder = _choose_checkpoint(Path(checkpoint_or_run).expanduser())
    _check_destination(out, folder)
    state = checkpoint.verify(folder)
    is_shipped_config = str(model) in CONFIGS and not Path(str(model)).exists()
    base = None if model is None or is_shipped_config else Source.find(model, revision=revision)
    weights = checkpoint.read_weights(folder, state)

    if state.provenance is None:
        setup = _setup_of_format_1(folder, weights, base=base, tokenizer_name=tokenizer, adapter_name=adapter)
    elif tokenizer is not None or adapter is not None:
        raise ValueError(f"{folder} holds its tokenizer and its adapter's settings; give those for format 1 only")
    else:
        setup = _recorded_setup(folder, state)
        remainder = None if text_only else checkpoint.read_remainder(folder)
        needs_base = state.adapter is not None or base is not None or remainder is not None
        if needs_base and (base_model := _check_base_model(folder, state.provenance, base)):
            setup.model.name_or_path = base_model.name
            setup.model.commit = base_model.revision
            if remainder is not None and state.adapter is None:
                source = base or Source.find(base_model.name, revision=base_model.revision)
                remainder = replace(remainder, folder=source.fetch_weights())
        setup.model.remainder = remainder

    if setup.adapter is None:
        if merge:
            raise ValueError(f"{folder} holds a whole model, and no adapter to merge; leave out --merge")
        weights |= checkpoint.read_buffers(folder)
        state_dict = _as_state_dict(setup.model, weights, folder)
        setup.model.save_pretrained(
            out, state_dict=state_dict, tokenizer=setup.tokenizer, eos_token_ids=setup.eos_token_ids
        )
    else:
        _attach_adapter(setup.model, weights, setup.adapter)
        save_adapter = partial(
            save_as_trained_on,
            setup.adapter.base_quantization,
            setup.model,
            tokenizer=setup.tokenizer,
            eos_token_ids=setup.eos_token_ids,
        )
        if merge:
            with tempfile.TemporaryDirectory() as scratch:
                adapter_folder = Path(scratch, folder.name)
                save_adapter(adapter_folder)
                overrides = _config_overrides(setup.model)
                lora.merge_and_save(adapter_folder, out, text_only=text_only, config_overrides=overrides)
        else:
            save_adapter(out)
    kind = "a model" if setup.adapter is None or merge else "an adapter"
    logger.info("Wrote step %d to %s, as %s.", state.step, out, kind)
    return out


def _config_overrides(model: CausalLM) -> dict[str, Any]:
    """Return the entries of a run's config, but for the dtype, that differ from those of its base model."""
    assert model.name_or_path is not None
    base = ModelLoader.read(model.name_or_path, model.config.dtype, "cpu", "torch", revision=model.commit)
    differences = config_differences(json.loads(json.dumps(model.config.to_dict())), base.config)
    return {name: trained for name, (trained, _) in differences.items()}


def _choose_checkpoint(path: Path) -> Path:
    """Return the checkpoint that a user's path stands for."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; give a run's folder or one of its checkpoints")
    run = RunFolder.find(path)
    if run is None:
        if any(checkpoint.is_checkpoint_file(file.name) for file in path.glob("*")):
            return path
        raise ValueError(f"{path} has no {RUN_FILE} or {STATE_FILE}; give a run's folder or one of its checkpoints")
    if not (checkpoints := run.checkpoints()):
        raise ValueError(f"the run in {path} has no checkpoint")
    best = checkpoint.find_best(checkpoints) if run.record.settings.get("keep_best") else None
    return best or checkpoints[-1]


def _check_destination(out: Path, source: Path) -> None:
    """Refuse a folder in which the export would replace a file, or become a part of something else."""
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file; give a folder")
    if taken := [*find_model_files(out), *out.glob(RUN_FILE), *out.glob(STATE_FILE)]:
        raise ValueError(f"{out} already holds {taken[0].name}, and an export replaces nothing; give a new folder")
    if out.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{out} is inside the checkpoint; give another folder")


def _recorded_setup(folder: Path, state: CheckpointState) -> _Setup:
    """Read the config and the tokenizer that a checkpoint holds."""
    model = _skeleton(folder / SETUP_FOLDER / MODEL_CONFIG)
    return _Setup(model, load_tokenizer(folder / SETUP_FOLDER, model.config), state.eos_token_ids, state.adapter)


def _check_base_model(folder: Path, provenance: Provenance, given: Source | None) -> BaseModel | None:
    """Return the base model that an exported adapter names. One on this machine must still have the same weights."""
    recorded = provenance.base_model
    if given is None:
        if recorded is None or recorded.revision is not None:  # a commit on the hub does not change
            return recorded
        if not Path(recorded.name).exists():
            raise ValueError(f"the base model of {folder} is no longer at {recorded.name}; name it with --model")
        given = Source.find(recorded.name)
    if recorded is None:
        raise ValueError(f"{folder} began with random weights, and has no base model; leave out --model")
    found = BaseModel.identify(given)
    provenance.check_base_model(found, folder)
    return found


def _setup_of_format_1(
    folder: Path,
    weights: dict[str, Tensor],
    *,
    base: Source | None,
    tokenizer_name: PathOrName | None,
    adapter_name: PathOrName | None,
) -> _Setup:
    """Put together what a checkpoint of format 1 lacks, from its run's `run.json` and from what the user names."""
    run = RunFolder.find(folder.absolute().parent.parent)
    if run is None:
        raise ValueError(f"{folder} has format 1, and needs its run's {RUN_FILE}; export it from the run's folder")
    with tempfile.TemporaryDirectory() as scratch:
        config_file = Path(scratch, MODEL_CONFIG)
        config_file.write_text(json.dumps(run.record.config))
        model = _skeleton(config_file)
    model.folder = None if base is None else base.folder
    model.name_or_path = None if base is None else base.name
    model.commit = None if base is None else base.commit

    adapter = None
    if EMBEDDING not in weights:
        if base is None:
            raise ValueError(f"{folder} has format 1, which did not record its base model; name that with --model")
        adapter = _adapter_of_format_1(run, model, weights, adapter_name)
    if tokenizer_name is not None:
        tokenizer = named_tokenizer(tokenizer_name, model.config)
    else:
        tokenizer = load_tokenizer(model.folder or run.path, model.config) or byte_tokenizer()
    if vocabulary_digest(tokenizer) != run.record.settings["tokenizer"]:
        raise ValueError(
            f"{folder} has format 1, which did not store its tokenizer; name the run's own with --model or --tokenizer"
        )
    return _Setup(model, tokenizer, sorted(eos_token_ids(model.folder or run.path, model.config, tokenizer)), adapter)


def _adapter_of_format_1(
    run: RunFolder, model: CausalLM, weights: dict[str, Tensor], adapter_name: PathOrName | None
) -> AdapterSettings:
    """Return the settings of a run's new adapter, or else those of the saved one that the run went on training."""
    settings = run.record.settings
    targets = find_targets(model)
    if rank := settings["lora_rank"]:
        if adapter_name is not None:
            raise ValueError(f"the run in {run.path} began with a new adapter; leave out --adapter")
        scale = 2.0 if settings["lora_alpha"] is None else settings["lora_alpha"] / rank
        adapted = [name for name, target in targets.items() if _factor_name(name, target.part, "A") in weights]
        return AdapterSettings(dict.fromkeys(adapted, scale), settings["lora_dropout"], rslora=False)
    if adapter_name is None:
        raise ValueError(
            f"the run in {run.path} trained a saved adapter, and format 1 did not record its {ADAPTER_CONFIG}; "
            "name that adapter with --adapter"
        )
    config, factors = read_adapter(find_folder(adapter_name), targets)
    shapes = {
        _factor_name(name, targets[name].part, letter): tuple(factor.shape)
        for name, pair in factors.items()
        for letter, factor in (("A", pair.a), ("B", pair.b))
    }
    if mismatches := describe_mismatches({name: tuple(weight.shape) for name, weight in weights.items()}, shapes):
        raise ValueError(f"the run in {run.path} did not begin with the adapter {adapter_name}; {mismatches}")
    scales = {name: float(pair.scale) for name, pair in factors.items()}
    return AdapterSettings(scales, config.lora_dropout, config.use_rslora)


def _skeleton(config_file: Path) -> CausalLM:
    """Build a model without weights, whose config keeps the dtype in which it was trained."""
    dtype = json.loads(config_file.read_bytes())["dtype"]
    loader = ModelLoader.read(config_file, dtype=dtype, device="cpu", backend="torch", load_format="dummy")
    return loader.skeleton()


def _as_state_dict(model: CausalLM, masters: dict[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """Round the optimiser's master weights, in place, to those that the model had in training."""
    expected = {name: tuple(weight.shape) for name, weight in model.state_dict().items()}
    if HEAD not in masters:  # it is tied
        del expected[HEAD]
    if mismatches := describe_mismatches({name: tuple(master.shape) for name, master in masters.items()}, expected):
        raise ValueError(f"{folder} does not fit the config of its run; {mismatches}")
    stay_wide = wide_weight_names(model)
    dtype: torch.dtype = model.config.dtype
    for name, master in masters.items():
        masters[name] = master if name in stay_wide else master.to(dtype)
    masters.setdefault(HEAD, masters[EMBEDDING])
    return masters


def _attach_adapter(model: CausalLM, weights: dict[str, Tensor], settings: AdapterSettings) -> None:
    targets = find_targets(model)
    for name, scale in settings.scales.items():
        a, b = (weights[_factor_name(name, targets[name].part, letter)] for letter in "AB")
        targets[name].attach(LoRAWeights(a, b, scale, settings.dropout, settings.rslora))


def _factor_name(target_name: str, part: str, letter: str) -> str:
    """Return the name among a model's parameters of the factor A or B of a target's adapter."""
    if part:
        return f"{target_name.removesuffix(part)}lora.{part}.{letter}"
    return f"{target_name}.lora.{letter}"

"""The folder of a run: who may write there, and the model that it ends up holding."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import lora
from ..models import CausalLM
from ..models.checkpoint.source import TOKENIZER_FILES
from .checkpoint import UNFINISHED, read_versioned, write_versioned
from .ranks import is_sharded
from .settings import FIXED, Settings
from .stepper import Stepper

RUN, LOCK, CHECKPOINTS, CURVES, LOG = "run.json", ".lock", "checkpoints", "tensorboard", "log.jsonl"
_PRODUCTS = (
    *(CHECKPOINTS, CURVES, LOG, "config.json", "generation_config.json", "model*.safetensors*", ".saving-*"),
    *("adapter_config.json", "adapter_model.safetensors", *TOKENIZER_FILES),
)


def check(out: Path, settings: Settings) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file; give a folder")
    if (out / RUN).is_file():
        if not (settings.resume or settings.overwrite):
            raise ValueError(f"{out} holds a run; pass --resume to continue it or --overwrite to replace it")
        for name in ("model", "adapter", "tokenizer"):
            given = getattr(settings, name)
            own = Path(given or "").expanduser().resolve()
            if given is not None and out.resolve() == (own.parent if own.is_file() else own):
                raise ValueError(f"the {name} is in {out}, which this run would write to; give another folder")
    elif found := next((own for pattern in _PRODUCTS for own in out.glob(pattern)), None):
        raise ValueError(f"{out} is not a run's folder, and this run would replace its {found.name}; give another")


@contextmanager
def claimed(out: Path, settings: Settings, model: CausalLM, tokenizer: Any) -> Iterator[None]:
    from filelock import FileLock, Timeout

    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / LOCK).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another process is training in {out}; stop it or give another folder") from None
    with lock:
        check(out, settings)
        identity = _identity(settings, model, tokenizer)
        if settings.resume and (out / RUN).is_file():
            earlier = read_versioned(out / RUN)
            for name in (name for name, value in identity.items() if earlier.get(name, value) != value):
                raise ValueError(
                    f"the run in {out} has {name}={earlier[name]}, not {identity[name]}; resume it as it began"
                )
        else:
            for own in (own for pattern in _PRODUCTS for own in sorted(out.glob(pattern))):
                _discard(own)
            write_versioned(out / RUN, identity)
        yield


def export(out: Path, stepper: Stepper, tokenizer: Any, adapts: bool) -> None:
    model, leads = stepper.model, stepper.ranks.leads
    whole: dict[int, Any] = {}
    for weight in () if adapts else stepper.weights.values():
        if id(weight) not in whole:
            own = weight.full_tensor() if is_sharded(weight) else weight  # type: ignore[attr-defined]
            whole[id(weight)] = own.detach().cpu() if leads else None
    with stepper.ranks.together():
        if leads and adapts:
            lora.save(model, out)
        elif leads:
            model.save_pretrained(out, state_dict={name: whole[id(own)] for name, own in stepper.weights.items()})
            if model.folder is None:  # or the model's own tokenizer files have been copied
                tokenizer.save_pretrained(out)


def _identity(settings: Settings, model: CausalLM, tokenizer: Any) -> dict[str, Any]:
    config = {f"config.{key}": value for key, value in model.config.to_dict().items() if key != "transformers_version"}
    vocabulary = hashlib.sha256(repr(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:16]
    return json.loads(
        json.dumps({name: getattr(settings, name) for name in FIXED} | {"tokenizer": vocabulary} | config)
    )


def _discard(path: Path) -> None:
    """A folder is renamed first, so that a kill leaves no half of a checkpoint."""
    if path.is_dir() and not path.is_symlink():
        with tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=path.parent) as scratch:
            shutil.move(path, scratch)
    else:
        path.unlink()

"""The checks of a model that is given by name, as the commands run them."""

import dataclasses
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checks import integer
from ..engine.llm import LLM
from ..models.checkpoint.files import INDEX
from ..models.checkpoint.source import copy_for_transformers
from ..models.config import context_length, read_config
from ..models.families import is_rwkv
from ..models.load import ModelLoader
from ..models.tokenizer import load_tokenizer
from .alignment.align import align
from .gradients.gradcheck import gradcheck
from .needle import needle_prompt
from .report import Report

_PROMPT = (
    "Sunlight is scattered by the molecules of the air. Blue light, with a wavelength near 450 nm, is scattered about "
    "five times as strongly as red light, and so on a clear day the sky looks"
)
_BLOCK = 64


def align_checkpoint(
    name: str, text: str | None, needle: int | None, steps: int, backward: bool, dtype: str, device: str, backend: str,
    overrides: dict[str, Any] | None = None, offload: bool = False,
) -> Report:  # fmt: skip
    """A second, short request shares the batches, and the prompt is prefilled in chunks beside its decode steps.

    With `offload`, the device holds a quarter of the prompt.
    """
    loader = ModelLoader.read(name, dtype, device, backend, False, "auto", overrides or {})
    config, rng = loader.config, random.Random(0)
    tokenizer, room = load_tokenizer(loader.source.folder, config), context_length(config) - steps - 1
    if tokenizer is None and (text, needle) != (None, None):
        raise ValueError(f"{name} has no tokenizer; leave out the prompt, and random token ids are used")
    if needle is not None:
        ids = needle_prompt(tokenizer, integer("the needle prompt's length", needle, 1, room))
    elif tokenizer is not None:
        ids = (
            tokenizer.encode(text, verbose=False) if text else tokenizer.encode(_PROMPT, verbose=False)[: max(room, 1)]
        )
    else:
        ids = [rng.randrange(config.vocab_size) for _ in range(max(min(48, room), 1))]
    if len(ids) > room:
        raise ValueError(
            f"{len(ids)} tokens and {steps} decode steps do not fit the context of {context_length(config)}"
        )
    prompts, length = [ids[:1] + ids[:0:-1][:6], ids], len(ids) + steps + 1
    limits: dict[str, Any] = {
        **{"max_model_len": length, "max_num_seqs": 2, "max_num_batched_tokens": min(max(len(ids) * 2 // 5, 8), 4096)},
        **{"block_size": _BLOCK, "num_kv_blocks": 2 * (length // _BLOCK + 1)},
    }
    if offload:
        limits |= {"enable_cpu_offload": True, "num_kv_blocks": max(len(ids) // 4 // _BLOCK, 1)}
    loader.source.fetch_weights()
    with LLM(loader.source.config_file, dtype, device, backend, config_overrides=overrides, **limits) as llm:
        unknown = bool(llm.model.model.streams) or is_rwkv(config)
        if unknown:
            reference: nn.Module = dataclasses.replace(loader, backend="torch").build()
        else:
            reference = transformers_model(loader.source.config_file, loader.dtype, overrides).to(loader.device)
        report = align(llm, reference, prompts, decode_steps=steps, backward=backward)
    report.notes += ["transformers lacks this model, so the reference is twinpass's torch back end."] * unknown
    return report


def transformers_model(config_file: Path, dtype: torch.dtype, overrides: dict[str, Any] | None = None) -> nn.Module:
    """It sees the config and the safetensors files only, so that no code or pickle from the folder is run."""
    import transformers

    folder, shown = config_file.parent, transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with tempfile.TemporaryDirectory() as clean:
            copy_for_transformers(folder, (config_file.name, INDEX), Path(clean))
            Path(clean, config_file.name).rename(Path(clean, "config.json"))
            if overrides:
                read_config(config_file, overrides).save_pretrained(clean)
            for file in folder.glob("*.safetensors"):
                (Path(clean) / file.name).symlink_to(file.absolute())
            options = {"dtype": dtype, "use_safetensors": True, "trust_remote_code": False}
            model = transformers.AutoModelForCausalLM.from_pretrained(clean, **options)
    except Exception as error:  # its config checks raise no common class
        raise ValueError(f"transformers cannot load {folder}: {' '.join(str(error).split())}") from error
    finally:
        if shown:
            transformers.logging.enable_progress_bar()
    model.config.use_cache = False
    return model.eval()


def gradcheck_checkpoint(
    name: str, tokens: int, samples: int | None, only: str | None, dtype: str, device: str, backend: str,
    overrides: dict[str, Any] | None = None,
) -> Report:  # fmt: skip
    """The loss is the cross-entropy of random token ids."""
    path = Path(name).expanduser()
    bare = (path.is_file() and path.suffix != ".pth") or (
        path.is_dir() and {file.suffix for file in path.iterdir()} <= {".json"} and not (path / INDEX).exists()
    )
    loader = ModelLoader.read(name, dtype, device, backend, False, "dummy" if bare else "auto", overrides or {})
    if is_rwkv(loader.config):
        loader.config.rwkv_init = "random"  # the authors' zeros would leave most gradients zero
    integer("tokens", tokens, 2, context_length(loader.config))
    model, generator = loader.build(), torch.Generator().manual_seed(0)
    if bare:  # norm weights of one and biases of zero would hide a dropped term
        for vector in (parameter.data for parameter in model.parameters() if parameter.ndim < 2):
            vector += 0.1 * torch.randn(vector.shape, generator=generator).to(vector)
    ids = torch.randint(loader.config.vocab_size, (1, tokens), generator=generator)
    if (pad := model.model.embed_tokens.padding_idx) is not None:  # its embedding is kept from training on purpose
        ids[ids == pad] = (pad + 1) % loader.config.vocab_size
    report = gradcheck(model, lambda m: m(ids, labels=ids).loss, samples=samples, only=only, use_tqdm=True)
    report.notes += ["The weights are random, since only a config was given."] * bare
    return report

"""The checks of a model that is given by name, as the commands `twinpass align` and `twinpass gradcheck` run them."""

import copy
import dataclasses
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checks import integer
from ..engine.llm import LLM
from ..models.checkpoint.files import INDEX
from ..models.checkpoint.names import QUANTIZATION_CONFIG, TEXT_CONFIG
from ..models.checkpoint.small_files import copy_for_transformers, read_json, write_json
from ..models.config import context_length, find_wrapper_of, read_config, transformers_has_model_type, write_config
from ..models.families import family_of
from ..models.load import ModelLoader
from ..models.tokenizer import load_tokenizer
from .alignment.align import align
from .gradients.gradcheck import gradcheck
from .needle import needle_prompt
from .report import Report

_DEFAULT_PROMPT = (
    "Sunlight is scattered by the molecules of the air. Blue light, with a wavelength near 450 nm, is scattered about "
    "five times as strongly as red light, and so on a clear day the sky looks"
)
_RANDOM_PROMPT_LENGTH = 48
_BLOCK_SIZE = 64


def align_checkpoint(
    name: str,
    text: str | None,
    needle: int | None,
    steps: int,
    backward: bool,
    dtype: str,
    device: str,
    backend: str,
    overrides: dict[str, Any] | None = None,
    offload: bool = False,
    *,
    revision: str | None = None,
    quantization: str | None = None,
) -> Report:
    """Align the engine with transformers, over a prompt and `steps` decode steps.

    The prompt is `text`, a needle in a haystack of `needle` tokens, or a default. A second, short request shares the
    batches, and the prompt is prefilled in chunks beside its decode steps. With `offload`, the device holds a quarter
    of the prompt. Of a quantised model, transformers runs the dequantised weights.
    """
    loader = ModelLoader.read(
        name,
        dtype=dtype,
        device=device,
        backend=backend,
        overrides=overrides,
        revision=revision,
        quantization=quantization,
    )
    tokenizer = load_tokenizer(loader.source.folder, loader.config)
    if tokenizer is None and (text is not None or needle is not None):
        raise ValueError(f"{name} has no tokenizer; leave out the prompt, and random token ids are used")
    context = context_length(loader.config)
    max_prompt_length = context - steps - 1
    prompt = _choose_prompt(tokenizer, text, needle, max_prompt_length, loader.config.vocab_size)
    if len(prompt) > max_prompt_length:
        raise ValueError(f"{len(prompt)} tokens and {steps} decode steps do not fit the context of {context}")
    short_prompt = prompt[:1] + prompt[:0:-1][:6]  # the first token, and then the last six backwards

    loader.source.fetch_weights()
    limits = _engine_limits(len(prompt), steps, offload)
    options = {"config_overrides": overrides, "quantization": quantization, **limits}
    with LLM(loader.source.config_file, dtype, device, backend, **options) as llm:
        has_hyper_connections = bool(llm.model.model.streams)
        transformers_has_model = transformers_has_model_type(loader.config) and not has_hyper_connections
        if transformers_has_model and getattr(loader.config, QUANTIZATION_CONFIG, None):
            reference = dequantized_transformers_model(loader).to(loader.device)
        elif transformers_has_model:
            reference = transformers_model(loader.source.config_file, loader.dtype, overrides).to(loader.device)
        else:
            reference = dataclasses.replace(loader, backend="torch").build()
        report = align(llm, reference, [short_prompt, prompt], decode_steps=steps, backward=backward)
    if not transformers_has_model:
        report.notes.append("transformers lacks this model, so the reference is twinpass's torch back end.")
    return report


def transformers_model(config_file: Path, dtype: torch.dtype, overrides: dict[str, Any] | None = None) -> nn.Module:
    """Load a checkpoint with transformers, in eval mode and with no KV cache.

    transformers sees the config and the safetensors files only, so that no code or pickle from the folder is run.
    Of a multimodal checkpoint the result is the text model.
    """
    import transformers

    folder = config_file.parent
    with _loading_with_transformers(folder), tempfile.TemporaryDirectory() as scratch:
        clean_folder = Path(scratch)
        copy_for_transformers(folder, (config_file.name, INDEX), clean_folder)
        (clean_folder / config_file.name).rename(clean_folder / "config.json")
        entries = read_json(config_file)
        is_wrapped = find_wrapper_of(entries) is not None
        if overrides:
            write_config(read_config(config_file, overrides), clean_folder)
        if overrides and is_wrapped:
            entries[TEXT_CONFIG] = read_json(clean_folder / "config.json")
            write_json(clean_folder / "config.json", entries)
        for file in folder.glob("*.safetensors"):
            (clean_folder / file.name).symlink_to(file.absolute())
        auto_class = transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM
        model = auto_class.from_pretrained(scratch, dtype=dtype, use_safetensors=True, trust_remote_code=False)
        if is_wrapped:
            model = _text_model_of(model)
    return _as_reference(model)


def dequantized_transformers_model(loader: ModelLoader) -> nn.Module:
    """Return transformers' text model with the values of a quantised checkpoint, for which it needs no other package.

    The files are read anew, so the result shares nothing with an engine that has read them.
    """
    import transformers

    on_host = dataclasses.replace(loader, config=copy.deepcopy(loader.config), device=torch.device("cpu"))
    ours = dataclasses.replace(on_host, backend="torch", exact=False).build().dequantize()
    with _loading_with_transformers(loader.source.folder), tempfile.TemporaryDirectory() as scratch:
        write_config(ours.config, scratch)
        config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        model = model_class.from_pretrained(None, config=config, state_dict=ours.state_dict(), dtype=loader.dtype)
    return _as_reference(model)


@contextmanager
def _loading_with_transformers(folder: Path) -> Iterator[None]:
    """Hide transformers' progress bar, and turn whatever it raises into a `ValueError` that names the folder."""
    import transformers

    had_progress_bar = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # its config checks raise no common class
        raise ValueError(f"transformers cannot load {folder}: {' '.join(str(error).split())}") from error
    finally:
        if had_progress_bar:
            transformers.logging.enable_progress_bar()


def _as_reference(model: Any) -> nn.Module:
    """Put a model of transformers' in eval mode, with no KV cache, and return it."""
    model.config.use_cache = False
    if getattr(model.config, "attn_logit_softcapping", None):  # its default attention leaves the cap out
        model.set_attn_implementation("eager")
    return model.eval()


def _text_model_of(multimodal: Any) -> Any:
    """Return the decoder and the head of one of transformers' multimodal models, in its class for text alone."""
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(multimodal.config.get_text_config())
    model.model = multimodal.model.language_model
    model.lm_head = multimodal.lm_head
    return model


def gradcheck_checkpoint(
    name: str,
    tokens: int,
    samples: int | None,
    only: str | None,
    dtype: str,
    device: str,
    backend: str,
    overrides: dict[str, Any] | None = None,
    *,
    revision: str | None = None,
    quantization: str | None = None,
) -> Report:
    """Check a model's gradients against finite differences, on the cross-entropy of `tokens` random ids.

    A config with no weights beside it gets random ones.
    """
    is_config_alone = _is_config_alone(Path(name).expanduser())
    load_format = "dummy" if is_config_alone else "auto"
    loader = ModelLoader.read(
        name,
        dtype=dtype,
        device=device,
        backend=backend,
        load_format=load_format,
        overrides=overrides,
        revision=revision,
        quantization=quantization,
    )
    config = loader.config
    family_of(config).avoid_zero_weights(config)  # zero matrices would leave most gradients zero
    integer("tokens", tokens, 2, context_length(config))
    model = loader.build()

    generator = torch.Generator().manual_seed(0)
    if is_config_alone:  # norm weights of one and biases of zero would hide a dropped term
        for parameter in model.parameters():
            if parameter.ndim < 2:
                parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator).to(parameter)
    token_ids = torch.randint(config.vocab_size, (1, tokens), generator=generator)
    padding_id = model.model.embed_tokens.padding_idx
    if padding_id is not None:  # its embedding is kept from training on purpose
        token_ids[token_ids == padding_id] = (padding_id + 1) % config.vocab_size

    def loss(checked_model: nn.Module) -> torch.Tensor:
        return checked_model(token_ids, labels=token_ids).loss

    report = gradcheck(model, loss, samples=samples, only=only, use_tqdm=True)
    if is_config_alone:
        report.notes.append("The weights are random, since only a config was given.")
    return report


def _choose_prompt(tokenizer: Any, text: str | None, needle: int | None, max_length: int, vocab_size: int) -> list[int]:
    """Return the prompt's token ids. A user's text is never cut, so it may exceed `max_length`."""
    if needle is not None:
        return needle_prompt(tokenizer, integer("the needle prompt's length", needle, 1, max_length))
    if text:
        return tokenizer.encode(text, verbose=False)
    length = max(max_length, 1)
    if tokenizer is not None:
        return tokenizer.encode(_DEFAULT_PROMPT, verbose=False)[:length]
    rng = random.Random(0)
    return [rng.randrange(vocab_size) for _ in range(min(_RANDOM_PROMPT_LENGTH, length))]


def _engine_limits(prompt_length: int, steps: int, offload: bool) -> dict[str, Any]:
    """Return arguments of `LLM` that just hold two requests, and cut all but a short prompt into chunks."""
    max_model_len = prompt_length + steps + 1
    limits: dict[str, Any] = {
        "max_model_len": max_model_len,
        "max_num_seqs": 2,
        "max_num_batched_tokens": min(max(prompt_length * 2 // 5, 8), 4096),
        "block_size": _BLOCK_SIZE,
        "num_kv_blocks": 2 * (max_model_len // _BLOCK_SIZE + 1),
    }
    if offload:
        limits["enable_cpu_offload"] = True
        limits["num_kv_blocks"] = max(prompt_length // 4 // _BLOCK_SIZE, 1)
    return limits


def _is_config_alone(path: Path) -> bool:
    """Return whether the path is a config file, or a folder that holds JSON files and no weights."""
    if path.is_file():
        return path.suffix != ".pth"
    return path.is_dir() and all(file.suffix == ".json" for file in path.iterdir()) and not (path / INDEX).exists()

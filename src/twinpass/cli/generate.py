"""`twinpass generate`, which answers one prompt."""

from typing import Annotated

from typer import Argument, Option, echo

from ..engine.sampling.params import SamplingParams
from .options import (
    Backend,
    CpuOffload,
    Device,
    Dtype,
    MaxModelLen,
    Model,
    Overrides,
    PromptFile,
    Quantization,
    Revision,
    TensorParallelSize,
    Tokenizer,
    read_overrides,
    read_prompt,
)


def generate(
    model: Model,
    prompt: Annotated[str | None, Argument(help="The text to continue, or with --chat the user's message.")] = None,
    prompt_option: Annotated[str | None, Option("--prompt", help="The prompt, as an option.")] = None,
    prompt_file: PromptFile = None,
    chat: Annotated[bool, Option("--chat", help="Go through the adapter's or the model's chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message. Implies --chat.")] = None,
    max_tokens: Annotated[int, Option(help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 1.0,
    top_k: Annotated[int, Option(help="0 is off.")] = 0,
    top_p: Annotated[float, Option(help="1 is off.")] = 1.0,
    min_p: Annotated[float, Option(help="0 is off.")] = 0.0,
    repetition_penalty: Annotated[float, Option(help="1 is off.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End at this text. May be repeated.")] = None,
    lora: Annotated[str | None, Option(help="The folder or hub id of a LoRA adapter.")] = None,
    dtype: Dtype = "auto",
    device: Device = "auto",
    backend: Backend = "auto",
    max_model_len: MaxModelLen = None,
    enable_cpu_offload: CpuOffload = False,
    tensor_parallel_size: TensorParallelSize = 1,
    tokenizer: Tokenizer = None,
    overrides: Overrides = None,
    revision: Revision = None,
    quantization: Quantization = None,
) -> None:
    """Stream a model's answer to standard output."""
    prompt_sources = [source for source in (prompt, prompt_option, prompt_file) if source is not None]
    if len(prompt_sources) != 1:
        raise ValueError("give one prompt: as an argument, with --prompt or with --prompt-file")
    text = read_prompt(prompt_file) if prompt_file is not None else prompt or prompt_option
    if not text:
        raise ValueError("the prompt is empty; give some text")
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop or (),
    )
    messages = [{"role": "system", "content": system}] if system is not None else []
    messages.append({"role": "user", "content": text})
    is_chat = chat or system is not None

    from ..engine.llm import LLM

    with LLM(
        model,
        dtype=dtype,
        device=device,
        backend=backend,
        max_model_len=max_model_len,
        max_num_seqs=1,
        tokenizer=tokenizer,
        enable_cpu_offload=enable_cpu_offload,
        tensor_parallel_size=tensor_parallel_size,
        config_overrides=read_overrides(overrides),
        revision=revision,
        quantization=quantization,
    ) as llm:
        for new_text in llm.stream(messages if is_chat else text, params, lora=lora):
            echo(new_text.encode(), nl=False)  # as bytes, so that the output is UTF-8 in any locale
    echo()

"""Chat templates with the habits of published ones, and tokenizers whose tokens merge across a prompt's end."""

from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

END, TURN, EOS, BOS, CALL = "<|end|>", "<|turn|>", "<|eos|>", "<|bos|>", "<|call|>"
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object", "properties": {}}}}]

_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
_CALLS = (
    "{% for call in m.tool_calls or [] %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %}"
)
_THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_WITHOUT_THOUGHT = "{{ m.content.split('</think>')[-1].lstrip() }}"


def template(*, start="", body="{{ m.content }}", calls=_CALLS, end="<|end|>\n", opening="", suffix=""):
    """Return a template in the manner of ChatML. `opening` ends its generation prompt, and `suffix` all else."""
    return (
        start + _TOOLS + "{% for m in messages %}<|turn|>{{ m.role }}{{ '\\n' }}" + body + calls + end + "{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}" + opening + "{% else %}" + suffix + "{% endif %}"
    )


def _for_the_last_answer(text):
    return "{% if loop.last and m.role == 'assistant' %}" + text + "{% endif %}"


TEMPLATES = {
    "plain": template(start="{{ bos_token }}"),
    "eos suffix": template(suffix="{{ eos_token }}"),
    "header suffix": template(suffix="<|turn|>assistant\n"),
    "drops earlier reasoning": template(body=_for_the_last_answer(_THOUGHT) + _WITHOUT_THOUGHT),
    "opens think": template(body=_for_the_last_answer(_THOUGHT) + _WITHOUT_THOUGHT, opening="<think>\n"),
    "opens think, drops all reasoning": template(body=_WITHOUT_THOUGHT, opening="<think>\n"),
    "opens half a tag": template(opening="<think"),
    "drops all reasoning": template(body=_WITHOUT_THOUGHT),
    "closes think": template(opening="<think></think>\n"),
    "adds to the prompt": template(opening="(briefly)"),
    "marks the last question": template(body="{% if loop.last and m.role == 'user' %}Now: {% endif %}{{ m.content }}"),
    "adds to the last question": template(body="{{ m.content }}{{ '!' if loop.last and m.role == 'user' }}"),
    "another end for calls": template(end="{{ '<|call|>' if m.tool_calls else '<|end|>' }}"),
    "no end token": template(end=""),
    "ends the prompt in a space": template().replace("{{ '\\n' }}", ": "),
    "reads the clock": template(start="{{ strftime_now('%Y') }}"),
    "wants parts": template(body="{% for part in m.content %}{{ part['text'] }}{% endfor %}"),
    "wants JSON": template(
        calls=_CALLS.replace("{{ call.function.arguments | tojson }}", "{{ call.function.arguments }}")
    ),
}


def make_tokenizer(chat_template, kind="bytes"):
    """Return a BPE tokenizer that adds a BOS token. Of the kind "spaces" it marks spaces as SentencePiece does."""
    if kind == "bytes":
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        merges = [("Ċ", "Ċ"), ("Ġ", "A"), ("Ċ", "A"), (">", "Ċ"), ("k", ">")]
        pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        decoder = decoders.ByteLevel()
    else:
        alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *map(chr, range(33, 127)), "▁", "\n"]
        merges = [("\n", "\n"), ("▁", "A"), ("\n", "A")]
        pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    vocabulary = {token: token_id for token_id, token in enumerate([*alphabet, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=kind == "spaces"))
    backend.pre_tokenizer = pre_tokenizer
    backend.decoder = decoder
    backend.add_special_tokens([END, TURN, EOS, BOS, CALL])
    backend.post_processor = processors.TemplateProcessing(
        f"{BOS} $A", special_tokens=[(BOS, backend.token_to_id(BOS))]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=EOS, chat_template=chat_template)


def learnt_spans(examples):
    """Return each run of tokens that have a loss, as the ids before it and its labels."""
    spans = []
    for example in examples:
        position = 0
        for has_loss, run in groupby(example.labels, lambda label: label != -100):
            labels = list(run)
            if has_loss:
                assert labels == example.token_ids[position : position + len(labels)]
                spans.append((example.token_ids[:position], labels))
            position += len(labels)
        assert position == len(example.token_ids)
    return spans


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool_call(arguments):
    return {"type": "function", "function": {"name": "look_up", "arguments": arguments}}

"""Each chat template in TRL either teaches a conversation whole, or refuses it. docs/chat.md has the counts."""

import re
from collections import Counter
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest

from tests.support.chat import assistant, learnt_spans, make_tokenizer, user
from tests.support.tool_templates import SCHEMA, call
from twinpass.chat import encode_conversation, render_prompt

TRL = find_spec("trl")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(TRL is None, reason="needs TRL")]

KINDS = ("plain", "system message", "reasoning field", "inline reasoning", "tools", "call", "call and result")
SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>|</?s>")
MARK = re.compile(r"Mark[A-Z][a-z]+\d")
THINKING_ON = {"enable_thinking": True, "thinking": True}


def conversation(kind, num_exchanges):
    """Return messages in which each text is a mark of its own."""
    messages = [{"role": "system", "content": "MarkSystem0"}] if kind == "system message" else []
    for number in range(num_exchanges):
        messages.append(user(f"MarkQuestion{number}"))
        answer = assistant(f"MarkAnswer{number}")
        if kind == "reasoning field":
            answer = {"reasoning_content": f"MarkThought{number}", **answer}
        if kind == "inline reasoning":
            answer["content"] = f"<think>\nMarkThought{number}\n</think>\n\n{answer['content']}"
        call_id = f"call0000{number}"
        calling = assistant("", tool_calls=[{**call(text=f"MarkArgument{number}"), "id": call_id}])
        if kind == "call and result":
            result = {"role": "tool", "name": "look_up", "tool_call_id": call_id, "content": f"MarkResult{number}"}
            messages += [calling, result]
        messages.append(calling if kind == "call" and number == num_exchanges - 1 else answer)
    return messages


def outcome(tokenizer, messages, **options):
    try:
        spans = learnt_spans(encode_conversation(tokenizer, messages, **options))
    except ValueError as error:
        if "refused the conversation" in str(error):
            return "raises an error"
        if "reasoning" in str(error):
            may_turn_on = "template_kwargs" not in options
            return outcome(tokenizer, messages, template_kwargs=THINKING_ON, **options) if may_turn_on else "reasoning"
        return "drops a part" if "drops" in str(error) else f"other: {error}"
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index, (context, labels) in zip(turns, spans, strict=True):
        prompt = render_prompt(tokenizer, messages[:index], **options)
        has_its_prompt = context == tokenizer.encode(prompt, add_special_tokens=False)
        if not has_its_prompt or MARK.findall(tokenizer.decode(labels)) != MARK.findall(str(messages[index])):
            return "wrong"
    return "learnt"


def test_no_template_of_trls_teaches_a_conversation_wrongly():
    counts = Counter()
    faults = []
    files = sorted((Path(TRL.origin).parent / "chat_templates").glob("*.jinja"))
    for file in files:
        source = file.read_text("utf-8")
        tokenizer = make_tokenizer(source)
        tokenizer.add_tokens(sorted(set(SPECIAL_TOKEN.findall(source))), special_tokens=True)
        for kind, num_exchanges in product(KINDS, (1, 2, 3)):
            tools = [SCHEMA] if kind in ("tools", "call", "call and result") else None
            result = outcome(tokenizer, conversation(kind, num_exchanges), tools=tools)
            counts[result] += 1
            if result == "wrong" or (kind == "plain" and result != "learnt"):
                faults.append((file.name, kind, num_exchanges, result))
    print(f"{len(files)} templates: {dict(counts)}")
    assert counts["learnt"] > 0
    assert faults == []

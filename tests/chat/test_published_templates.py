"""Calls and results under the families' real chat templates, which are read from TRL's package."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.chat import assistant, make_tokenizer, user
from tests.support.tool_templates import SCHEMA, call
from twinpass.chat import ChatTemplate, ToolResultWriter, TurnReader, encode_conversation, render_prompt

TRL = find_spec("trl")
pytestmark = [pytest.mark.integration, pytest.mark.skipif(TRL is None, reason="needs TRL")]

FORMATS = {
    "qwen2_5": "Hermes",
    "qwen3": "Hermes",
    "qwen3_thinking_2507": "Hermes",
    "smollm3": "Hermes",
    "qwen3_5_think": "Qwen3.5",
    "qwen3_5_nothink": "Qwen3.5",
    "glm4moe": "GLM-4.5",
    "glm4_7": "GLM-4.5",
    "llama3_1": "Llama 3",
    "mistral_7b_v0_3": "Mistral",
    "mistral_medium_3_5": "Ministral 3",
    "phi4_mini": "Phi-4-mini",
    "olmo3_instruct": "OLMo 3",
    "gptoss": "gpt-oss",
}
MARKER = re.compile(r"<\|[\w/]+\|>|\[/?[A-Z_]{4,}\]|</?(?:tool_call|tool_response|think)>")


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_is_read_and_its_result_follows_as_the_template_writes_it(name):
    source = (Path(TRL.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    markers = sorted(set(MARKER.findall(source)))
    tokenizer = make_tokenizer(source)
    tokenizer.add_tokens(markers, special_tokens=True)
    template = ChatTemplate(tokenizer, tools=[SCHEMA])
    written = {**call(text='  a "b"\n é', count=7, tags=[1, 2], is_exact=True), "id": "abcdefghi"}
    messages = [user("Hi"), assistant("", tool_calls=[written])]

    (example,) = encode_conversation(tokenizer, messages, tools=[SCHEMA])
    *turn_ids, end_token_id = (label for label in example.labels if label != -100)
    reader = TurnReader(template)
    read_back = reader.read(tokenizer.decode(turn_ids), prompt=template.render_prompt(messages[:1]))
    assert reader.format_name == FORMATS[name]
    assert (read_back["content"], read_back["tool_calls"][0]["function"]) == ("", written["function"])

    writer = ToolResultWriter(template)
    result_ids = writer.encode([user("Hi"), read_back], ['Found "c"'], end_token_id=end_token_id)
    answer = {"role": "tool", "name": "look_up", "tool_call_id": written["id"], "content": 'Found "c"'}
    whole = render_prompt(tokenizer, [*messages, answer], tools=[SCHEMA])
    end_token = "<|im_end|>" if name == "olmo3_instruct" else tokenizer.decode([end_token_id])  # once it is not last
    assert whole.endswith(tokenizer.decode(turn_ids[-8:]) + end_token + tokenizer.decode(result_ids))

    forged_ids = writer.encode([user("Hi"), read_back], ["".join(markers)], end_token_id=end_token_id)
    is_added = tokenizer.added_tokens_decoder.__contains__
    assert list(filter(is_added, forged_ids)) == list(filter(is_added, result_ids))

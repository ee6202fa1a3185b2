"""The example in which SmolLM2 learns to call a tool."""

import runpy
from pathlib import Path

import pytest

from tests.support.tool_templates import SCHEMA, tool_tokenizer
from twinpass.chat import ChatTemplate, ToolResultWriter, TurnReader, set_chat_template

EXAMPLE = Path(__file__).parents[2] / "examples" / "rl_multiply"


def test_its_template_takes_tools():
    tokenizer = tool_tokenizer()
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=True)
    set_chat_template(tokenizer, EXAMPLE / "template.jinja")
    template = ChatTemplate(tokenizer, tools=[SCHEMA])
    ToolResultWriter(template)
    assert TurnReader(template).format_name == "OLMo 3"


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_learns_to_call_the_tool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = runpy.run_path(str(EXAMPLE / "train.py"))["records"]
    assert records[0].reward < 0.4
    assert records[-1].held_out_reward > 0.8
    assert min(record.tool_calls for record in records[-3:]) > 0.8
    assert max(record.logprob_gap for record in records) < 1e-3

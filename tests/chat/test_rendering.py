"""Messages in their several spellings, prompts, and where templates come from."""

import copy
import json
import subprocess
import sys

import huggingface_hub
import pytest

from tests.support.chat import TEMPLATES, TOOLS, assistant, make_tokenizer, tool_call, user
from twinpass.chat import MAX_MESSAGES, normalise_messages, render_prompt, set_chat_template

PLAIN = TEMPLATES["plain"]


def test_spellings_become_one_and_the_callers_messages_stay():
    messages = [
        {"role": " User", "content": [{"type": "text", "text": "Q"}], "tool_calls": None},
        {"role": "assistant", "thinking": "Hm.", "function_call": {"name": "look_up", "arguments": '{"a": 1}'}},
        {"role": "Narrator", "content": "Meanwhile", "name": "N"},
        assistant(None, tool_calls=[tool_call("not JSON")]),
    ]
    before = copy.deepcopy(messages)
    normalised = normalise_messages(messages)
    assert normalised == [
        user("Q"),
        assistant("", reasoning_content="Hm.", tool_calls=[tool_call({"a": 1})]),
        messages[2],
        assistant("", tool_calls=[tool_call("not JSON")]),
    ]
    assert normalise_messages(normalised) == normalised
    assert messages == before


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Hi", "message 1 must be a dict"),
        ({"content": "Hi"}, "message 1 must be a dict"),
        (user(None), "'content' of message 1"),
        (user(3), "'content' of message 1"),
        (user([{"type": "image_url", "image_url": {}}]), "part 0 .* message 1 .* no images"),
        (user("What is it?") | {"images": ["cat.png"]}, "message 1 has 'images', .* no images"),
        (assistant("", tool_calls="look_up"), "'tool_calls' of message 1"),
        (assistant("", tool_calls=[{"function": {}}]), "tool call 0 of message 1"),
        (assistant("", reasoning="a", thinking="b"), "message 1 has different texts"),
        (assistant("", reasoning=["a"]), "'reasoning' of message 1"),
    ],
)
def test_a_bad_message_is_named(message, cause):
    with pytest.raises(ValueError, match=cause):
        normalise_messages([user("Q"), message])


def test_too_many_messages_are_refused_before_any_is_read():
    assert len(normalise_messages([user("Q")] * MAX_MESSAGES)) == MAX_MESSAGES
    with pytest.raises(ValueError, match=f"230000 messages, and the limit is {MAX_MESSAGES}"):
        normalise_messages([None] * 230_000)


@pytest.mark.parametrize(
    "options", [{}, {"tools": TOOLS}, {"add_generation_prompt": False, "continue_final_message": True}]
)
def test_a_prompt_is_the_one_of_transformers(options):
    tokenizer = make_tokenizer({"default": PLAIN, "tool_use": "With tools: " + PLAIN})
    messages = [user("Q"), assistant("", tool_calls=[tool_call({"a": 1})]), assistant("A")]
    expected = tokenizer.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True, **options})
    assert render_prompt(tokenizer, messages, template_kwargs=options) == expected


def test_a_template_comes_from_a_file_a_folder_or_the_hub(tmp_path, monkeypatch):
    several = {"default": PLAIN, "tool_use": "With tools: " + PLAIN}
    (tmp_path / "t.jinja").write_text(PLAIN, "utf-8-sig")
    make_tokenizer(PLAIN).save_pretrained(tmp_path / "one")
    make_tokenizer(several).save_pretrained(tmp_path / "several")
    make_tokenizer(several).save_pretrained(tmp_path / "older", save_jinja_files=False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path / "one")
    monkeypatch.chdir(tmp_path)
    sources = {"t.jinja": PLAIN, "one": PLAIN, "several": several, "older": several, "someone/model": PLAIN}
    for source, expected in sources.items():
        tokenizer = make_tokenizer(None)
        set_chat_template(tokenizer, source)
        assert tokenizer.chat_template == expected


def test_a_source_without_a_template_is_refused(tmp_path):
    tokenizer = make_tokenizer(PLAIN)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "a"}))
    (tmp_path / "notes.jinja").write_text("Hello")
    (tmp_path / "wide.jinja").write_text(PLAIN, "utf-16")
    for name, cause in [("", "has no chat template"), ("notes.jinja", "has no chat"), ("wide.jinja", "not UTF-8")]:
        with pytest.raises(ValueError, match=cause):
            set_chat_template(tokenizer, tmp_path / name)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        set_chat_template(tokenizer, tmp_path / "missing.jinja")
    assert tokenizer.chat_template == PLAIN


def test_the_package_imports_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, twinpass.chat; assert 'torch' not in sys.modules"], check=True)

"""`twinpass generate` against `LLM.stream`, and the command's handling of mistakes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.adapters import save_adapter
from tests.support.checkpoints import SMOLLM
from tests.support.rwkv_models import SPARSE, save_random
from twinpass import LLM, SamplingParams

GREEDY = ["--temperature", "0", "--max-tokens", "12", "--device", "cpu"]
PARAMS = SamplingParams(temperature=0, max_tokens=12)


def test_a_prompt_and_a_chat(twinpass, tiny):
    llm = LLM(tiny(), device="cpu")
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "[red]你好"}]
    for options, prompt in (([], "[red]你好"), (["--chat"], messages[1:]), (["--system", "Be brief"], messages)):
        expected = "".join(llm.stream(prompt, PARAMS)) + "\n"
        assert twinpass("generate", tiny(), "[red]你好", *options, *GREEDY) == (0, expected, "")


def test_a_revision_and_the_template_of_an_adapter(twinpass, tiny, tmp_path, monkeypatch):
    adapter = save_adapter(tiny(), tmp_path)
    (adapter / "chat_template.jinja").write_text("Asked: {{ messages[0].content }}")
    expected = "".join(LLM(tiny(), device="cpu").stream("Asked: Hi", PARAMS, lora=adapter)) + "\n"
    revisions = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision, **_: revisions.append(revision) or tiny()
    )
    options = ["--chat", "--lora", adapter, "--revision", "v2", *GREEDY]
    assert twinpass("generate", "someone/model", "Hi", *options) == (0, expected, "")
    assert revisions[0] == "v2"


def test_a_named_tokenizer_and_config_overrides(twinpass, tiny, tmp_path):
    folder = save_random(tmp_path, **SPARSE, vocab_size=1000)
    answers = []
    for past_chunks in (0, 9):
        llm = LLM(folder, device="cpu", tokenizer=tiny(), config_overrides={"moba_past_chunks": past_chunks})
        answers.append("".join(llm.stream("Hello there", PARAMS)) + "\n")
        options = ["--tokenizer", tiny(), "--set", f"moba_past_chunks={past_chunks}", *GREEDY]
        assert twinpass("generate", folder, "Hello there", *options) == (0, answers[-1], "")
    assert answers[0] != answers[1]
    assert "KEY=JSON" in twinpass("generate", folder, "Hi", "--set", "moba_past_chunks")[2]


def test_an_adapter(twinpass, tiny, tmp_path):
    llm = LLM(tiny(), device="cpu")
    adapter = save_adapter(tiny(), tmp_path, alpha=50)
    adapted = "".join(llm.stream("Hi", PARAMS, lora=adapter)) + "\n"
    plain = "".join(llm.stream("Hi", PARAMS, lora=None)) + "\n"
    assert twinpass("generate", tiny(), "Hi", "--lora", adapter, *GREEDY) == (0, adapted, "") != (0, plain, "")


@pytest.mark.gpu
def test_the_gpu_says_what_the_cpu_does(twinpass, tiny):
    on_gpu, on_cpu = (twinpass("generate", tiny(), "Hello", *GREEDY, "--device", device) for device in ("cuda", "cpu"))
    assert on_gpu == on_cpu
    assert on_gpu[0] == 0


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_prompt_file(twinpass, tiny, tmp_path, encoding, newline):
    (tmp_path / "prompt").write_text("café\nau lait\n", encoding, newline=newline)
    expected = twinpass("generate", tiny(), "--prompt", "café\nau lait", *GREEDY)
    assert twinpass("generate", tiny(), "--prompt-file", tmp_path / "prompt", *GREEDY) == expected


def test_a_mistake_ends_in_one_line_and_exit_code_2(twinpass, tiny, tmp_path):
    (tmp_path / "latin").write_bytes("café".encode("latin-1"))
    mistakes = [
        ([tiny()], "give one prompt"),
        ([tiny(), ""], "empty"),
        ([tiny(), "a", "--temperature", "nan"], "temperature"),
        ([tiny(), "a", "--dtype", "int4"], "dtype"),
        ([tiny(), "a" * 600, "--device", "cpu"], "max_model_len"),
        ([tiny(), "--prompt-file", tmp_path / "latin"], "not UTF-8"),
        ([tiny(), "--prompt-file", tmp_path / "absent"], "absent"),
        ([tmp_path, "a"], "config.json"),
        ([tiny(), "a", "--max-tokens", "many"], "--max-tokens"),
        ([tiny(), "a", "--temprature", "1"], "--temprature"),
        ([], "model"),
    ]
    for arguments, cause in mistakes:
        code, out, err = twinpass("generate", *arguments)
        assert (code, out, err.count("\n")) == (2, "", 1), err
        assert cause in err.lower() or cause in err


def test_help_does_not_wait_for_torch():
    program = "import sys; sys.modules['torch'] = None; from twinpass.cli import main; main()"
    assert b"--max-tokens" in subprocess.check_output([sys.executable, "-c", program, "generate", "--help"])


@pytest.mark.hub
@pytest.mark.integration
def test_an_installed_wheel_outside_the_checkout(tmp_path):
    root = Path(__file__).parents[2]
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, root], check=True)
    install = ["install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    sources = {file.relative_to(root / "src") for file in (root / "src").rglob("*.py")}
    assert {file.relative_to(site) for file in site.rglob("*.py")} == sources
    command = [site / "bin/twinpass", "generate", SMOLLM, "The capital of France is", *GREEDY]
    assert b"Paris" in subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})

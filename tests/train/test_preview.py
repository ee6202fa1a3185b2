"""`preview`, `--dry-run`, and the flags and the file that `twinpass train` takes its settings from."""

import json
import shutil
import sys
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

import twinpass.train
from twinpass.cli import main
from twinpass.train import Settings, preview, train

CHAT = [{"role": "user", "content": "[bold]Hi[/x]\x1b[2J"}, {"role": "assistant", "content": "Ahoy"}]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Return a function that runs `twinpass train` in an empty folder, and gives its exit code and all it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["twinpass", "train", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def settings_of(command, monkeypatch, tmp_path):
    """Return a function that gives the settings that a YAML text and some flags come to."""
    made = []
    monkeypatch.setattr(twinpass.train, "train", lambda **arguments: made.append(Settings(**arguments)))

    def run(text, *flags):
        (tmp_path / "job.yaml").write_text(text, "utf-8-sig")
        assert command("--config", "job.yaml", *flags) == (0, "")
        return made.pop()

    return run


def test_a_preview_gives_every_example_as_transformers_tokenises_it_and_reads_no_weights(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"")
    examples = preview(folder, [{"messages": CHAT}] * 30, seq_len=100)
    assert len(examples) == 30
    tokenizer = AutoTokenizer.from_pretrained(folder)
    token_ids, labels = examples[0].token_ids, examples[0].labels
    prompt_ids = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_dict=False)
    assert token_ids == tokenizer.apply_chat_template(CHAT, return_dict=False)[: len(token_ids)]
    assert labels == [-100] * len(prompt_ids) + token_ids[len(prompt_ids) :]
    assert "[bold]Hi[/x]\\x1b[2J" in str(examples)
    assert "⟦Ahoy" in str(examples)
    assert f"30 examples with {30 * len(token_ids):,} tokens" in examples.summary


def test_a_dry_run_reads_each_data_flag_and_writes_nothing(command, tmp_path):
    (tmp_path / "a.csv").write_text("Question,Answer\nHi,Ahoy\n")
    (tmp_path / "b.json").write_text(json.dumps([{"text": "second"}]))
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    flags = ["--model", "small-qwen3", "--data", "a.csv", "--data", "b.json", "--chat-template", "t.jinja", "--dry-run"]
    flags += ["--column", "user=Question", "--column", "assistant=Answer"]
    for more in ([], ["--out", "run", "--epochs", "2"]):
        code, output = command(*flags, *more)
        assert code == 0
        assert "user: Hi<|end|>assistant: ⟦Ahoy<|end|>⟧" in output
        assert "⟦second<|end|>⟧" in output
    assert "is 2 steps" in output
    assert len(list(tmp_path.iterdir())) == 3


def test_a_run_of_epochs_on_a_list_with_evaluation_data(tmp_path):
    data = [{"prompt": f"{number:02}=", "completion": "even" if number % 2 else "odd!"} for number in range(30)]
    options = {"batch_size": 4, "seq_len": 24, "accumulate": 3, "device": "cpu", "quiet": True}
    records = train("small-qwen3", data, tmp_path, epochs=2, eval_data=data[:2], **options)
    assert len(records) == 6  # three records in a row, so an epoch has batches of 4, 4 and 2 rows
    assert records[-1].held_out_loss < records[0].loss


JOB = """
model: small-qwen3
data: [a.csv, b.csv]
out: run
epochs: 2
lr: 2e-4
batch-size: 4
lora_rank: 8
lora_targets: q_proj
overwrite: yes
column: {user: Question, assistant: Answer}
set: {rms_norm_eps: 1e-6}
"""


def test_a_config_file_gives_the_settings_and_flags_override_it(settings_of):
    expected = Settings(
        **{"model": "small-qwen3", "data": ["a.csv", "b.csv"], "out": "run", "epochs": 2, "lr": 2e-4, "batch_size": 4},
        **{"lora_rank": 8, "lora_targets": ["q_proj"], "overwrite": True, "config_overrides": {"rms_norm_eps": 1e-6}},
        column={"user": "Question", "assistant": "Answer"},
    )
    assert settings_of(JOB) == expected
    flags = ["--batch-size", 8, "--steps", 5, "--resume", "--data", "c.csv", "--column", "user=Q"]
    changes = {"batch_size": 8, "steps": 5, "epochs": None, "resume": True, "overwrite": False, "data": ["c.csv"]}
    assert settings_of(JOB, *flags) == replace(expected, column={"user": "Q", "assistant": "Answer"}, **changes)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seq_length: 9", "line 13: there is no option 'seq_length'; did you mean seq_len?"),
        ("batch_size: 2", "line 13: batch_size is set twice"),
        ("seed: 2.5", "line 13: seed: 2.5 is not a valid int"),
        ("revision: 1.10", "put it in quotes"),
        ("seed: 1:30", "line 13: seed: 1:30 is not a valid int"),
        ("seed:\u00a01", "line 13 has a no-break space"),
        ("seed: [1", "is not YAML"),
        ("seed: !!python/name:os.getcwd", "is not YAML"),
        ("steps: 3", "steps or epochs, not both"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(command, tmp_path, line, message):
    (tmp_path / "job.yaml").write_text(JOB + line, "utf-8")
    code, output = command("--config", "job.yaml")
    assert code == 2
    assert message in output


def test_a_number_in_a_config_file_is_read_as_its_flag_is(settings_of):
    assert settings_of(JOB + "seed: 010").seed == 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("column:\n  user: Question\n  user: Answer", "line 3: user is set twice"),
        ("set:\n  rope_parameters:\n    factor: 2\n    factor: 4", "line 4: factor is set twice"),
        ("column:\n  user:", "line 1: column: a name is missing"),
    ],
)
def test_a_mistake_within_an_entry_is_named(command, tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    code, output = command("--config", "job.yaml")
    assert code == 2
    assert message in output


def test_a_preview_counts_an_opening_answer_and_a_typed_end_token(tiny):
    end_token = AutoTokenizer.from_pretrained(tiny()).eos_token
    greeting = {"role": "assistant", "content": "Welcome"}
    typed_end = {"role": "assistant", "content": f"Ahoy{end_token}"}
    summary = preview(tiny(), [{"messages": [greeting, *CHAT]}, {"messages": [CHAT[0], typed_end]}]).summary
    assert "Not learnt, an answer that opens its conversation: 1 (" in summary
    assert "Kept, an answer whose own text ends with an end token: 1 (" in summary


def test_a_preview_refuses_targets_that_the_run_would_refuse(tiny):
    with pytest.raises(ValueError, match="the LM head and the embedding take no adapter"):
        preview(tiny(), [{"text": "hello"}], lora_rank=4, lora_targets=["lm_head"])

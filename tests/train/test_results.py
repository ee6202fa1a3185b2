"""What a run leaves and what `export` writes: which weights, and with which tokenizer, template and end tokens."""

import json
import logging
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from tests.support.checkpoints import byte_tokenizer, edit_json, save_tiny
from tests.support.oracle import greedy
from tests.support.runs import logged, weights
from tests.support.rwkv_models import SPARSE, write_config
from tests.train.test_folder import OPTIONS, RELEASE, contents, release_run, saved_steps
from twinpass import LLM, load_model
from twinpass.chat import turn_end_token_ids
from twinpass.cli import app
from twinpass.train import train

TEXT = RELEASE / "prose.txt"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}]


def export(*arguments):
    app(["export", *map(str, arguments)], standalone_mode=False)


def assert_same_result(exported, run):
    """Assert that an export has the files that a run left at its end, with the same tensors and settings."""
    expected = {name: content for name, content in contents(run).items() if "/" not in name}
    del expected["run.json"], expected["log.jsonl"]
    assert contents(exported).keys() == expected.keys()
    for name, content in contents(exported).items():
        if name.endswith(".safetensors"):
            torch.testing.assert_close(load_file(exported / name), load_file(run / name), rtol=0, atol=0)
        elif name.endswith(".json") and name != "tokenizer_config.json":  # which notes how it was loaded
            assert json.loads(content) == json.loads(expected[name]), name


@pytest.mark.parametrize(("is_trained", "lora_rank"), [(False, 4), (True, 4), (False, 0)])
def test_an_adapter_that_cannot_learn_its_end_token_is_warned_of(tiny, tmp_path, caplog, is_trained, lora_rank):
    model = load_model(tiny(), device="cpu")
    if not is_trained:
        head = model.lm_head.weight.detach()
        head[turn_end_token_ids(AutoTokenizer.from_pretrained(tiny()))] = 1.01 * head[7]
    model.save_pretrained(tmp_path / "base")
    train(
        tmp_path / "base", [{"messages": CHAT}], tmp_path / "run", 1, lora_rank=lora_rank, **OPTIONS | {"seq_len": 64}
    )
    assert ("seems never to have been trained" in caplog.text) == (lora_rank and not is_trained)


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_a_base_model_that_learns_to_chat_stops_at_the_end_of_its_turn(tmp_path, lora_rank):
    base = save_tiny(tmp_path / "base", "qwen3", tokenizer=False, num_hidden_layers=1, eos_token_id=258, vocab_size=264)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="<|endoftext|>")
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    (tmp_path / "chatml.jinja").write_text(CHATML)
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": CHAT}))
    options = OPTIONS | {"seq_len": 32, "lr": 2e-2, "save_every": 50, "chat_template": tmp_path / "chatml.jinja"}
    out = tmp_path / "run"
    train(base, tmp_path / "chats.jsonl", out, 30, lora_rank=lora_rank, **options)
    expected = tokenizer.encode("Ahoy<|im_end|>")

    with LLM(base if lora_rank else out, device="cpu") as llm:
        (output,) = llm.chat(CHAT[:1], greedy(20, ignore_eos=False), use_tqdm=False, lora=out if lora_rank else None)
    assert (output.outputs[0].text, output.outputs[0].finish_reason) == ("Ahoy", "stop")

    prompt = AutoTokenizer.from_pretrained(out).apply_chat_template(
        CHAT[:1], add_generation_prompt=True, return_tensors="pt"
    )
    # Beside an adapter, transformers reads the base model's generation config unless it is given another.
    stopping = {"generation_config": GenerationConfig.from_pretrained(out)} if lora_rank else {}
    generated = AutoModelForCausalLM.from_pretrained(out).generate(**prompt, **stopping, max_new_tokens=20)
    assert generated[0, prompt["input_ids"].shape[1] :].tolist() == expected
    if lora_rank:
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out)
        by_peft = model.generate(**prompt, **stopping, max_new_tokens=20)
        assert torch.equal(by_peft, generated)
        train(base, tmp_path / "chats.jsonl", tmp_path / "more", 1, adapter=out, **OPTIONS | {"seq_len": 32})
        assert AutoTokenizer.from_pretrained(tmp_path / "more").chat_template == CHATML
    export(out, "--out", tmp_path / "exported")
    assert_same_result(tmp_path / "exported", out)


@pytest.mark.parametrize("kind", ["tied", "moe", "experts_lora", "mhc_bf16", "rwkv"])
def test_an_export_is_the_result_that_the_run_had_at_that_step(tiny, tmp_path, kind):
    options = {
        "tied": lambda: {"model": tiny(tie_word_embeddings=True)},
        "moe": lambda: {"model": tiny("qwen3_moe")},
        "experts_lora": lambda: {"model": tiny("qwen3_moe"), "lora_rank": 3, "lora_alpha": 5},
        "mhc_bf16": lambda: {"model": tiny(), "config_overrides": {"hc_streams": 2}, "dtype": "bfloat16"},
        "rwkv": lambda: {"model": write_config(tmp_path / "config", **SPARSE) / "config.json"},
    }[kind]() | OPTIONS
    train(data=TEXT, out=tmp_path / "run", steps=1, **options)
    after_one_step = shutil.copytree(tmp_path / "run", tmp_path / "one")
    train(data=TEXT, out=tmp_path / "run", steps=2, resume=True, **options)
    alone = shutil.move(tmp_path / "run/checkpoints/step-1", tmp_path / "kept")
    export(alone, "--out", tmp_path / "first")
    export(tmp_path / "run", "--out", tmp_path / "newest")
    assert_same_result(tmp_path / "first", after_one_step)
    assert_same_result(tmp_path / "newest", tmp_path / "run")
    assert not torch.equal(weights(tmp_path / "first"), weights(tmp_path / "newest"))


def test_an_export_follows_a_moved_base_and_replaces_nothing(copy, tiny, tmp_path):
    base, run, out = copy(), tmp_path / "run", tmp_path / "out"
    train(base, TEXT, run, 1, lora_rank=2, **OPTIONS)
    moved = base.rename(tmp_path / "moved")
    before = contents(tmp_path)
    for arguments, message in [
        ((run, "--out", out), "no longer at .* --model"),
        ((run, "--out", out, "--model", tiny(tie_word_embeddings=True)), "another base model"),
        ((run, "--out", run, "--model", moved), "replaces nothing"),
        ((run, "--out", moved, "--model", moved), "replaces nothing"),
        ((moved, "--out", out), "give a run's folder or one of its checkpoints"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(*arguments)
    assert contents(tmp_path) == before
    export(run, "--out", out, "--model", moved)
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == str(moved)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "rwkv_x", "lora"])
def test_format_1_is_exported(tmp_path, name):
    arguments, _ = release_run(name, tmp_path)
    base = []
    if name == "lora":
        with pytest.raises(ValueError, match="name that with --model"):
            export(arguments["out"], "--out", tmp_path / "exported")
        base = ["--model", arguments["model"]]
    export(arguments["out"] / "checkpoints/step-2", "--out", tmp_path / "exported", *base)
    assert train(**arguments | {"steps": 2}, resume=True) == []
    assert_same_result(tmp_path / "exported", arguments["out"])


def test_format_1_that_trained_a_saved_adapter_is_exported_with_that(tmp_path):
    arguments, _ = release_run("lora", tmp_path)
    run, base = arguments["out"], arguments["model"]
    export(run, "--out", tmp_path / "first", "--model", base)
    edit_json(run / "run.json", lora_rank=0, lora_dropout=0.0)
    with pytest.raises(ValueError, match="name that adapter with --adapter"):
        export(run, "--out", tmp_path / "second", "--model", base)
    export(run, "--out", tmp_path / "second", "--model", base, "--adapter", tmp_path / "first")
    assert contents(tmp_path / "second") == contents(tmp_path / "first")


def test_the_best_checkpoint_outlives_newer_ones_and_is_the_result(tiny, tmp_path):
    """The model first gains on the held-out text, by learning its letters, and then loses by learning their order."""
    (tmp_path / "train.txt").write_text("abcd" * 4)
    (tmp_path / "eval.txt").write_text("dcba" * 4)
    run = tmp_path / "run"
    options = OPTIONS | {"lr": 1e-2, "save_every": 5, "eval_every": 1, "keep_checkpoints": 1, "keep_best": True}
    arguments = {"model": tiny(), "data": tmp_path / "train.txt", "eval_data": tmp_path / "eval.txt"} | options
    train(out=run, steps=10, **arguments)
    train(out=run, steps=12, resume=True, **arguments)
    losses = logged(run, "held_out_loss")
    best_step = losses.index(min(losses)) + 1
    assert best_step < 10
    assert best_step % 5
    assert saved_steps(run) == [best_step, 12]
    export(run / f"checkpoints/step-{best_step}", "--out", tmp_path / "best")
    export(run, "--out", tmp_path / "chosen")
    assert_same_result(tmp_path / "best", run)
    assert_same_result(tmp_path / "chosen", run)

    with pytest.raises(ValueError, match="keep_best=True, not False"):
        train(out=run, steps=13, resume=True, **arguments | {"keep_best": False})
    with pytest.raises(ValueError, match="evaluation data has changed"):
        train(out=run, steps=13, resume=True, **arguments | {"eval_data": TEXT})
    shutil.rmtree(run / f"checkpoints/step-{best_step}")
    train(out=run, steps=13, resume=True, **arguments)
    assert 13 in saved_steps(run)
    with pytest.raises(ValueError, match="keep_best needs a held-out loss"):
        train(tiny(), TEXT, tmp_path / "none", 1, **options | {"held_out": 0})


def test_as_many_checkpoints_as_asked_for_are_kept(tiny, tmp_path):
    train(tiny(), TEXT, tmp_path, 11, keep_checkpoints=3, lora_rank=1, **OPTIONS)
    assert saved_steps(tmp_path) == [9, 10, 11]


def test_epochs_end_in_a_batch_with_fewer_rows_than_micro_batches(tiny, tmp_path):
    data = tmp_path / "chats.jsonl"
    chats = [[CHAT[0], {"role": "assistant", "content": f"Ahoy {number}"}] for number in range(5)]
    data.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    options = OPTIONS | {"seq_len": 32, "batch_size": 4, "save_every": 9}
    whole = train(tiny(), data, tmp_path / "whole", epochs=2, **options)
    divided = train(tiny(), data, tmp_path / "divided", epochs=2, accumulate=4, **options)
    assert len(whole) == 4
    assert [record.loss for record in divided] == pytest.approx([record.loss for record in whole], abs=1e-4)


@pytest.mark.parametrize("quiet", [False, True])
def test_a_run_logs_and_does_not_print(tiny, tmp_path, caplog, capsys, quiet):
    model = tiny()
    capsys.readouterr()
    with caplog.at_level(logging.INFO, "twinpass"):
        train(model, TEXT, tmp_path, 1, **OPTIONS | {"quiet": quiet})
    lines = [record.getMessage() for record in caplog.records if record.name.startswith("twinpass.train")]
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "weights" not in printed.err
    if quiet:
        assert (lines, printed.err) == ([], "")
    else:
        data_summary, start, evaluation, end = lines
        assert end == f"Saved the model in {tmp_path}."
        assert "Held out: 1 record" in data_summary
        assert start.endswith("on cpu from step 0 to step 1, without CUDA graphs, since the model is on the CPU.")
        assert evaluation.startswith("step 1: loss")

"""Whole runs of `grpo`: that they learn, what they record, and what they leave."""

import functools
import math
import statistics

import datasets
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from tests.support.calling import calling_tokenizer, ping, repeat
from tests.support.family_rows import ROWS
from tests.support.rl_runs import PROMPTS, SMALL, even_share, first_token, repeatable_log
from tests.support.rwkv_models import save_random
from twinpass import LLM, SamplingParams, load_model, lora
from twinpass.rl import grpo
from twinpass.rl.data import prompt_blocks
from twinpass.train import export, train

TUNINGS = {"whole": {}, "lora": {"lora_rank": 11}, "qlora": {"lora_rank": 11, "quantization": "nf4"}}
QUICK_RUNS = {("gemma2", "whole"), ("qwen3_moe", "qlora"), ("rwkv_x", "lora")}


def model_options(family, tiny, tmp_path):
    if family.startswith("rwkv"):
        folder = save_random(tmp_path / "model", moba_layers=[1] if family == "rwkv_x" else [])
        return {"model": folder, "tokenizer": tiny()}
    return {"model": tiny(ROWS[family].model_type, **ROWS[family].tiny), "config_overrides": ROWS[family].overrides}


def every_run():
    """Yield each family with each tuning. `make test` has a few, and the integration tests one of each family."""
    for index, family in enumerate([*ROWS, "rwkv7", "rwkv_x"]):
        for position, tuning in enumerate(TUNINGS):
            marks = [pytest.mark.integration if position == index % len(TUNINGS) else pytest.mark.slow]
            yield pytest.param(family, tuning, marks=[] if (family, tuning) in QUICK_RUNS else marks)


@pytest.mark.parametrize(("family", "tuning"), list(every_run()))
def test_the_sampler_follows_the_weights_in_every_family(tiny, tmp_path, family, tuning):
    options = SMALL | model_options(family, tiny, tmp_path) | TUNINGS[tuning] | {"batch_size": 2, "max_tokens": 3}
    first, second = grpo(data=PROMPTS, out=tmp_path / "run", steps=2, reward=first_token, beta=0.1, **options)
    assert first.kl == pytest.approx(0, abs=1e-9)
    assert second.kl > 1e-6  # the weights have moved by far more than the gap allows
    assert max(first.logprob_gap, second.logprob_gap) < 1e-4
    exported = export(tmp_path / "run", tmp_path / "exported")
    (result,) = tmp_path.glob("run/*.safetensors")
    torch.testing.assert_close(load_file(result), load_file(exported / result.name), rtol=0, atol=0)


@pytest.mark.integration
def test_the_reward_rises_and_the_saved_model_has_learnt(tiny, tmp_path):
    options = SMALL | {"num_generations": 16, "lr": 5e-3, "decay_to": 1}
    records = grpo(tiny(num_hidden_layers=1), PROMPTS, tmp_path, 14, reward=even_share, **options)
    assert records[0].reward < 0.6 < 0.75 < records[-1].reward
    (output,) = LLM(tmp_path, device="cpu").generate("Prompt 1.", SamplingParams(max_tokens=4, n=32, seed=0))
    assert statistics.mean(even_share([completion.token_ids for completion in output.outputs])) > 0.75


def test_a_record_and_its_curves_have_what_the_rewards_saw(tiny, tmp_path):
    calls = []
    picture = "\n```\n\x00`\n![](picture.png) <b>bold</b>"

    def partial_reward(completion_ids, number, log_metric, trainer_state, **_):
        calls.append((completion_ids, number, trainer_state.global_step))
        log_metric("step", 7.0)
        return [None if value == 0 else float(value) for value in number]

    def for_first_prompt(completion_ids, number, **_):
        return [score * (value == 0) for score, value in zip(first_token(completion_ids), number, strict=True)]

    prompts = [prompt | {"prompt": prompt["prompt"] + picture} for prompt in PROMPTS[:3]]
    rewards = {"reward": [partial_reward, for_first_prompt], "reward_weights": [2, -1]}
    (record,) = grpo(tiny(), prompts, tmp_path, 1, **rewards, **SMALL)

    ((completion_ids, numbers, global_step),) = calls
    seconds = for_first_prompt(completion_ids, numbers)
    totals = [2 * number - second for number, second in zip(numbers, seconds, strict=True)]
    assert global_step == 0
    assert (record.reward, record.reward_std) == pytest.approx((statistics.mean(totals), statistics.stdev(totals)))
    assert record.rewards == pytest.approx({"partial_reward": 1.5, "for_first_prompt": statistics.mean(seconds)})
    assert (record.no_signal_share, record.trained_share) == pytest.approx((2 / 3, 1 / 3))
    assert record.completion_length == statistics.mean(map(len, completion_ids))
    assert record.truncated_share == statistics.mean(token_ids[-1] != 256 for token_ids in completion_ids)
    assert 0 < record.entropy < math.log(260)
    assert (record.kl, record.tool_calls, record.user_metrics) == (None, None, {"step": 7.0})

    (line,) = repeatable_log(tmp_path)
    assert (line["step"], line["reward"], line["rewards/partial_reward"]) == (1, record.reward, 1.5)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"]} == pytest.approx(record.metrics())
    assert {"entropy", "clipped_share", "logprob_gap", "sampling_seconds"} <= record.metrics().keys()
    html = markdown_to_safe_html(events.Tensors("completions")[0].tensor_proto.string_val[0])
    assert html.count("=== Completion") == 4
    assert "![](picture.png) &lt;b&gt;" in html
    assert "<img" not in html


@pytest.mark.integration
def test_evaluating_changes_no_step_and_keep_best_keeps_the_highest_reward(tiny, tmp_path):
    def peaking(completion_ids, number, trainer_state, **_):
        is_held_out = number[0] < 0
        return [-abs(trainer_state.global_step - 2.0)] * len(number) if is_held_out else first_token(completion_ids)

    options = SMALL | {"reward": peaking, "lora_rank": 2, "keep_checkpoints": 1}
    held_out = [{"prompt": f"Other {number}", "number": -1} for number in range(4)]
    evaluation = {"eval_data": held_out, "eval_every": 1, "num_generations_eval": 1, "keep_best": True}
    plain = grpo(tiny(), PROMPTS, tmp_path / "plain", epochs=1.3, **options)
    records = grpo(tiny(), PROMPTS, tmp_path / "run", epochs=1.3, **options, **evaluation)
    assert [record.held_out_reward for record in records] == [-1, 0, -1, -2]
    assert [record.reward for record in records] == [record.reward for record in plain]
    assert sorted(path.name for path in tmp_path.glob("run/checkpoints/*")) == ["step-2", "step-4"]
    best = load_file(export(tmp_path / "run/checkpoints/step-2", tmp_path / "best") / "adapter_model.safetensors")
    for folder in (tmp_path / "run", export(tmp_path / "run", tmp_path / "exported")):
        torch.testing.assert_close(load_file(folder / "adapter_model.safetensors"), best, rtol=0, atol=0)

    options |= evaluation | {"steps": 5, "resume": True}
    with pytest.raises(ValueError, match="evaluation data has changed"):
        grpo(tiny(), PROMPTS, tmp_path / "run", **options | {"eval_data": held_out[1:]})
    grpo(tiny(), PROMPTS, tmp_path / "run", **options)
    assert sorted(path.name for path in tmp_path.glob("run/checkpoints/*")) == ["step-2", "step-5"]


def test_a_run_goes_on_from_an_sft_adapter_without_its_dropout(tiny, tmp_path):
    sft = {"lora_rank": 2, "lora_dropout": 0.5, "lr": 0.1, "seq_len": 16, "batch_size": 1, "device": "cpu"}
    train(tiny(), [{"text": "Some text."}], tmp_path / "sft", 1, **sft)
    chats = [{"prompt": [{"role": "user", "content": "Hi"}]}]
    options = SMALL | {"reward": first_token, "adapter": tmp_path / "sft", "lr": 1e-4}
    (record,) = grpo(tiny(), chats, tmp_path / "run", 1, **options)
    assert record.logprob_gap < 1e-4
    before, after = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("sft", "run"))
    assert max((after[name] - before[name]).abs().max() for name in before) == pytest.approx(1e-4, rel=0.01)
    lora.load(load_model(tiny(), device="cpu"), tmp_path / "run")


def test_a_run_with_tools_counts_their_calls_and_shows_them(tiny, tmp_path):
    tokenizer, end_ids = calling_tokenizer()
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    calls = []

    @functools.wraps(repeat)
    def failing_on_odd(text):
        calls.append(int(text) % 2)
        return str(1 / (1 - calls[-1]))

    model = tiny(num_hidden_layers=1, eos_token_id=list(end_ids))
    options = SMALL | {"tokenizer": tmp_path / "tokenizer", "batch_size": 1, "num_generations": 8, "max_tokens": 150}
    options |= {
        "data": [{"prompt": [{"role": "user", "content": "Hi"}]}],
        "out": tmp_path / "run",
        "reward": first_token,
        "num_completions_to_log": 8,
    }
    (record,) = grpo(model, steps=1, tools=[failing_on_odd], max_tool_calling_iterations=1, **options)
    assert 0 < record.tool_failure_share == statistics.mean(calls) < 1
    assert record.tool_calls == len(calls) / 8
    assert record.logprob_gap < 1e-4
    (event,) = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Tensors("completions")
    assert b"[assistant tool_calls] " in event.tensor_proto.string_val[0]
    assert b"[tool] 1.0" in event.tensor_proto.string_val[0]
    with pytest.raises(ValueError, match=r"tools=\['repeat'\], not \['ping'\]"):
        grpo(model, steps=2, tools=[ping], max_tool_calling_iterations=1, resume=True, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reward": lambda prompts, **_: [0.3] * len(prompts)}, "all completions of each prompt got the same reward"),
        ({"reward": lambda prompts, **_: [None] * len(prompts)}, "every reward was None"),
        (
            {"reward": first_token, "mask_truncated_completions": True},
            "every completion with an advantage was truncated",
        ),
    ],
)
def test_a_run_without_signal_says_so_and_leaves_the_weights(tiny, tmp_path, caplog, options, cause):
    grpo(tiny(), PROMPTS, tmp_path, 6, **SMALL | {"batch_size": 1, "max_tokens": 1} | options)
    assert caplog.text.count(f"nothing to learn from: {cause}") == 1
    assert "NaN" not in (tmp_path / "log.jsonl").read_text()
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), load_file(tiny() / "model.safetensors"))


def test_a_stream_does_not_size_the_sampler_for_a_context_without_end(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(prompt_blocks, "BLOCK_PROMPTS", 2)
    records = [*PROMPTS[:2], {"prompt": "a" * 1025, "number": 2}, {"prompt": "a" * 100, "number": 3}]
    numbers = []

    def noting(completion_ids, number, **_):
        numbers.extend(number)
        return first_token(completion_ids)

    stream = datasets.Dataset.from_list(records).to_iterable_dataset()
    with caplog.at_level("INFO"):
        grpo(
            data=stream, out=tmp_path / "run", steps=1, reward=noting, **SMALL | model_options("rwkv_x", tiny, tmp_path)
        )
    assert set(numbers) == {0, 1, 3}
    assert "A later prompt of more than 1,024 tokens will be dropped; seq_len sets another limit" in caplog.text
    assert "Further on in the stream: Dropped, the prompt has more than 1,024 tokens" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_generations": 1}, "at least 2"),
        ({"reward": []}, "at least one reward"),
        ({"accumulate": 2}, "give micro_batch_tokens"),
        ({"lora_rank": 2, "lora_dropout": 0.1}, "another model than sampled"),
        ({"objective": "dpo"}, "is for `train`"),
        ({"loss_type": "ppo"}, "loss_type"),
        ({"temperature": 0}, "temperature"),
        ({"max_tokens": 512}, "no room for a prompt in the model's context of 512"),
        ({"seq_len": 8}, "no prompts to use"),
        ({"max_tool_calling_iterations": 1}, "needs tools"),
        ({"keep_best": True}, "no prompt is held out"),
        ({"exact": True}, "needs the Triton back end"),
        ({"reward": lambda completions, solution: []}, "solution"),
    ],
)
def test_a_mistake_is_refused_before_the_folder_is_made(tiny, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        grpo(tiny(), PROMPTS, tmp_path / "run", 1, **SMALL | {"reward": even_share} | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "tuning"),
    [("qwen3", "lora"), ("qwen3", "whole"), ("qwen3_moe", "qlora"), ("qwen3_5", "lora"), ("rwkv7", "whole")],
)
def test_on_a_gpu_the_gap_is_zero_and_a_resumed_run_has_the_same_bits(tiny, tmp_path, family, tuning):
    if family == "qwen3_moe":
        options = {"model": tiny(family, hidden_size=64, moe_intermediate_size=64)}
    else:
        options = {"model": tiny()} if family == "qwen3" else model_options(family, tiny, tmp_path)
    options |= SMALL | TUNINGS[tuning] | {"device": "cuda", "batch_size": 2, "num_generations": 2, "max_tokens": 12}
    options |= {"data": PROMPTS, "reward": first_token, "beta": 0.1, "temperature": 0.8, "decay_to": 1}
    options |= {"eval_data": [{"prompt": "Other"}], "eval_every": 2, "gpu_memory_utilization": 1}
    records = grpo(out=tmp_path / "whole", steps=4, **options)
    assert [record.logprob_gap for record in records] == [0] * 4
    assert records[0].kl == 0 < records[-1].kl
    assert records[-1].peak_memory_gib > 0

    grpo(out=tmp_path / "resumed", steps=2, **options)
    grpo(out=tmp_path / "resumed", steps=4, resume=True, **options)
    assert repeatable_log(tmp_path / "resumed") == repeatable_log(tmp_path / "whole")

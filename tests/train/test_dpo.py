"""DPO against TRL's trainer, and whole runs of it."""

import json
import math
import shutil
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.adapters import ATTENTION, randomise, save_adapter
from tests.support.chat import TEMPLATES, TOOLS, assistant, make_tokenizer, tool_call, user
from tests.support.checkpoints import SMOLLM
from tests.support.family_rows import ROWS
from tests.support.oracle import reference_model
from tests.support.rule import error
from tests.support.runs import Killed, logged, torchrun, weights
from tests.train.test_resume import TWO_PROCESSES
from twinpass import load_model, lora
from twinpass.cli import main
from twinpass.models.decoder import Decoder
from twinpass.models.tokenizer import load_tokenizer
from twinpass.train import DPORecord, Record, Settings, export, preview, train
from twinpass.train.data.preferences import PreferenceData
from twinpass.train.dpo import DPOTrainer, PairMetrics, score_pairs

SMALL = {"objective": "dpo", "batch_size": 4, "lr": 1e-3, "device": "cpu", "quiet": True}
CHATS = [
    {"prompt": [user(f"Is {number} a number?")], "chosen": [assistant("Yes")], "rejected": [assistant(f"No, {number}")]}
    for number in range(0, 140, 7)
]
EARLIER = [{"role": "system", "content": "Be brief."}, user("Hi"), assistant("Hello"), user("Is it day?")]
TRL_LAYOUTS = {
    "texts": [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " as green as grass."},
        {"prompt": "Q: Why? A: ", "chosen": "A reason", "rejected": "None\n"},
        {"prompt": "你好", "chosen": "吗", "rejected": "!"},
    ],
    "whole texts": [
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Hello there", "rejected": "\n\nHuman: Hi\n\nAssistant: Go away"},
        {"chosen": "It is thinking", "rejected": "It is there"},
        {"chosen": "Avast!", "rejected": "Good day."},
    ],
    "chats": [*CHATS[:2], {"prompt": EARLIER, "chosen": [assistant("Yes.")], "rejected": [assistant("Yes, or no.")]}],
    "whole chats": [{side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")} for pair in CHATS[:3]],
}
TRL_METRICS = {
    "margin": "rewards/margins",
    "accuracy": "rewards/accuracies",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "chosen_logprob": "logps/chosen",
    "rejected_logprob": "logps/rejected",
}


def read_pairs(records, tokenizer, seq_len=400):
    settings = Settings("", records, "", steps=1, held_out=0, objective="dpo")
    return list(PreferenceData(settings, tokenizer, seq_len, run_format=2, vocab_size=None).examples())


def trl_trainer(model, records, tokenizer, folder, **options):
    import trl
    from datasets import Dataset

    config = trl.DPOConfig(
        str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **options
    )
    return trl.DPOTrainer(model, args=config, train_dataset=Dataset.from_list(records), processing_class=tokenizer)


def assert_tokens_are_trls(records, tokenizer, model_folder, folder):
    rows = trl_trainer(reference_model(model_folder), records, tokenizer, folder).train_dataset
    for pair, row in zip(read_pairs(records, tokenizer), rows, strict=True):
        prompt_ids = row["prompt_ids"]
        sides = (row["chosen_ids"], row["rejected_ids"])
        assert pair.to_lists() == [[[prompt_ids + ids, [-100] * len(prompt_ids) + ids]] for ids in sides]


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_the_tokens_are_trls(tiny, tmp_path, kind):
    call = {"chosen": [assistant("", tool_calls=[tool_call({"k": 1})])], "tools": json.dumps(TOOLS)}
    tokenizer = make_tokenizer(TEMPLATES["plain"], kind)
    for records in (*TRL_LAYOUTS.values(), [CHATS[0] | call]):
        assert_tokens_are_trls(records, tokenizer, tiny(vocab_size=400), tmp_path)


@pytest.mark.integration
@pytest.mark.hub
def test_smollm2s_tokens_are_trls(tiny, tmp_path):
    from transformers import AutoTokenizer

    for records in TRL_LAYOUTS.values():
        assert_tokens_are_trls(records, AutoTokenizer.from_pretrained(SMOLLM), tiny(), tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("kind", "layout", "family"),
    [
        ("whole", "chats", "qwen3"),
        ("whole", "whole texts", "granitemoe"),
        ("new adapter", "texts", "qwen3"),
        ("saved adapter", "whole chats", "qwen3"),
    ],
)
def test_the_loss_and_its_gradient_are_trls(tiny, tmp_path, kind, layout, family):
    """Each trainer takes its reference, and then both models get the same other weights. One answer is cut."""
    from peft import PeftModel

    folder = tiny(family)
    records = TRL_LAYOUTS[layout]
    model = load_model(folder, device="cpu")
    oracle = reference_model(folder)
    tokenizer = load_tokenizer(folder, model.config)
    seq_len = max(len(example.token_ids) for pair in read_pairs(records, tokenizer) for example in pair.sequences) - 2
    if kind != "whole":
        lora.add(model, rank=3, alpha=5, targets=ATTENTION)
        lora.save(randomise(model) if kind == "saved adapter" else model, tmp_path / "adapter")
        oracle = PeftModel.from_pretrained(oracle, tmp_path / "adapter", is_trainable=True)
    trainer = DPOTrainer(model, beta=0.3, clip=0, accumulate=2)
    theirs = trl_trainer(oracle, records, tokenizer, tmp_path, beta=0.3, max_length=seq_len, router_aux_loss_coef=0.0)

    oracle_weights = {
        name.removeprefix("base_model.model.").replace("lora_", "lora.").replace(".default.weight", ""): weight
        for name, weight in oracle.named_parameters()
        if weight.requires_grad
    }
    assert oracle_weights.keys() == trainer.optimiser.weights.keys()
    for name, weight in trainer.optimiser.weights.items():
        weight.data += 0.02 * torch.randn_like(weight)
        oracle_weights[name].data.copy_(weight)
    expected_loss = theirs.compute_loss(oracle.train(), theirs.data_collator(list(theirs.train_dataset)))
    expected_loss.backward()

    pairs = read_pairs(records, tokenizer, seq_len)
    loss, _, *means = trainer.train_step(pairs, lr=0).tolist()
    metrics = PairMetrics._make(means)
    assert metrics.loss == loss
    assert min(abs(metrics.chosen_reward), abs(metrics.rejected_reward)) > 0.02  # so the reference matters
    assert loss == pytest.approx(expected_loss.item(), abs=1e-4)
    for name, trl_name in TRL_METRICS.items():
        assert [getattr(metrics, name)] == pytest.approx(theirs._metrics["train"][trl_name], abs=1e-4), name
    for name, master in trainer.optimiser.masters.items():
        assert error(master.grad, oracle_weights[name].grad) < 1e-4, name
    assert trainer.evaluate(pairs, batch_size=4) == pytest.approx(metrics, abs=1e-4)


def test_a_side_s_score_is_the_sum_over_its_labels_and_the_prompt_is_computed_once(tiny, monkeypatch):
    tokenizer = make_tokenizer(TEMPLATES["drops earlier reasoning"])
    turns = [assistant("one", reasoning_content="first"), user("More"), assistant("two", reasoning_content="second")]
    pairs = read_pairs([CHATS[0] | {"chosen": turns}, CHATS[1]], tokenizer)
    assert len(pairs[0].chosen) == 2
    folder = tiny(vocab_size=400)
    oracle = reference_model(folder)

    def summed_logprob(token_ids, labels, _):
        mean_loss = oracle(torch.tensor(token_ids)[None], labels=torch.tensor(labels)[None]).loss
        return -mean_loss.item() * (labels != -100).sum()

    expected = [[sum(summed_logprob(*example) for example in side) for side in pair] for pair in pairs]
    model = load_model(folder, device="cpu")
    assert error(score_pairs(model, pairs), expected) < 1e-5

    lengths = []
    forward = Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda *args: lengths.append(len(args[1])) or forward(*args))
    score_pairs(model, pairs[1:])
    prompt_length = (pairs[1].chosen[0].labels == -100).sum()
    assert lengths == [pairs[1].num_tokens - prompt_length - 2]  # no last token is read


def test_a_model_learns_a_preference_and_logs_it(tiny, tmp_path):
    records = train(tiny(), CHATS, tmp_path, epochs=2, held_out=0.2, eval_every=4, keep_best=True, **SMALL)
    first, last = records[0], records[-1]
    assert DPORecord._fields[: len(Record._fields)] == Record._fields
    assert (first.loss, first.margin) == pytest.approx((math.log(2), 0), abs=1e-5)
    assert last.held_out_loss < 0.3
    assert last.held_out_accuracy == 1
    assert last.held_out_chosen_reward > 0 > last.held_out_rejected_reward

    start, result = load_model(tiny(), device="cpu"), load_model(tmp_path, device="cpu")
    unseen = read_pairs([CHATS[0] | {"prompt": [user("Is it?")]}], load_tokenizer(tmp_path, result.config))
    chosen_gain, rejected_gain = (score_pairs(result, unseen) - score_pairs(start, unseen))[0]
    assert chosen_gain > 0 > rejected_gain

    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [DPORecord(**{"held_out_loss": None} | line) for line in lines] == records
    curves = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert set(curves.Tags()["scalars"]) == set(DPORecord._fields) - {"step"}
    assert [point.step for point in curves.Scalars("held_out_margin")] == [4, 8]
    assert torch.equal(weights(export(tmp_path, tmp_path / "exported")), weights(tmp_path))


@pytest.mark.parametrize("kind", ["whole", "new adapter", "saved adapter", "QLoRA"])
def test_a_killed_run_resumes_against_the_same_reference(tiny, tmp_path, monkeypatch, kind):
    folder = tiny(num_hidden_layers=1, attention_dropout=0.5)
    options = SMALL | {"save_every": 2, "batch_size": 2}
    if kind == "saved adapter":
        options["adapter"] = save_adapter(folder, tmp_path / "sft", dropout=0.5)
    elif kind != "whole":
        options |= {"lora_rank": 2, "quantization": "nf4" if kind == "QLoRA" else None}
    whole = train(folder, CHATS, tmp_path / "whole", 4, **options)
    assert whole[0].loss == pytest.approx(math.log(2), abs=1e-5)  # so there is no dropout
    assert whole[2].margin > 0.01

    train_step = DPOTrainer.train_step

    def killed_in_step_3(self, batch, lr):
        if (tmp_path / "killed/checkpoints/step-2").exists():
            raise Killed
        return train_step(self, batch, lr)

    with monkeypatch.context() as patch:
        patch.setattr(DPOTrainer, "train_step", killed_in_step_3)
        with pytest.raises(Killed):
            train(folder, CHATS, tmp_path / "killed", 4, **options)
    with pytest.raises(ValueError, match=r"has beta=0\.1, not 0\.2"):
        train(folder, CHATS, tmp_path / "killed", 4, resume=True, beta=0.2, **options)
    if kind == "saved adapter":
        other = options | {"adapter": save_adapter(folder, tmp_path / "other", seed=1)}
        with pytest.raises(ValueError, match="the reference adapter has changed"):
            train(folder, CHATS, tmp_path / "killed", 4, resume=True, **other)
    resumed = train(folder, CHATS, tmp_path / "killed", 4, resume=True, beta=0.1, **options)
    assert [record._replace(tokens_per_second=0) for record in resumed] == [
        record._replace(tokens_per_second=0) for record in whole[2:]
    ]
    assert torch.equal(weights(tmp_path / "killed"), weights(tmp_path / "whole"))


def test_accumulation_and_checkpointing_change_nothing(tiny, tmp_path):
    folder = tiny("qwen3_moe")
    options = SMALL | {"adapter": save_adapter(folder, tmp_path / "sft"), "held_out": 0.2}
    plain = train(folder, CHATS, tmp_path / "a", 2, **options)
    thrifty = train(folder, CHATS, tmp_path / "b", 2, accumulate=3, checkpoint_activations=True, **options)
    assert thrifty[-1]._replace(tokens_per_second=0) == pytest.approx(plain[-1]._replace(tokens_per_second=0), rel=1e-3)


def test_the_config_can_ask_for_an_moe_s_balancing_loss(tiny):
    gradients = []
    for output_router_logits in (False, True):
        overrides = {"output_router_logits": output_router_logits, "router_aux_loss_coef": 1.0}
        model = load_model(tiny("qwen3_moe"), device="cpu", **overrides)
        trainer = DPOTrainer(model, beta=0.1, clip=0)
        result = trainer.train_step(read_pairs(CHATS[:2], load_tokenizer(model.folder, model.config)), lr=0)
        assert result[0] == pytest.approx(math.log(2), abs=1e-5)  # the reported loss leaves it out
        gradients.append({name: master.grad for name, master in trainer.optimiser.masters.items()})
    assert error(*(each["model.layers.1.mlp.gate.weight"] for each in gradients)) > 0.01
    assert error(*(each["lm_head.weight"] for each in gradients)) < 1e-6


def test_a_loss_that_is_not_finite_names_its_layer(tiny, tmp_path):
    model = load_model(tiny(), device="cpu")
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = math.nan
    model.save_pretrained(tmp_path / "broken")
    with pytest.raises(FloatingPointError, match=r"step 1 .* the output of model\.layers\.1\.mlp\.down_proj"):
        train(tmp_path / "broken", CHATS, tmp_path / "run", 1, **SMALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "kto"}, "objective must be 'sft' or 'dpo', not 'kto'"),
        ({"objective": "grpo"}, "use `twinpass rl`"),
        ({"beta": 0.1}, "pass --objective dpo"),
        ({"objective": "dpo", "beta": 0}, "beta must be a number above 0"),
        ({"objective": "dpo", "beta": math.nan}, "beta must be a number above 0"),
    ],
)
def test_a_wrong_setting_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Settings("", "", "", steps=1, **options)


def test_the_command_previews_and_trains_from_a_yaml_file(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("Ask,Good,Bad\n" + "Hi,Ahoy,Hello\n" * 4 + "Hi,Same,Same\n")
    job = (
        f"model: {tiny()}\ndata: a.csv\nobjective: dpo\nbeta: 2e-1\ncolumn: {{user: Ask, chosen: Good, rejected: Bad}}"
    )
    (tmp_path / "job.yaml").write_text(job)

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["twinpass", "train", "--config", "job.yaml", *flags])
        with pytest.raises(SystemExit, match="0"):
            main()
        return capsys.readouterr().out

    text = run("--dry-run", "--epochs=1", "--batch-size=3")
    assert "Pair 3, rejected: 26 tokens, 6 learnt ⟦like this⟧\n<|turn|>user:Hi<|end|><|turn|>assistant:⟦Hello" in text
    assert "Pair 4" not in text
    assert "are the same: 1 (first at a.csv, line 6)" in text
    assert "is 2 steps" in text
    run("--out=run", "--steps=1", "--device=cpu", "--quiet")
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert (settings["objective"], settings["beta"]) == ("dpo", 0.2)
    assert logged(tmp_path / "run", "lr") == [1e-6]

    examples = preview(tiny(), CHATS[:2], objective="dpo")
    places = [(example.pair, example.side) for example in examples]
    assert places == [(0, "chosen"), (0, "rejected"), (1, "chosen"), (1, "rejected")]


@pytest.mark.integration
def test_two_processes_equal_one(tiny, tmp_path):
    """An epoch of these five pairs ends in a batch of one, which leaves a process with none."""
    runs = {
        "whole": {"model": tiny(tie_word_embeddings=True), "keep_best": True},
        "lora": {"model": tiny("qwen3_moe"), "lora_rank": 3, "checkpoint_activations": True},
        "saved": {"model": tiny(), "adapter": save_adapter(tiny(), tmp_path / "sft")},
        "qlora": {"model": tiny(), "lora_rank": 3, "quantization": "nf4"},
    }
    common = SMALL | {"data": CHATS[:5], "eval_data": CHATS[5:8], "epochs": 2, "save_every": 2, "eval_every": 2}
    jobs = []
    for name, options in runs.items():
        train(out=tmp_path / name, **common | options)
        jobs.append(common | options | {"out": tmp_path / f"{name}-two", "accumulate": 2})
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-4"))
    jobs.append(jobs[0] | {"out": tmp_path / "resumed", "resume": True})
    (tmp_path / "script.py").write_text(TWO_PROCESSES)
    torchrun(tmp_path / "script.py", json.dumps(jobs, default=str))
    for two, one in [*((f"{name}-two", name) for name in runs), ("resumed", "whole")]:
        for key in ("loss", "grad_norm", "margin", "chosen_reward", "held_out_loss", "held_out_margin"):
            expected = logged(tmp_path / one, key)
            assert logged(tmp_path / two, key) == pytest.approx(expected, rel=1e-3, abs=1e-5), (two, key)
        assert error(weights(tmp_path / two), weights(tmp_path / one)) < 1e-3


@pytest.mark.integration
@pytest.mark.parametrize("name", ["small-rwkv-x", "small-mhc", "qwen3_next", "gpt_oss"])
def test_other_architectures_learn(tiny, tmp_path, name):
    model = tiny(ROWS[name].model_type, **ROWS[name].tiny) if name in ROWS else name
    first, second = train(model, CHATS[:2], tmp_path, 2, **SMALL | {"batch_size": 2, "lr": 1e-4})
    assert first.loss == pytest.approx(math.log(2), abs=1e-4)
    assert second.loss < first.loss - 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("kind", ["lora", "whole", "qlora"])
def test_on_the_gpu_the_loss_starts_at_ln_2_and_falls(tiny, tmp_path, kind, exact):
    options = SMALL | {"device": "cuda", "exact": exact, "held_out": 0.2, "accumulate": 2}
    if kind != "whole":
        options |= {"lora_rank": 8, "lr": 3e-3, "checkpoint_activations": kind == "qlora"}
    records = train(tiny(), CHATS, tmp_path, 8, quantization="nf4" if kind == "qlora" else None, **options)
    print(kind, exact, records[0], records[-1], sep="\n")
    # Outside exact mode the reference may take other kernels, whose rounding in bfloat16 shows in the margin.
    assert records[0].loss == pytest.approx(math.log(2), abs=1e-6 if exact else 0.01)
    assert records[-1].held_out_loss < 0.4
    assert records[-1].held_out_accuracy == 1

"""Our model in transformers' `Trainer` and TRL's. The oracle is the same trainer on transformers' own model."""

import copy
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer, GenerationConfig, TrainerCallback

from tests.support import rwkv_models
from tests.support.adapters import ATTENTION, loaded_by_peft, randomise, save_adapter
from tests.support.oracle import greedy, reference_model, run
from tests.support.rule import error
from tests.support.trainers import family_folder, logged, make_trainer
from twinpass import LLM, load_model, lora
from twinpass.models import CausalLM

pytestmark = pytest.mark.integration
IDS = torch.arange(3, 27).view(2, 12)


def ours(folder, **options):
    return load_model(folder, device="cpu", **options)


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def train_both(kind, model, oracle, folder, out, **arguments):
    """Train both models, assert that every logged figure agrees, and return the two trainers."""
    trainers = []
    for candidate in (model, oracle):
        trainers.append(make_trainer(kind, candidate, folder, out, **arguments))
        trainers[-1].train()
    names = {name for entry in trainers[1].state.log_history for name in entry}
    for name in names - {"total_flos", "rewards/accuracies"}:  # DPO's first margins are 0, and rounding gives the sign
        if not name.endswith(("runtime", "per_second", "preparation_time")):
            got, expected = ({name: logged(trainer, name)} for trainer in trainers)
            torch.testing.assert_close(got, expected, rtol=2e-4, atol=2e-5)
    assert len(logged(trainers[0])) == 3
    return trainers


def assert_same_update(model, oracle, start):
    """Assert that each weight has moved from `start` as the oracle's has."""
    expected = weights_of(oracle)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            assert error(weight - start[name], expected[name] - start[name]) < 5e-3, name


@pytest.mark.parametrize(
    ("kind", "family", "arguments"),
    [
        ("trainer", "qwen3", {"eval_strategy": "steps"}),
        ("trainer", "qwen3", {"padding_side": "left", "gradient_checkpointing": True}),
        ("trainer", "qwen3", {"label_smoothing_factor": 0.1}),
        ("trainer", "qwen3", {"neftune_noise_alpha": 5}),
        ("trainer", "qwen3_5", {}),
        ("sft", "qwen3", {"eval_strategy": "steps"}),
        ("sft", "qwen3_moe", {}),
        ("sft", "gemma2", {"neftune_noise_alpha": 5}),
        ("sft", "qwen3", {"packing": True, "max_length": 40}),
        ("sft", "qwen3", {"padding_free": True, "max_length": None}),
        # In transformers 5.17, Granite returns no router logits, and so has no load-balancing loss.
        ("dpo", "granitemoe", {"eval_strategy": "steps", "router_aux_loss_coef": 0}),
    ],
    ids=str,
)
def test_whole_training_follows_transformers(tiny, tmp_path, kind, family, arguments):
    folder = family_folder(tiny, family)
    model = ours(folder)
    oracle = reference_model(folder, attn_implementation="eager")
    start = weights_of(model)
    train_both(kind, model, oracle, folder, tmp_path, **arguments)
    assert_same_update(model, oracle, start)


def test_the_load_balancing_loss_follows_transformers(tiny, tmp_path):
    folder = tiny("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5)
    model, oracle = ours(folder), reference_model(folder)
    start = weights_of(model)
    train_both("trainer", model, oracle, folder, tmp_path, gradient_checkpointing=True)
    assert_same_update(model, oracle, start)


def test_packing_keeps_recurrent_states_apart(tiny, tmp_path):
    folder = family_folder(tiny, "qwen3_5")
    packed = make_trainer("sft", ours(folder), folder, tmp_path, padding_free=True, max_length=None)
    padded = make_trainer("sft", reference_model(folder), folder, tmp_path)
    packed.train()
    padded.train()
    torch.testing.assert_close(logged(packed), logged(padded), rtol=2e-4, atol=0)


def test_predictions_are_transformers(tiny, tmp_path):
    trainers = [make_trainer("trainer", load(tiny()), tiny(), tmp_path) for load in (ours, reference_model)]
    got, expected = (trainer.predict(trainer.eval_dataset) for trainer in trainers)
    has_label = expected.label_ids != -100
    assert got.predictions.shape == expected.predictions.shape
    assert error(got.predictions[has_label], expected.predictions[has_label]) < 1e-5
    assert got.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "family", "is_new"),
    [("trainer", "qwen3", False), ("sft", "qwen3_moe", False), ("dpo", "qwen3", True), ("dpo", "qwen3_moe", False)],
)
def test_our_adapter_follows_pefts(tiny, tmp_path, kind, family, is_new):
    """DPO's reference is the base for a new adapter, and a copy of one that has been trained."""
    folder = tiny(family)
    model = lora.add(ours(folder), rank=4, dropout=0.5 if is_new else 0)  # DPO turns dropout off
    lora.save(model if is_new else randomise(model), tmp_path / "start")
    oracle = loaded_by_peft(folder, tmp_path / "start")
    oracle.set_requires_grad("default")
    start = weights_of(oracle)
    trainer, _ = train_both(kind, model, oracle, folder, tmp_path / "run")
    assert getattr(trainer, "ref_model", None) is None

    trainer.save_model(tmp_path / "saved")
    saved = loaded_by_peft(folder, tmp_path / "saved")
    saved.set_requires_grad("default")
    assert_same_update(saved, oracle, start)
    assert torch.equal(lora.load(ours(folder), tmp_path / "saved")(IDS).logits, model.eval()(IDS).logits)


@pytest.mark.parametrize(
    ("kind", "family", "options"),
    [
        ("trainer", "qwen3", {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}),
        ("sft", "qwen3_moe", {"target_modules": "all-linear"}),
        ("dpo", "qwen3_5_moe", {"target_modules": "all-linear", "use_dora": True}),
    ],
)
def test_pefts_adapter_trains_on_our_model_as_on_transformers(tiny, tmp_path, kind, family, options):
    folder = family_folder(tiny, family)
    model, oracle = (
        get_peft_model(load(folder), LoraConfig(task_type="CAUSAL_LM", r=4, **options))
        for load in (ours, reference_model)
    )
    model.load_state_dict(randomise(oracle).state_dict())
    start = weights_of(model)
    trainer, _ = train_both(kind, model, oracle, folder, tmp_path / "run")
    assert_same_update(model, oracle, start)

    trainer.save_model(tmp_path / "saved")
    expected = model.eval()(IDS).logits
    assert error(loaded_by_peft(folder, tmp_path / "saved")(IDS).logits, expected) < 1e-5
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert error(ours(tmp_path / "merged")(IDS).logits, expected) < 1e-5


@pytest.mark.parametrize("by_peft", [False, True])
def test_dpo_on_a_quantised_base_takes_that_base_as_its_reference(tiny, tmp_path, by_peft):
    folder = tiny(hidden_size=64, intermediate_size=128)
    model = ours(folder, quantization="nf4")
    with pytest.raises(ValueError, match="purely quantized"):
        make_trainer("trainer", model, folder, tmp_path)
    losses = []
    for base in (model, ours(folder, quantization="nf4").dequantize()):
        torch.manual_seed(0)
        options = {"peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules=ATTENTION)} if by_peft else {}
        trainer = make_trainer("dpo", base if by_peft else lora.add(base), folder, tmp_path, trainer_options=options)
        trainer.train()
        losses.append(logged(trainer))
    assert losses[0][0] == pytest.approx(0.693147, abs=1e-6)
    assert losses[0][-1] != losses[0][0]
    torch.testing.assert_close(*losses)


def test_dpo_after_sft_starts_from_the_tuned_adapter_and_merges(tiny, tmp_path):
    model = lora.add(ours(tiny()))
    make_trainer("sft", model, tiny(), tmp_path).train()
    trainer = make_trainer("dpo", model, tiny(), tmp_path, precompute_ref_log_probs=True)
    trainer.train()
    assert logged(trainer)[0] == pytest.approx(0.693147, abs=1e-5)
    expected = model.eval()(IDS).logits
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert not isinstance(model, PeftModel)
    assert error(reference_model(tmp_path / "merged")(IDS).logits, expected) < 1e-5


def test_only_the_making_of_a_dpo_trainer_fixes_its_reference(tiny, tmp_path):
    model = randomise(lora.add(ours(tiny())))
    make_trainer("sft", model, tiny(), tmp_path)
    model.add_model_tags(["trl", "dpo"])
    assert list(model.peft_config) == ["default"]
    expected = model(IDS).logits
    make_trainer("dpo", model, tiny(), tmp_path, max_steps=1).train()
    model.add_model_tags(["trl", "dpo"])
    make_trainer("sft", model, tiny(), tmp_path)
    assert not torch.equal(model.eval()(IDS).logits, expected)
    model.set_adapter("ref")
    assert torch.equal(model(IDS).logits, expected)


@pytest.mark.parametrize(
    ("change", "reason"), [("merge", "q_proj.weight has changed"), ("sft", "has changed"), ("config", "rms_norm_eps")]
)
def test_whole_dpo_refuses_a_reference_from_a_folder_that_the_model_has_left(tiny, tmp_path, change, reason):
    model = ours(tiny(), **{"rms_norm_eps": 0.5} if change == "config" else {})
    if change == "merge":
        lora.merge(randomise(lora.add(model))).requires_grad_()
    if change == "sft":
        make_trainer("sft", model, tiny(), tmp_path, max_steps=1).train()
    with pytest.raises(ValueError, match=rf"without ref_model, DPOTrainer .*{reason}"):
        make_trainer("dpo", model, tiny(), tmp_path)
    for remedy in ("ref_model", "precompute_ref_log_probs"):
        options = {"trainer_options": {remedy: copy.deepcopy(model)}} if remedy == "ref_model" else {remedy: True}
        trainer = make_trainer("dpo", model, tiny(), tmp_path, max_steps=1, **options)
        trainer.train()
        assert logged(trainer)[0] == pytest.approx(0.693147, abs=1e-5)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_model_from_model_init_is_trained_and_saved(tiny, tmp_path, has_adapter):
    options = {"model_init": lambda: lora.add(ours(tiny())) if has_adapter else ours(tiny())}
    trainer = make_trainer("trainer", None, tiny(), tmp_path, trainer_options=options, max_steps=1)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    saved = lora.load(ours(tiny()), tmp_path / "saved") if has_adapter else ours(tmp_path / "saved")
    assert torch.equal(saved(IDS).logits, trainer.model.eval()(IDS).logits)


@pytest.mark.parametrize("case", ["tied", "experts", "rwkv", "sharded_rwkv", "adapter", "dpo"])
def test_a_resumed_run_ends_as_one_that_never_stopped(tiny, tmp_path, monkeypatch, case):
    folder = tiny(tie_word_embeddings=True) if case == "tied" else tiny("qwen3_moe")
    if case == "sharded_rwkv":
        monkeypatch.setitem(CausalLM.save_pretrained.__kwdefaults__, "max_shard_size", 50_000)
        case = "rwkv"
    if case == "rwkv":
        rwkv_models.save_random(tmp_path / "rwkv")
    if case == "dpo":
        save_adapter(folder, tmp_path / "start")

    def train(out, checkpoint=None):
        model = ours(tmp_path / "rwkv" if case == "rwkv" else folder)
        if case == "adapter":
            lora.add(model, targets=["q_proj", "gate_proj", "up_proj", "gate"])
        if case == "dpo":
            lora.load(model, tmp_path / "start")
        arguments = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-2}
        trainer = make_trainer("dpo" if case == "dpo" else "sft", model, folder, tmp_path / out, **arguments)
        trainer.train(resume_from_checkpoint=checkpoint)
        return model

    unbroken = train("unbroken")
    resumed = train("resumed", str(tmp_path / "unbroken" / "checkpoint-2"))
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken), rtol=0, atol=0)
    if case in ("tied", "experts"):
        saved = reference_model(tmp_path / "resumed" / "checkpoint-3")
        assert error(saved(IDS).logits, resumed.eval()(IDS).logits) < 1e-5
        assert saved.config.tie_word_embeddings == (case == "tied")


@pytest.mark.parametrize("has_adapter", [False, True])
def test_the_best_checkpoint_is_loaded_at_the_end(tiny, tmp_path, has_adapter):
    model = lora.add(ours(tiny())) if has_adapter else ours(tiny())
    every_step = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    worst_is_best = {"load_best_model_at_end": True, "greater_is_better": True}  # so that it is not the last
    trainer = make_trainer("trainer", model, tiny(), tmp_path, **every_step, **worst_is_best)
    trainer.train()
    losses = logged(trainer, "eval_loss")
    assert losses.max() > losses[-1]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(losses.max().item(), rel=1e-6)


def test_a_new_end_token_is_saved(tiny, tmp_path):
    """The source has the older `special_tokens_map.json`, which would win over the tokenizer that the trainer saves."""
    folder = shutil.copytree(tiny(), tmp_path / "source")
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|end|>"}}))
    model = ours(folder)
    model.generation_config.repetition_penalty = 1.25
    model.save_pretrained(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").eos_token == "<|end|>"
    make_trainer("sft", model, folder, tmp_path / "run", eos_token="<|turn|>").save_model(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").eos_token == "<|turn|>"
    generation = GenerationConfig.from_pretrained(tmp_path / "saved")
    assert (generation.eos_token_id, generation.repetition_penalty) == ([257, 256], 1.25)
    assert str(folder) not in (tmp_path / "saved" / "config.json").read_text()


@pytest.mark.parametrize(
    ("kind", "has_adapter", "is_engine_first"),
    [("trainer", True, True), ("sft", False, True), ("dpo", True, True), ("sft", True, False)],
)
def test_an_engine_follows_the_model_through_a_trainer_and_a_merge(tiny, tmp_path, kind, has_adapter, is_engine_first):
    model = randomise(lora.add(ours(tiny()))) if has_adapter else ours(tiny())
    llm = LLM(model, max_model_len=64) if is_engine_first else None
    trainer = make_trainer(kind, model, tiny(), tmp_path, max_steps=2, gradient_checkpointing=True)
    llm = llm or LLM(model, max_model_len=64)
    logprobs = []

    def sample_and_check():
        (completion,) = run(llm, [IDS[0].tolist()], greedy(1, logprobs=0))[0].outputs
        with torch.no_grad():
            (expected,) = model.token_logprobs([[*IDS[0].tolist(), *completion.token_ids]])
        assert completion.token_logprobs[0] == pytest.approx(expected[-1].item(), abs=1e-5)
        logprobs.append(completion.token_logprobs[0])

    class Sampler(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            sample_and_check()

    sample_and_check()
    trainer.add_callback(Sampler())
    trainer.train()
    assert len(set(logprobs)) == 3
    if has_adapter:
        lora.merge(model)
    sample_and_check()


@pytest.mark.parametrize("kind", ["trainer", "sft", "dpo"])
def test_autocast_stays_near_float32(tiny, tmp_path, kind):
    folder = family_folder(tiny, "qwen3_5_moe")
    losses = []
    for bf16 in (True, False):
        trainer = make_trainer(kind, ours(folder), folder, tmp_path, bf16=bf16, max_steps=2, learning_rate=0.01)
        trainer.train()
        losses.append(logged(trainer))
    assert 0 < error(*losses) < 0.02


TWO_RANKS = """
import sys, torch
from tests.support.trainers import make_trainer
from twinpass import load_model, lora

folder, out = sys.argv[1:]
for kind in ("trainer", "sft"):
    model = load_model(folder, device="cpu")
    torch.manual_seed(0)
    model = lora.add(model) if kind == "sft" else model
    trainer = make_trainer(kind, model, folder, out, gradient_checkpointing=True, per_device_train_batch_size=1)
    trainer.train()
    trainer.save_model(f"{out}/{kind}")
"""


@pytest.mark.slow
def test_two_ranks_train_as_one(tiny, tmp_path, pytestconfig):
    (tmp_path / "run.py").write_text(TWO_RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(pytestconfig.rootpath), *sys.path])}
    subprocess.run([*torchrun, tmp_path / "run.py", tiny(), tmp_path], check=True, env=environment)
    for kind in ("trainer", "sft"):
        model = ours(tiny())
        torch.manual_seed(0)
        model = lora.add(model) if kind == "sft" else model
        start = weights_of(model)
        make_trainer(kind, model, tiny(), tmp_path / "alone").train()
        saved = lora.load(ours(tiny()), tmp_path / kind) if kind == "sft" else ours(tmp_path / kind)
        assert_same_update(model, saved, start)

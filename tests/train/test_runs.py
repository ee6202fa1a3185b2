"""Whole runs against transformers and PEFT, and the mistakes that stop a run."""

import json
import math

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.adapters import loaded_by_peft, save_adapter
from tests.support.checkpoints import SMOLLM
from tests.support.oracle import greedy, reference_model, run
from tests.support.rule import default_backends, error
from twinpass import LLM, load_model
from twinpass.models.tokenizer import load_tokenizer
from twinpass.train import CONFIGS, Optimiser, Settings, train
from twinpass.train.data import open_training_data

SMALL = {"batch_size": 4, "seq_len": 24, "device": "cpu", "quiet": True}
IDS = torch.arange(60, 80)[None]


def losses(records):
    return [record.loss for record in records]


def train_reference(model, folder, data, steps, lr, weight_decay=0.0):
    """Train transformers' model with torch's AdamW on the trainer's batches, and return the losses.

    Each packed sequence gets a padded row to itself.
    """
    settings = Settings(model="", data=data, out="", steps=steps, lr=lr, warmup=2)
    loader = open_training_data(settings, load_tokenizer(folder, model.config), SMALL["seq_len"], run_format=2)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups = []
    for name, weight in weights.items():
        decays = weight.ndim > 1 and "embed" not in name
        groups.append({"params": [weight], "weight_decay": weight_decay if decays else 0.0})
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95))

    step_losses = []
    for step in range(1, steps + 1):
        sequences = []
        for row in loader.next_batch(SMALL["batch_size"]):
            sequence_starts = (row.positions == 0).nonzero()[0].tolist()
            sequences += torch.from_numpy(row.token_ids).tensor_split(sequence_starts[1:])
        labels = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-100)
        loss = model(labels.clamp(min=0), labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        for group in optimiser.param_groups:
            group["lr"] = settings.rate(step, pretraining=False)
        optimiser.step()
        optimiser.zero_grad()
        step_losses.append(loss.item())
    return step_losses


@pytest.mark.hub
@pytest.mark.integration
def test_lora_on_smollm2_follows_peft(tmp_path, prose):
    adapter = save_adapter(SMOLLM, tmp_path / "start", rank=4, alpha=1)
    folder = load_model(SMOLLM, device="cpu").folder
    records = train(SMOLLM, prose, tmp_path / "run", 10, adapter=adapter, lr=2e-3, warmup=2, **SMALL)
    reference = PeftModel.from_pretrained(reference_model(SMOLLM), adapter, is_trainable=True)
    before = reference(IDS).logits
    expected = train_reference(reference, folder, prose, steps=10, lr=2e-3)
    assert losses(records) == pytest.approx(expected, abs=1e-3)
    trained = loaded_by_peft(SMOLLM, tmp_path / "run")(IDS).logits
    assert error(trained, reference(IDS).logits) < 1e-3 < error(trained, before) / 20


def test_fine_tuning_follows_transformers_and_it_loads_the_result(tiny, tmp_path, prose):
    folder = tiny(tie_word_embeddings=True)
    options = {"accumulate": 3, "checkpoint_activations": True, "eval_every": 4}
    records = train(folder, prose, tmp_path, 8, lr=3e-3, warmup=2, **options, **SMALL)
    reference = reference_model(folder)
    expected = train_reference(reference, folder, prose, steps=8, lr=3e-3, weight_decay=0.1)
    assert losses(records) == pytest.approx(expected, abs=1e-4)
    assert error(reference_model(tmp_path)(IDS).logits, reference(IDS).logits) < 1e-3
    assert [record.step for record in records if record.held_out_loss] == [4, 8]
    curves = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [point.value for point in curves.Scalars("loss")] == pytest.approx(losses(records))
    assert [point.step for point in curves.Scalars("held_out_loss")] == [4, 8]


def test_the_schedule():
    settings = Settings(model="", data="", out="", steps=7, lr=2, warmup=2, decay_to=0.5)
    rates = [settings.rate(step, pretraining=False) for step in range(1, 8)]
    assert rates == pytest.approx([1, 2, 2, 1.5 + 0.5**1.5, 1.5, 1.5 - 0.5**1.5, 1])


@default_backends
@pytest.mark.parametrize("name", CONFIGS)
def test_each_shipped_config_learns_real_text_and_is_served(tmp_path, prose, name, device):
    records = train(name, prose, tmp_path, 20, **SMALL | {"device": device})
    assert records[-1].held_out_loss < 3.6 < 5.5 < records[0].loss
    llm = LLM(tmp_path, device=device, max_num_seqs=1, max_model_len=64)
    (output,) = run(llm, "the value of the expression", greedy(2, prompt_logprobs=0))
    logprobs = output.prompt_token_logprobs[1:]
    assert -sum(logprobs) / len(logprobs) < 3.6


def test_small_updates_add_up_in_bf16(tiny):
    model = load_model(tiny(), "bfloat16", "cpu")
    weight = model.model.norm.weight
    weight.data.fill_(1)
    optimiser = Optimiser(model)
    for _ in range(40):
        weight.sum().backward()
        optimiser.step(1e-3)
        optimiser.zero_grad()
    assert weight.dtype == torch.bfloat16
    assert weight.tolist() == pytest.approx([0.96] * len(weight), abs=0.004)


def test_an_adapter_on_conversations_is_served(tiny, tmp_path):
    chat = [{"role": "user", "content": "Word?"}, {"role": "assistant", "content": "plum"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    folder = tiny("qwen3_moe")
    train(folder, tmp_path / "chats.jsonl", tmp_path / "run", 40, lora_rank=4, lr=2e-2, **SMALL | {"seq_len": 40})
    llm = LLM(folder, device="cpu")
    (output,) = llm.chat(chat[:1], greedy(9, ignore_eos=False), use_tqdm=False, lora=tmp_path / "run")
    assert output.outputs[0].text == "plum"


def test_a_loss_that_is_not_finite_names_the_layer_and_spoils_nothing(tiny, tmp_path, prose, monkeypatch):
    real_step = Optimiser.step

    def step_and_poison_the_third(self, *args):
        norm = real_step(self, *args)
        if next(iter(self._adam.state.values()))["step"] == 3:
            self.masters["model.layers.1.mlp.up_proj.weight"][0, 0] = math.inf
        return norm

    monkeypatch.setattr(Optimiser, "step", step_and_poison_the_third)
    with pytest.raises(FloatingPointError, match=r"step 4 .* the output of model\.layers\.1\.mlp\.up_proj;"):
        train(tiny(), prose, tmp_path, 9, save_every=2, **SMALL)
    with pytest.raises(FloatingPointError, match=r"step 3 left model\.layers\.1\.mlp\.up_proj"):
        train(tiny(), prose, tmp_path, 9, save_every=3, resume=True, **SMALL)
    (file,) = (tmp_path / "checkpoints").glob("*/*.safetensors")
    assert file.parent.name == "step-2"
    assert all(tensor.isfinite().all() for tensor in load_file(file).values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 0}, "steps must be at least 1"),
        ({"lr": math.nan}, "lr must be"),
        ({"accumulate": 5}, "batch_size=4"),
        ({"seq_len": 513}, "context of 512"),
        ({"dtype": "float16"}, "bfloat16 or float32"),
        ({"exact": True}, "exact=True needs the Triton back end"),
        ({"lora_alpha": 3}, "need a lora_rank"),
        ({"lora_rank": 2, "lora_targets": ["qproj"]}, "matches no weight"),
        ({"lora_rank": 2, "model": "small-moe"}, "would be random"),
        ({"data": "missing.jsonl"}, "does not exist"),
        ({"data": __file__}, "must end in"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tiny, tmp_path, prose, changes, message):
    arguments = {"model": tiny(), "data": prose, "out": tmp_path / "run", "steps": 2} | SMALL | changes
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train(**arguments)
    assert not (tmp_path / "run").exists()

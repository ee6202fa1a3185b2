import json
import math
from functools import partial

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
from twinpass.train.documents import read_documents
from twinpass.train.packing import Rows

SMALL = {"batch_size": 4, "seq_len": 24, "device": "cpu", "quiet": True}
IDS = torch.arange(60, 80)[None]


def losses(records):
    return [record.loss for record in records]


def peers_losses(model, folder, data, steps, lr, decay=0.0):
    """transformers' model and torch's AdamW on the trainer's batches, with each sequence in a row of its own."""
    tokenizer, settings = load_tokenizer(folder, model.config), Settings("", "", "", steps, lr=lr, warmup=2)
    stream, found = Rows(partial(read_documents, data, None, "train"), tokenizer, SMALL["seq_len"], 0.02, 0), []
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups = [{"params": [w], "weight_decay": decay * (w.ndim > 1 and "embed" not in n)} for n, w in weights.items()]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step in range(1, steps + 1):
        rows = [(torch.from_numpy(row.ids), (row.positions == 0).nonzero()[0][1:].tolist()) for row in stream.take(4)]
        apart = [own for ids, starts in rows for own in ids.tensor_split(starts)]
        labels = torch.nn.utils.rnn.pad_sequence(apart, True, -100)
        loss = model(labels.clamp(min=0), labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        for group in optimiser.param_groups:
            group["lr"] = settings.rate(step, False)
        optimiser.step()
        optimiser.zero_grad()
        found.append(loss.item())
    return found


@pytest.mark.hub
def test_lora_on_smollm2_follows_peft(tmp_path, prose):
    adapter, folder = save_adapter(SMOLLM, tmp_path / "start", rank=4, alpha=1), load_model(SMOLLM, device="cpu").folder
    ours = train(SMOLLM, prose, tmp_path / "run", 10, adapter=adapter, lr=2e-3, warmup=2, **SMALL)
    peer = PeftModel.from_pretrained(reference_model(SMOLLM), adapter, is_trainable=True)
    before = peer(IDS).logits
    assert losses(ours) == pytest.approx(peers_losses(peer, folder, prose, 10, 2e-3), abs=1e-3)
    trained = loaded_by_peft(SMOLLM, tmp_path / "run")(IDS).logits
    assert error(trained, peer(IDS).logits) < 1e-3 < error(trained, before) / 20


def test_fine_tuning_follows_transformers_and_it_loads_the_result(tiny, tmp_path, prose):
    folder, options = tiny(tie_word_embeddings=True), {"accumulate": 3, "checkpoint_activations": True, "eval_every": 4}
    ours, peer = train(folder, prose, tmp_path, 8, lr=3e-3, warmup=2, **options, **SMALL), reference_model(folder)
    assert losses(ours) == pytest.approx(peers_losses(peer, folder, prose, 8, 3e-3, 0.1), abs=1e-4)
    assert error(reference_model(tmp_path)(IDS).logits, peer(IDS).logits) < 1e-3
    assert [own.step for own in ours if own.held_out_loss] == [4, 8]
    curves = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [own.value for own in curves.Scalars("loss")] == pytest.approx(losses(ours))
    assert [own.step for own in curves.Scalars("held_out_loss")] == [4, 8]


def test_the_schedule():
    rates = [Settings("", "", "", 7, lr=2, warmup=2, decay_to=0.5).rate(step, False) for step in range(1, 8)]
    assert rates == pytest.approx([1, 2, 2, 1.5 + 0.5**1.5, 1.5, 1.5 - 0.5**1.5, 1])


@default_backends
@pytest.mark.parametrize("name", CONFIGS)
def test_each_shipped_config_learns_real_text_and_is_served(tmp_path, prose, name, device):
    records = train(name, prose, tmp_path, 20, **SMALL | {"device": device})
    assert records[-1].held_out_loss < 3.6 < 5.5 < records[0].loss
    llm = LLM(tmp_path, device=device, max_num_seqs=1, max_model_len=64)
    scores = run(llm, "the value of the expression", greedy(2, prompt_logprobs=0))[0].prompt_token_logprobs[1:]
    assert -sum(scores) / len(scores) < 3.6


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
    answer = LLM(folder, device="cpu").chat(chat[:1], greedy(9, ignore_eos=False), False, lora=tmp_path / "run")
    assert answer[0].outputs[0].text == "plum"


def test_a_loss_that_is_not_finite_names_the_layer_and_spoils_nothing(tiny, tmp_path, prose, monkeypatch):
    step = Optimiser.step

    def poisoning(self, *args):
        norm = step(self, *args)
        if next(iter(self._adam.state.values()))["step"] == 3:
            self.masters["model.layers.1.mlp.up_proj.weight"][0, 0] = math.inf
        return norm

    monkeypatch.setattr(Optimiser, "step", poisoning)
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
        ({"lora_alpha": 3}, "need a lora_rank"),
        ({"lora_rank": 2, "lora_targets": ["qproj"]}, "matches no weight"),
        ({"lora_rank": 2, "model": "small-moe"}, "would be random"),
        ({"data": "missing.jsonl"}, "does not exist"),
        ({"data": __file__}, "must end in"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tiny, tmp_path, prose, changes, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train(**{"model": tiny(), "data": prose, "out": tmp_path / "run", "steps": 2} | SMALL | changes)
    assert not (tmp_path / "run").exists()

"""Reading one of transformers' attributes changes a model's class, and nothing that a plain model does."""

import copy
import inspect
import json
import pickle
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from tests.support.adapters import randomise
from tests.support.oracle import greedy, run
from twinpass import LLM, load_model, lora, parity
from twinpass.models import CausalLM

IDS = torch.arange(3, 21).view(2, 9)
LEFT_PADDING = torch.tensor([[1] * 9, [0] * 4 + [1] * 5])
PACKED = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0, 1]] * 2)
each_kind = pytest.mark.parametrize("has_adapter", [False, True], ids=["whole", "adapter"])


class UsersModel(CausalLM):
    pass


def load(folder, has_adapter):
    model = load_model(folder, device="cpu")
    torch.manual_seed(0)
    return randomise(lora.add(model, rank=2)) if has_adapter else model


def probe(model):
    """Read every attribute that the model has or gains."""
    assert hasattr(model, "generation_config")
    assert isinstance(model, PreTrainedModel | PeftModel)
    inspect.getmembers(model)
    return model


def as_lists(value):
    if isinstance(value, tuple):
        return [as_lists(part) for part in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def outputs(model, *args, **kwargs):
    output = model(*args, **kwargs)
    return type(output), {name: as_lists(value) for name, value in vars(output).items()}


def gradients(model):
    model.gradient_checkpointing_enable()
    loss = model.train()(IDS, labels=IDS).loss
    return as_lists(torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad]))


def saved_files(save, folder):
    save(folder)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def without_adapter(model):
    return {name: weight for name, weight in model.state_dict().items() if ".lora." not in name}


def observe(model, folder):
    """Return the result or the error of each call that a program can make on a plain model."""
    calls = {
        "logits": lambda: outputs(model, IDS, LEFT_PADDING),
        "loss in eval mode": torch.no_grad()(lambda: outputs(model, IDS, LEFT_PADDING, IDS)),
        "packed loss": lambda: outputs(model, IDS, labels=IDS, position_ids=PACKED),
        "routers": lambda: outputs(model, IDS, LEFT_PADDING, IDS, output_router_logits=True),
        "no labels": lambda: outputs(model, IDS, labels=torch.full_like(IDS, -100)),
        "logprobs": lambda: as_lists(tuple(model.token_logprobs(IDS.tolist()))),
        "generate": lambda: hasattr(model, "generate"),
        "modules": lambda: (repr(model), [name for name, _ in model.named_modules()], list(model.state_dict())),
        "files": lambda: saved_files(model.save_pretrained, folder / "model"),
        "given weights": lambda: saved_files(
            lambda out: model.save_pretrained(out, state_dict=without_adapter(model)), folder / "given"
        ),
        "adapter's files": lambda: saved_files(lambda out: lora.save(model, out), folder / "adapter"),
        "partial load": lambda: model.load_state_dict({"other": torch.zeros(1)}, strict=False),
        "deepcopy": lambda: outputs(copy.deepcopy(model), IDS, labels=IDS),
        "pickle": lambda: outputs(pickle.loads(pickle.dumps(model)), IDS, labels=IDS),
        "cast": lambda: outputs(copy.deepcopy(model).half().float().to(torch.float64), IDS),
        "gradients": lambda: gradients(model),
        "merged files": lambda: saved_files(lora.merge(model).save_pretrained, folder / "merged"),
    }
    results = {}
    for name, call in calls.items():
        try:
            results[name] = call()
        except ValueError as error:
            results[name] = f"raises {error}"
    return results


@each_kind
def test_probing_changes_no_result(tiny, tmp_path, monkeypatch, has_adapter):
    monkeypatch.setitem(CausalLM.save_pretrained.__kwdefaults__, "max_shard_size", 50_000)
    folder = shutil.copytree(tiny("qwen3_moe"), tmp_path / "source")
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    before = observe(load(folder, has_adapter), tmp_path / "before")
    after = observe(probe(load(folder, has_adapter)), tmp_path / "after")
    assert [name for name in before if before[name] != after[name]] == []
    raising = {name for name, result in before.items() if isinstance(result, str)}
    assert raising == ({"no labels", "files"} if has_adapter else {"no labels", "adapter's files", "merged files"})
    assert {"model.safetensors.index.json", "special_tokens_map.json"} <= before["given weights"].keys()


@pytest.mark.integration
@each_kind
def test_a_probed_model_compiles_and_aligns_with_a_plain_one(tiny, has_adapter):
    plain, probed = load(tiny(), has_adapter), probe(load(tiny(), has_adapter))
    assert outputs(torch.compile(probed, backend="eager"), IDS, labels=IDS) == outputs(plain, IDS, labels=IDS)
    assert parity.align(plain, probed, IDS).passed


def test_a_probed_subclass_is_pickled(tiny):
    model = load_model(tiny(), device="cpu")
    model.__class__ = UsersModel
    restored = pickle.loads(pickle.dumps(probe(model)))
    assert isinstance(restored, UsersModel)
    assert outputs(restored, IDS) == outputs(model, IDS)


def test_probing_needs_no_peft(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "twinpass.lora.as_peft", None)
    model = load(tiny(), has_adapter=True)
    assert not hasattr(model, "peft_config")
    assert type(model) is CausalLM


def test_a_model_is_probed_while_its_adapter_is_off(tiny):
    model = load(tiny(), has_adapter=True)
    with lora.disabled(model):
        probe(model)
    assert model.active_peft_config.r == 2


def test_an_engine_outlasts_a_probe_and_a_merge(tiny):
    model = load(tiny(), has_adapter=True)
    llm = LLM(model, max_model_len=64)
    completions = []
    for change in (nn.Module.eval, probe, lora.merge):
        change(model)
        completions.append(run(llm, IDS.tolist(), greedy(4))[0].outputs[0].token_ids)
    assert completions == completions[:1] * 3


@each_kind
def test_each_inherited_method_works_or_says_what_to_call(tiny, tmp_path, has_adapter):
    model = probe(load(tiny(), has_adapter))
    checks = {
        "dummy_inputs": lambda: model(**model.dummy_inputs).logits.ndim == 3,
        "get_parameter_or_buffer": lambda: model.get_parameter_or_buffer("lm_head.weight") is model.lm_head.weight,
        "loss_function": lambda: torch.isclose(
            model.loss_function(model(IDS).logits, IDS, model.vocab_size), model(IDS, labels=IDS).loss
        ),
        "is_custom_code": lambda: model.is_custom_code(),
        "is_remote_code": lambda: not model.is_remote_code(),
        "print_trainable_parameters": lambda: model.print_trainable_parameters() is None,
        "create_or_update_model_card": lambda: (
            model.create_or_update_model_card(tmp_path) or "peft" in (tmp_path / "README.md").read_text()
        ),
        "push_to_hub": lambda: "model.safetensors" in pushed_files(lora.merge(model) if has_adapter else model),
    }
    base = PeftModel if has_adapter else PreTrainedModel
    for name in dir(base):
        inherited = inspect.getattr_static(base, name)
        is_code = inspect.isroutine(inherited) or isinstance(inherited, property)
        if name.startswith("_") or not is_code or hasattr(nn.Module, name):
            continue
        if not hasattr(model, name):
            with pytest.raises(AttributeError, match=f"a model from load_model has no {name}; .+"):
                getattr(model, name)
        elif inspect.getattr_static(model, name) is inherited:
            model = probe(load(tiny(), has_adapter))
            assert checks[name](), name
            model = probe(load(tiny(), has_adapter))
    if has_adapter:
        with pytest.raises(AttributeError, match="call merge_and_unload"):
            model.merge_adapter()


def pushed_files(model):
    """Return the names of the files that `push_to_hub` would upload."""

    def list_files(self, folder, *args, **kwargs):
        return [file.name for file in Path(folder).iterdir()]

    with (
        mock.patch("huggingface_hub.HfApi.create_repo"),
        mock.patch("transformers.utils.hub.create_repo", create=True),
        mock.patch("transformers.utils.hub.create_and_tag_model_card", return_value=ModelCard("---\n{}\n---\n")),
        mock.patch.object(type(model), "_upload_modified_files", list_files),
    ):
        return model.push_to_hub("someone/model")


def test_loading_arguments_of_transformers_are_told_ours(tiny):
    with pytest.raises(ValueError, match="attn_implementation, give backend=; in place of device_map, give device="):
        load_model(tiny(), device_map="auto", attn_implementation="sdpa")
